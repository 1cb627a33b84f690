"""Layer 6: the experiments behind the command line."""
