"""Layer 2: block choices, stencils and gradient estimators."""
