"""Handles LoRA adapters. Keras merges them into the kernel on saving and zeroes them on loading."""

import itertools
from collections.abc import Sequence

import keras

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable, path_of
from keras_optim.state.state import as_array


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def is_adapter(path: str) -> bool:
    return _name(path).startswith("lora_")


def revive(weights: Sequence[Variable]) -> None:
    """Reinitialise an adapter's first factor if both are zero, or neither would get a gradient.

    Their product stays zero, so the model's output is unchanged. A fixed seed keeps replicas equal.
    """
    for index, (first, second) in enumerate(itertools.pairwise(weights)):
        name = _name(path_of(first))
        is_pair = (
            is_adapter(name) and name.endswith("_a") and _name(path_of(second)) == f"{name[:-1]}b"
        )
        if (
            is_pair
            and backend.is_readable(first)
            and not (as_array(first).any() or as_array(second).any())
        ):
            backend.assign(first, keras.initializers.HeUniform(index)(first.shape, first.dtype))
