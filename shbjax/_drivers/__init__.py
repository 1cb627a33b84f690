"""Layer 4: the loops that drive an optimizer, and what they store."""
