"""Working with other optimizers than ours: converting, measuring, and what Keras keeps private."""

# Importing Keras loads our optimizers, which must not find a module here half-initialised.
import keras  # noqa: F401
