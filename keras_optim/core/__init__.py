"""The base classes of optimizers and modifiers, and the objects that hold their state."""

# Importing Keras imports our optimizers. Do it first, or they would meet a half-imported module.
import keras  # noqa: F401
