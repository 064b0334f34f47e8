"""Clipping by norm that survives gradients whose squares overflow."""

from keras_optim.backends.active import backend
from keras_optim.backends.base import Rows, Tensor
from keras_optim.core import ops

#: Powers of two that bring the square of any finite value back into range.
_SHRINK = {"float32": 2.0**-80, "float64": 2.0**-600}


def values_of(gradient: Tensor | Rows) -> Tensor:
    return gradient.values if isinstance(gradient, Rows) else gradient


def clip_each(
    gradients: list[Tensor | Rows], scale: Tensor, limit: Tensor, dtype: str
) -> list[Tensor | Rows]:
    """Scale each gradient by `scale`, and clip it to `limit` by its own norm."""
    factors, divisors = map(backend.unstack, norm_factors(gradients, scale, limit, dtype, False))
    clipped = []
    for gradient, factor, divisor in zip(gradients, factors, divisors, strict=True):
        values = backend.cast(values_of(gradient), dtype) * factor / divisor
        clipped.append(Rows(gradient.indices, values) if isinstance(gradient, Rows) else values)
    return clipped


def norm_factors(
    gradients: list[Tensor | Rows], scale: Tensor, limit: Tensor, dtype: str, together: bool
) -> tuple[Tensor, Tensor]:
    """A factor and a divisor that scale each gradient by `scale` and clip it to `limit`.

    Both are vectors, with one entry for each gradient, or one for all if `together`. Their ratio
    may be too small for `dtype`, so they are applied in turn.
    """
    tensors = [values_of(gradient) for gradient in gradients]

    def squared_norms(tensors: list[Tensor]) -> Tensor:
        squares = backend.squared_norms(tensors, dtype)
        return backend.total(squares)[None] if together else squares

    def without_overflow() -> Tensor:
        """Where a square overflowed, the shrunk one, marked by a minus sign."""
        small = squared_norms([backend.cast(tensor, dtype) * _SHRINK[dtype] for tensor in tensors])
        return ops.where(backend.call("isfinite", squares), squares, -small)

    squares = squared_norms(tensors)
    all_fit = backend.call("isfinite", backend.total(squares))
    # Nothing below may use `squares`: XLA would add them up again in every weight's kernel.
    marked = backend.choose(all_fit, lambda: squares, without_overflow)
    is_plain = backend.cast(marked >= 0, dtype)
    shrink = is_plain + (1 - is_plain) * _SHRINK[dtype]
    return shrink, ops.maximum(ops.sqrt(ops.absolute(marked)) / limit, shrink / scale)
