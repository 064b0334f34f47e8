"""Trains a compiled Keras model with SciPy's L-BFGS-B."""
