"""Where an adaptive optimizer adds its ε."""

from typing import Any

from keras_optim.rules import ops
from keras_optim.rules.rule import Tensor


def nonzero(epsilon: Any) -> Any:
    """ε raised to a tiny minimum, so that zero gradients give 0 and not 0/0."""
    return ops.maximum(epsilon, 1e-36)


def beside_root(epsilon: Any) -> Any:
    """ε for `√s + ε`, raised to 1e-18, since the squares of smaller gradients underflow to 0."""
    return ops.maximum(epsilon, 1e-18)


def denominator(squares: Tensor, epsilon: Any, placement: str) -> Tensor:
    """`√(s + ε)` with ε `"inside"`, and else `√s + ε`."""
    if placement == "inside":
        return ops.sqrt(squares + nonzero(epsilon))
    return ops.sqrt(squares) + beside_root(epsilon)
