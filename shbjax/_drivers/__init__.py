"""Layer 4: what `run`, `sweep` and `minimize` share on the host."""
