"""Which weights are matrices, and which of their axes are inputs."""

import re
from collections.abc import Sequence

import keras

from keras_optim.backends.base import Variable, path_of
from keras_optim.rules.matrix import Matrix
from keras_optim.state import owners

#: Names of weights that are vectors even if they have several axes, as attention's biases do.
_VECTORS = re.compile(r"(^|_)(bias|gamma|beta|alpha|scale|gain|offset)(_\d+)?(:\d+)?$")
_TRANSPOSED = (
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
)


def find(weights: Sequence[Variable]) -> list[Matrix | None]:
    """Each weight's `Matrix`, or None for a vector.

    With more than two axes, the shape doesn't show which are inputs, so this looks at the layer.
    """
    layers = owners.layers_of(weight for weight in weights if len(weight.shape) > 2)
    return [_matrix(weight, layers.get(id(weight))) for weight in weights]


def is_embedding(weight: Variable) -> bool:
    return "embedding" in path_of(weight).lower()


def _matrix(weight: Variable, layer: keras.Layer | None) -> Matrix | None:
    shape, name = tuple(weight.shape), path_of(weight).rpartition("/")[2]
    is_flat = len(shape) != 2 and sum(size > 1 for size in shape) < 2
    if is_flat or _VECTORS.search(name):
        return None
    axes = tuple(range(len(shape)))
    if isinstance(layer, keras.layers.EinsumDense) and name in ("kernel", "lora_kernel_a"):
        inputs, kernel, outputs = re.split(",|->", layer.equation.replace(" ", ""))
        shared = [axis for axis in axes if kernel[axis] in inputs]
        if name != "kernel":  # LoRA's first factor has the rank in place of the kernel's last axis.
            shared = [axis for axis in shared if axis != axes[-1]] or list(axes[:-1])
        stack = tuple(axis for axis in shared if kernel[axis] in outputs)
        return Matrix(shape, tuple(axis for axis in shared if axis not in stack), stack)
    if isinstance(layer, _TRANSPOSED):
        return Matrix(shape, (*axes[:-2], axes[-1]))
    is_depthwise = isinstance(layer, keras.layers.DepthwiseConv1D | keras.layers.DepthwiseConv2D)
    return Matrix(shape, axes[: -2 if is_depthwise or name == "depthwise_kernel" else -1])
