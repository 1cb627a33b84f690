"""Layer 5: tuning-free minimization of a noisy black box. docs/minimize.md gives the method."""
