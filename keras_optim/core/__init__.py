"""The base optimizer and the step that every algorithm shares."""

# Importing Keras loads our optimizers, which must not find a module here half-initialised.
import keras  # noqa: F401
