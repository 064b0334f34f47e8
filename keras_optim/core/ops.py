"""What a rule may use besides arithmetic operators. Each works on scalars and on tensors."""

from typing import NamedTuple

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor


class Decay(NamedTuple):
    """A moving average's rate `β`, kept with `1 − β`, which float32 can't recover from it."""

    value: Tensor
    complement: Tensor
    keep: Tensor
    drop: Tensor

    @classmethod
    def of(cls, value: Tensor, complement: Tensor) -> "Decay":
        # `average` computes keep·old + (1−β)·(new − drop·old). That is old + (1−β)·(new − old)
        # for large β, whose rounding would bias β·old, and β·old + (1−β)·new for small β,
        # where the difference would cancel.
        drop = backend.call("floor", value + 0.5)
        return cls(value, complement, maximum(value, drop), drop)

    def log(self) -> Tensor:
        return backend.call("log1p", -self.complement)

    def bias(self, count: Tensor) -> Tensor:
        """`1 − βᵗ`: the weight that an average from zero has gathered after `count` updates."""
        return -expm1(count * self.log())


def average(old: Tensor, new: Tensor, decay: Decay) -> Tensor:
    """`β·old + (1 − β)·new`."""
    return backend.average(old, new, decay)


def sqrt(x: Tensor) -> Tensor:
    return backend.call("sqrt", x)


def absolute(x: Tensor) -> Tensor:
    return backend.call("abs", x)


def sign(x: Tensor) -> Tensor:
    return backend.call("sign", x)


def exp(x: Tensor) -> Tensor:
    return backend.call("exp", x)


def expm1(x: Tensor) -> Tensor:
    return backend.call("expm1", x)


def maximum(x: Tensor, bound: Tensor) -> Tensor:
    """The larger of the two. If only one is a tensor, it goes first."""
    return backend.call("maximum", x, bound)


def minimum(x: Tensor, bound: Tensor) -> Tensor:
    """The smaller of the two. If only one is a tensor, it goes first."""
    return backend.call("minimum", x, bound)


def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Choose by a scalar condition."""
    return backend.call("where", condition, if_true, if_false)


def norm(x: Tensor) -> Tensor:
    """The L2 norm of a whole weight, for an optimizer that sets `elementwise = False`."""
    return sqrt(backend.squared_norms([x], backend.dtype_of(x))[0])
