"""L-BFGS for a compiled model. SciPy does the minimising, and this is the bridge."""
