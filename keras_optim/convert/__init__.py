"""Moving over from Keras' or PyTorch's optimizers, with the same numerics and state."""

from keras_optim.convert.keras_source import from_keras
from keras_optim.convert.torch_source import from_torch

__all__ = ["from_keras", "from_torch"]
