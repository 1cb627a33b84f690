"""Layer 2: checkpoint files, and how they know the job that wrote them."""
