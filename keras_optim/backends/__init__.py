"""What differs between TensorFlow, JAX and PyTorch. `active.backend` is the one in use."""

# Importing Keras loads our optimizers, which must not find a module here half-initialised.
import keras  # noqa: F401
