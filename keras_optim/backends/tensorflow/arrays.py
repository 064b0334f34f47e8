"""A graph's operations in TensorFlow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.ops.cond_v2 import indexed_case
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from keras_optim.lowering.arrays import Arrays, Tensor

_FUNCTIONS = {
    **{name: getattr(tf, name) for name in ("broadcast_to", "reshape", "stack")},
    **{name: getattr(tf, name) for name in ("transpose", "where")},
    **{name: getattr(tf.bitwise, name) for name in ("bitwise_and", "bitwise_or")},
    **{name: getattr(tf.bitwise, name) for name in ("left_shift", "right_shift")},
    "power": tf.pow,
    "remainder": tf.math.floormod,
}


def in_xla() -> bool:
    return tf.inside_function() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def _may_use_tf32() -> bool:
    is_on = (
        tf.test.is_built_with_cuda() and tf.config.experimental.tensor_float_32_execution_enabled()
    )
    return bool(is_on and tf.config.list_logical_devices("GPU"))


class TensorFlowArrays(Arrays):
    def apply(self, function: str, *operands: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(tf.math, function))(*operands)

    def constant(self, value: Any, dtype: str) -> Tensor:
        return tf.constant(np.asarray(value, dtype))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if not tf.is_tensor(x):
            return self.constant(x, dtype)
        return x if x.dtype == dtype else tf.cast(x, dtype)

    def barrier(self, tensors: Any) -> Any:
        if not in_xla():
            return tensors
        return tf.nest.pack_sequence_as(
            tensors, xla.optimization_barrier(*tf.nest.flatten(tensors))
        )

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(x, dtype)

    def fill(self, like: Tensor, value: Tensor) -> Tensor:
        return tf.broadcast_to(value, tf.shape(like))

    def sum(self, x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
        return tf.reduce_sum(x, axes, keepdims)

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return tf.reduce_max(x, axis)

    # In float32, TensorFlow's bases for a singular matrix are far from orthogonal.
    def eigh(self, x: Tensor) -> Tensor:
        return tf.cast(super().eigh(tf.cast(x, tf.float64)), x.dtype)

    def qr(self, x: Tensor) -> Tensor:
        return tf.cast(super().qr(tf.cast(x, tf.float64)), x.dtype)

    def any(self, x: Tensor) -> Tensor:
        return tf.reduce_any(x)

    def count_to(self, shape: Sequence[int]) -> Tensor:
        return tf.reshape(tf.range(math.prod(shape)), shape)

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return tf.concat(tensors, axis)

    def unstack(self, x: Tensor) -> list[Tensor]:
        return tf.unstack(x)

    def scatter_scalars(self, vectors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        if not (vectors and in_xla()):
            return super().scatter_scalars(vectors)
        # See `JaxArrays.scatter_scalars`.
        count = next(iter(vectors.values())).shape[0]
        indices = self.barrier([tf.constant(index) for index in range(count)])
        return {name: [tf.gather(each, i) for i in indices] for name, each in vectors.items()}

    def pick(self, x: Tensor, positions: Sequence[int]) -> Tensor:
        return tf.gather(x, positions, axis=-1)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype != tf.float32 or not _may_use_tf32():
            return tf.matmul(a, b)
        if not in_xla():  # TensorFlow's switch for TF32 is global, so it can't serve one product.
            return tf.cast(tf.matmul(tf.cast(a, tf.float64), tf.cast(b, tf.float64)), tf.float32)
        stack = tf.broadcast_static_shape(a.shape[:-2], b.shape[:-2])
        a, b = (tf.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
        axes = xla_data_pb2.DotDimensionNumbers(
            lhs_contracting_dimensions=[len(stack) + 1],
            rhs_contracting_dimensions=[len(stack)],
            lhs_batch_dimensions=range(len(stack)),
            rhs_batch_dimensions=range(len(stack)),
        )
        highest = xla_data_pb2.PrecisionConfig(operand_precision=["HIGHEST"] * 2)
        return xla.dot_general(a, b, axes, highest, use_v2=True)

    def argsort(self, x: Tensor) -> Tensor:
        return tf.argsort(x, stable=True)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions[..., 0, :], axis=-1, batch_dims=len(x.shape) - 2)

    def choose(
        self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        if tf.executing_eagerly():
            return if_true() if condition else if_false()
        # Not `tf.cond`: it is inlined, and then the branch not taken costs time for each weight.
        index = tf.cast(condition, tf.int32)
        return indexed_case(index, [if_false, if_true], lower_using_switch_merge=False)
