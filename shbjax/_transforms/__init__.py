"""Layer 3: optax transformations."""
