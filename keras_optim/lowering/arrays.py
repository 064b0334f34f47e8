"""A NumPy-like interface for running graph operations. Each backend overrides what differs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

Tensor = Any


class Arrays:
    def __init__(self, library: Any) -> None:
        self.library = library

    def apply(self, function: str, *operands: Tensor) -> Tensor:
        """Call the library's equivalent of the NumPy function with this name."""
        return getattr(self.library, function)(*operands)

    def constant(self, value: Any, dtype: str) -> Tensor:
        return self.library.asarray(np.asarray(value, dtype), dtype)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return self.library.asarray(x, dtype)

    def round(self, x: Tensor, dtype: str) -> Tensor:
        """Cast down in a way that no compiler cancels against a later cast up."""
        return self.barrier(self.cast(x, dtype))

    def barrier(self, tensors: Any) -> Any:
        """Make a compiler compute these once, and not again wherever they are used."""
        return tensors

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return self.library.asarray(x).view(dtype)

    def fill(self, like: Tensor, value: Tensor) -> Tensor:
        return self.apply("broadcast_to", value, like.shape)

    def sum(self, x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
        return self.library.sum(x, axes, keepdims=keepdims)

    def squares(self, x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
        return self.sum(x * x, axes, keepdims)

    def total(self, vector: Tensor) -> Tensor:
        """The sum of a vector, for a result that every weight's update reads.

        XLA would recompute a plain sum in each of those updates. It computes a `cumsum` only once.
        """
        return self.apply("cumsum", vector)[-1]

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return self.library.max(x, axis)

    def checksum(self, x: Tensor) -> Tensor:
        """An int32 checksum. It sums integers, so the order of summation doesn't matter."""
        bits = self.apply("reshape", self.bitcast(self.cast(x, "float32"), "int32"), (-1,))
        mixed = bits + self.apply("right_shift", bits, self.constant(16, "int32"))
        return self.cast(
            self.sum(mixed * (2 * self.count_to(bits.shape) + 1), (0,))[None], "int32"
        )[0]

    def any(self, x: Tensor) -> Tensor:
        return x.any()

    def count_to(self, shape: Sequence[int]) -> Tensor:
        return self.library.arange(math.prod(shape), dtype="int32").reshape(shape)

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.library.concatenate(tensors, axis)

    def unstack(self, x: Tensor) -> list[Tensor]:
        return list(x)

    def scatter_scalars(self, vectors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        """Split vectors that have a number for each weight into one scalar for each weight."""
        return {name: self.unstack(vector) for name, vector in vectors.items()}

    def pick(self, x: Tensor, positions: Sequence[int]) -> Tensor:
        """Select these positions along the last axis."""
        return x[..., np.asarray(positions)]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The matrix product in the operands' full precision, whatever the backend's default is."""
        return self.library.matmul(a, b)

    def matmul_add(self, a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
        product = self.matmul(a, b)
        return (product if alpha == 1 else alpha * product) + beta * c

    def eigh(self, x: Tensor) -> Tensor:
        return self.library.linalg.eigh(x)[1][..., ::-1]

    def qr(self, x: Tensor) -> Tensor:
        return self.library.linalg.qr(x)[0]

    def argsort(self, x: Tensor) -> Tensor:
        return self.library.argsort(x, stable=True).astype("int32")

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.library.take_along_axis(x, positions, -1)

    def from_host(self, x: Tensor, float_dtype: str | None = None) -> Tensor:
        """Copy a value from the CPU to this library's device.

        NumPy's doubles become `float_dtype`.
        """
        return x

    def choose(
        self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        return if_true() if condition else if_false()


NUMPY = Arrays(np)
