"""Layer 5: `run`."""
