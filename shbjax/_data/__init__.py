"""Layer 2: where the batches of a run come from."""
