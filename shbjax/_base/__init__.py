"""Layer 1: argument checks, tracing helpers, keys and random draws."""
