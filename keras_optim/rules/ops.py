"""What a rule may use besides Python's operators, `@` and `.T`.

The elementwise functions take numbers, scalars and tensors alike.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_optim.rules import node as nodes
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import Node, apply, elementwise
from keras_optim.rules.operations import FLOATS, HALVES

#: Tags the subtraction in `average`, so that the check for cancellation skips it.
AVERAGING = "averaging"


class Decay(NamedTuple):
    """A moving average's rate `β`, kept with `1 − β`, which float32 can't recover from it."""

    value: Any
    complement: Any

    @classmethod
    def of(cls, value: Any, complement: Any) -> "Decay":
        return cls(value, complement)

    def log(self) -> Node:
        return elementwise("log1p", -self.complement)

    def bias(self, count: Any) -> Node:
        """The bias correction `1 − βᵗ`, where `t` is `count`."""
        return -expm1(count * self.log())


def average(old: Any, new: Any, decay: Decay) -> Node:
    """`β·old + (1 − β)·new`."""
    # Start from the value with the larger share, and move towards the other by the smaller share.
    # A large β is then never used, whose rounding would bias the average.
    keeps_old = nodes.as_node(decay.value) >= 0.5
    share = where(keeps_old, decay.complement, -decay.value)
    gap = elementwise("subtract", new, old)
    return where(keeps_old, old, new) + share * apply("subtract", *gap.operands, detail=AVERAGING)


def cast(x: Node, dtype: str) -> Node:
    """The tensor in another float dtype, which later arithmetic and products on it are done in."""
    if dtype not in (*HALVES, *FLOATS):
        raise ValueError(f"`cast` takes one of {', '.join((*HALVES, *FLOATS))}, not {dtype!r}")
    return x if x.is_scalar else nodes.compute_in(x, dtype)


def sqrt(x: Any) -> Node:
    return elementwise("sqrt", x)


def absolute(x: Any) -> Node:
    return elementwise("abs", x)


def sign(x: Any) -> Node:
    return elementwise("sign", x)


def floor(x: Any) -> Node:
    return elementwise("floor", x)


def exp(x: Any) -> Node:
    return elementwise("exp", x)


def expm1(x: Any) -> Node:
    return elementwise("expm1", x)


def log(x: Any) -> Node:
    return elementwise("log", x)


def tanh(x: Any) -> Node:
    return elementwise("tanh", x)


def maximum(x: Any, bound: Any) -> Node:
    return elementwise("maximum", x, bound)


def minimum(x: Any, bound: Any) -> Node:
    return elementwise("minimum", x, bound)


def clip(x: Any, low: Any, high: Any) -> Node:
    return minimum(maximum(x, low), high)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose by a comparison, element by element if that is of tensors."""
    if not isinstance(condition, Node):
        return if_true if condition else if_false
    return nodes.select(condition, if_true, if_false)


# Reductions


def sum(x: Node, axis: int | tuple[int, ...] | None = None) -> Node:
    """The sum of a whole tensor as a scalar, or along axes, which remain with size 1."""
    x = nodes.cast(x, x.compute_dtype)
    axes = None if axis is None else _from_the_end(x, axis)
    if x.is_scalar or axes == ():
        return x
    # Squares are summed as they are read, so that they are never stored.
    is_square = x.op == "multiply" and x.operands[0] is x.operands[1]
    op, x = ("squares", x.operands[0]) if is_square else ("sum", x)
    x = _at_least_float32(x)
    return apply(op, x) if axes is None else apply(f"{op}_along", x, detail=axes)


def mean(x: Node, axis: int | tuple[int, ...] | None = None) -> Node:
    """The mean of a whole tensor as a scalar, or along axes, which remain with size 1."""
    if axis is None:
        return x if x.is_scalar else sum(x) / maximum(apply("size", x), 1)
    return sum(x, axis) / max(1, math.prod(x.shape[each] for each in _from_the_end(x, axis)))


def sum_of_squares(x: Node) -> Node:
    return sum(x * x)


def norm(x: Node) -> Node:
    """The L2 norm of a whole tensor."""
    return sqrt(sum_of_squares(x))


def _from_the_end(x: Node, axis: int | tuple[int, ...]) -> tuple[int, ...]:
    """The axes as negative numbers, which stay right when weights are stacked."""
    axes = (axis,) if isinstance(axis, int) else axis
    if not all(-x.ndim <= each < x.ndim for each in axes):
        raise ValueError(f"a tensor of shape {x.shape} has no axis {axis}")
    return tuple(each % x.ndim - x.ndim for each in axes)


# Matrices, in the last two axes


def matmul_add(a: Node, b: Node, c: Node, alpha: float = 1.0, beta: float = 1.0) -> Node:
    """`alpha·(a @ b) + beta·c` in one operation. The two factors are plain numbers."""
    return apply("matmul", *nodes.matrix_operands(a, b, c), detail=(float(alpha), float(beta)))


def identity(like: Node) -> Node:
    """The identity matrix with the shape and dtype of a square one."""
    return apply("identity", like)


def eigenvectors(symmetric: Node) -> Node:
    """The eigenvectors of a symmetric matrix as columns, by descending eigenvalue."""
    return apply("eigh", _at_least_float32(symmetric))


def orthogonal_factor(square: Node) -> Node:
    """The `Q` of a QR decomposition."""
    return apply("qr", _at_least_float32(square))


def _at_least_float32(x: Node) -> Node:
    return cast(x, "float64" if x.compute_dtype == "float64" else "float32")


def falling_order(row: Node) -> Node:
    """The positions of a row's values, from the largest to the smallest."""
    return apply("argsort", -row)


def columns(matrix: Node, positions: Node) -> Node:
    """The matrix with its columns reordered by `positions`."""
    return apply("take", matrix, positions)


def when(
    condition: Node, change: Callable[..., dict[str, Node]], **tensors: Node
) -> dict[str, Node]:
    """`tensors`, updated with `change(**tensors)` if a scalar condition holds.

    Unlike with `where`, the work is skipped otherwise. `change` may use only its arguments.
    """
    if not condition.is_scalar:
        raise ValueError("`when` takes a condition on scalars. For tensors, use `where`")
    given = {name: nodes.named_input(name, x.type) for name, x in tensors.items()}
    branch = Graph(change(**given))
    if any(given.get(name) is not node for name, node in branch.inputs.items()):
        raise ValueError("the function of `when` may use only the tensors that it is given")
    operands = [tensors[name] for name in (*branch.reads, *branch.writes)]
    joint = apply("when", apply("on_host", condition), *operands, detail=branch)
    return tensors | {
        name: apply("part", joint, detail=(name, given[name].type)) for name in branch.writes
    }
