"""Keras 3 optimizers that are exact, fast and inspectable on TensorFlow, JAX and PyTorch."""

import importlib

import lazy_loader
import wrapt

__version__ = "0.3.0"

# Importing Keras takes seconds and fixes its backend, so the command must be able to run first.
__getattr__, __dir__, _NAMES = lazy_loader.attach_stub(__name__, __file__)
#: The parts that need the extra `[tracking]`. `from keras_optim import *` leaves them out.
_TRACKED = ("problems", "studies", "tracking")
__all__ = [name for name in _NAMES if name not in _TRACKED]


def _register_with_keras(_keras: object) -> None:
    """Let `.keras` files find our classes, whichever of the two packages is imported first."""
    importlib.import_module("keras_optim.optimizers")
    importlib.import_module("keras_optim.modifiers")
    importlib.import_module("keras_optim.schedules")


wrapt.register_post_import_hook(_register_with_keras, "keras")
