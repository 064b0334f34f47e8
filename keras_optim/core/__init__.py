"""The Keras classes that algorithms and modifiers derive from, and what they own."""

# Importing Keras loads our optimizers, which must not find a module here half-initialised.
import keras  # noqa: F401
