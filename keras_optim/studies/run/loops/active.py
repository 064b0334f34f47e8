"""The loop of Keras' backend."""

import importlib

import keras

_NAMES = {"jax": "JaxLoop", "tensorflow": "TensorFlowLoop", "torch": "TorchLoop"}
_BACKEND = keras.config.backend()

Loop = getattr(importlib.import_module(f"{__package__}.{_BACKEND}"), _NAMES[_BACKEND])
