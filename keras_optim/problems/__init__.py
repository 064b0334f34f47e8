"""The built-in problems. Their data ships with scikit-learn."""

from keras_optim.problems.digits import digits_classifier, digits_vae
from keras_optim.problems.vae import VariationalAutoencoder

__all__ = ["VariationalAutoencoder", "digits_classifier", "digits_vae"]
