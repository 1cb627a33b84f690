"""Layer 6: `sweep`, and the summaries of its results."""
