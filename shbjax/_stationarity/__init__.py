"""Layer 2: tests that tell when an optimizer at a constant rate has stopped making progress."""
