"""Every operation of a graph, declared once: its category, result type and implementation.

An implementation (`Operation.meaning`) calls NumPy-style functions on `xp`, an `Arrays` object, so
it also runs on TensorFlow, JAX and PyTorch. The LLVM and Triton code generators have their own for
the operations that can be fused into a kernel.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

#: The dtype of a scalar. Like a Python float, it takes the dtype of the tensor it is used with.
NUMBER = "number"
FLOATS = ("float32", "float64")
HALVES = ("float16", "bfloat16")
#: The elements that share one header in int8 state. Checkpoints depend on it.
BLOCK_SIZE = 32


class Kind(enum.IntEnum):
    """How fine-grained a value is. A result has the highest kind among its operands."""

    CONSTANT = 0
    #: A scalar that is known before any tensor is read: an option, the rate, the count.
    SETTING = 1
    #: A scalar that depends on a sum over tensors, and so is on their device.
    MEASURED = 2
    #: One value for each block of a tensor.
    BLOCK = 3
    TENSOR = 4


class Type(NamedTuple):
    kind: Kind = Kind.CONSTANT
    dtype: str = NUMBER
    #: The float dtype that arithmetic on the value is done in.
    compute_dtype: str = NUMBER
    shape: Shape = ()


class Category(enum.Enum):
    #: Each element follows from the operands' elements at the same position.
    ELEMENTWISE = enum.auto()
    #: Needs to know where a tensor's blocks begin.
    BLOCKWISE = enum.auto()
    #: Gives one scalar for a whole tensor.
    REDUCTION = enum.auto()
    #: Leaves the elements and their order as they are.
    VIEW = enum.auto()
    #: Needs a tensor's axes, so it can't be fused into a kernel.
    ARRAY = enum.auto()


class Instruction(NamedTuple):
    """What an operation's implementation gets besides its operands. See `Node` for `detail`."""

    op: str
    detail: Any
    dtype: str
    ndim: int
    #: 1 if several weights are stacked along a further first axis, and else 0.
    leading: int


class Operation(NamedTuple):
    category: Category
    #: Type inference: `result(detail, *operand_types)`.
    result: Callable[..., Type]
    #: The implementation: `meaning(xp, instruction, *operand_values)`.
    meaning: Callable[..., Any]


# Types


def _broadcast(*shapes: Shape) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} don't broadcast") from None


def _elementwise(_detail: Any, *operands: Type) -> Type:
    like = max(operands, key=lambda each: each.kind)
    shape = _broadcast(*(each.shape for each in operands))
    return Type(max(like.kind, Kind.SETTING), operands[-1].dtype, like.compute_dtype, shape)


def _truth(detail: Any, *operands: Type) -> Type:
    return _elementwise(detail, *operands)._replace(dtype="bool")


def _converted(dtypes: tuple[str, str], x: Type) -> Type:
    return x._replace(dtype=dtypes[0], compute_dtype=dtypes[1])


def _same(_detail: Any, x: Type, *_others: Type) -> Type:
    return x


def _scalar(_detail: Any, _x: Type) -> Type:
    return Type(Kind.MEASURED)


def _with_shape(shape: Shape, x: Type) -> Type:
    return x._replace(shape=shape)


def _reduced(axes: Shape, x: Type) -> Type:
    ndim = len(x.shape)
    return x._replace(shape=tuple(1 if i - ndim in axes else n for i, n in enumerate(x.shape)))


def _product(_scales: Any, a: Type, b: Type, addend: Type | None = None) -> Type:
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"Can't multiply matrices of shapes {a.shape} and {b.shape}.")
    shape = (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if addend is not None and addend.shape != shape:
        raise ValueError(f"Can't add shape {addend.shape} to a product of shape {shape}.")
    return a._replace(shape=shape)


def _square(_detail: Any, x: Type) -> Type:
    if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"a square matrix is needed, not shape {x.shape}")
    return x


def block_count(size: int) -> int:
    return -(-size // BLOCK_SIZE)


def _per_block(_detail: Any, x: Type) -> Type:
    return x._replace(kind=Kind.BLOCK, shape=(block_count(math.prod(x.shape)),))


# Implementations


def named(xp: Any, instruction: Instruction, *operands: Any) -> Any:
    """Implements an operation that NumPy has under the same name."""
    return xp.apply(instruction.op, *operands)


def _own_axes(instruction: Instruction, x: Any) -> Shape:
    return tuple(range(instruction.leading, len(x.shape)))


def _shapes(instruction: Instruction, x: Any) -> tuple[Shape, Shape]:
    """The shape of the stack, and that of one weight in it."""
    return tuple(x.shape[: instruction.leading]), tuple(x.shape[instruction.leading :])


def _lift(xp: Any, instruction: Instruction, x: Any) -> Any:
    x = xp.cast(x, instruction.dtype)
    return xp.apply("reshape", x, (-1,) + (1,) * instruction.ndim) if instruction.leading else x


def _block_max(xp: Any, instruction: Instruction, x: Any) -> Any:
    stack, shape = _shapes(instruction, x)
    size = math.prod(shape)
    if size % BLOCK_SIZE:
        x = xp.apply("reshape", x, (*stack, size))
        last = xp.apply("broadcast_to", x[..., -1:], (*stack, -size % BLOCK_SIZE))
        x = xp.concatenate([x, last], -1)
    return xp.max(xp.apply("reshape", x, (*stack, block_count(size), BLOCK_SIZE)))


def _spread(xp: Any, instruction: Instruction, blocks: Any, like: Any) -> Any:
    stack, shape = _shapes(instruction, like)
    size, count = math.prod(shape), blocks.shape[-1]
    x = xp.apply("broadcast_to", blocks[..., None], (*stack, count, BLOCK_SIZE))
    if size % BLOCK_SIZE:
        x = xp.apply("reshape", x, (*stack, count * BLOCK_SIZE))[..., :size]
    return xp.apply("reshape", x, (*stack, *shape))


def _size(xp: Any, instruction: Instruction, x: Any) -> Any:
    stack, shape = _shapes(instruction, x)
    return xp.apply("broadcast_to", xp.constant(math.prod(shape), instruction.dtype), stack)


def _transpose(xp: Any, instruction: Instruction, x: Any) -> Any:
    leading = instruction.leading
    return xp.apply("transpose", x, (*range(leading), *(leading + a for a in instruction.detail)))


def _matmul(xp: Any, instruction: Instruction, a: Any, b: Any, addend: Any = None) -> Any:
    return xp.matmul(a, b) if addend is None else xp.matmul_add(a, b, addend, *instruction.detail)


def _identity(xp: Any, instruction: Instruction, like: Any) -> Any:
    index = xp.count_to((like.shape[-1],))
    diagonal = xp.cast(xp.apply("equal", index[:, None], index[None, :]), instruction.dtype)
    return xp.apply("broadcast_to", diagonal, like.shape)


def _scaled_down(xp: Any, x: Any, largest: Any, dtype: str) -> Any:
    """Divide by `largest` and zero the tiny entries, whose squares would break `eigh` or `qr`."""
    x = x / xp.apply("maximum", largest, xp.constant(np.finfo(dtype).tiny, dtype))
    # NaN fails the comparison too. A NaN gradient has ruined the weights anyway.
    is_usable = xp.apply("less", xp.constant(np.finfo(dtype).eps ** 2, dtype), xp.apply("abs", x))
    return xp.apply("where", is_usable, x, xp.constant(0.0, dtype))


def _eigh(xp: Any, instruction: Instruction, x: Any) -> Any:
    largest = xp.max(xp.max(xp.apply("abs", x)))[..., None, None]
    return xp.eigh(_scaled_down(xp, x, largest, instruction.dtype))


def _qr(xp: Any, instruction: Instruction, x: Any) -> Any:
    """The Q of a QR decomposition. The columns are scaled first, which does not change Q."""
    largest = xp.max(xp.apply("abs", x), -2)[..., None, :]
    return xp.qr(_scaled_down(xp, x, largest, instruction.dtype))


def _when(xp: Any, instruction: Instruction, conditions: Any, *tensors: Any) -> dict[str, Any]:
    """Run the graph in `detail`, and keep its results for the weights whose condition holds."""
    branch = instruction.detail
    given = dict(zip(branch.tensor_names, tensors, strict=True))

    def changed() -> list[Any]:
        chosen, results = xp.from_host(conditions), []
        for name, new in branch.run(xp, given).items():
            own = xp.apply("reshape", chosen, (-1,) + (1,) * (len(new.shape) - 1))
            results.append(xp.apply("where", own, new, given[name]))
        return results

    results = xp.choose(xp.any(conditions), changed, lambda: [given[n] for n in branch.outputs])
    return dict(zip(branch.outputs, results, strict=True))


_ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "remainder", "power", "maximum", "minimum"),
    *("negative", "abs", "sign", "floor", "sqrt", "exp", "expm1", "log", "log1p", "tanh"),
    *("bitwise_and", "bitwise_or", "left_shift", "right_shift", "where"),
)
_LOGIC = ("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not")
_ELEMENTWISE, _BLOCKWISE, _REDUCTION, _VIEW, _ARRAY = Category

#: The leaves of a graph, "input" and "constant", are not listed.
OPERATIONS = {
    **dict.fromkeys(_ARITHMETIC, Operation(_ELEMENTWISE, _elementwise, named)),
    **dict.fromkeys(_LOGIC, Operation(_ELEMENTWISE, _truth, named)),
    "cast": Operation(_ELEMENTWISE, _converted, lambda xp, i, x: xp.cast(x, i.dtype)),
    # A cast down that no compiler may cancel against a later cast up.
    "round": Operation(_ELEMENTWISE, _converted, lambda xp, i, x: xp.round(x, i.dtype)),
    "bitcast": Operation(_ELEMENTWISE, _converted, lambda xp, i, x: xp.bitcast(x, i.dtype)),
    # Casts and reshapes a scalar so that it broadcasts against tensors. `detail` is the new type.
    "lift": Operation(_ELEMENTWISE, lambda lifted, _x: lifted, _lift),
    # The second operand, in the shape of the first.
    "fill": Operation(_ELEMENTWISE, _same, lambda xp, _, like, x: xp.fill(like, x)),
    # Marks a condition that must stay on the host, where reading it waits for nothing.
    "on_host": Operation(_VIEW, _same, lambda _xp, _, x: x),
    # Each element's index in the flattened tensor.
    "position": Operation(
        _BLOCKWISE,
        lambda _, like: like._replace(dtype="int32"),
        lambda xp, i, like: xp.count_to(_shapes(i, like)[1]),
    ),
    "block_max": Operation(_BLOCKWISE, _per_block, _block_max),
    # A block's value for each of its elements.
    "spread": Operation(
        _BLOCKWISE, lambda _, x, like: x._replace(kind=Kind.TENSOR, shape=like.shape), _spread
    ),
    "sum": Operation(
        _REDUCTION, _scalar, lambda xp, i, x: xp.cast(xp.sum(x, _own_axes(i, x)), i.dtype)
    ),
    "squares": Operation(
        _REDUCTION, _scalar, lambda xp, i, x: xp.cast(xp.squares(x, _own_axes(i, x)), i.dtype)
    ),
    "size": Operation(_REDUCTION, _scalar, _size),
    "reshape": Operation(
        _VIEW, _with_shape, lambda xp, i, x: xp.apply("reshape", x, _shapes(i, x)[0] + i.detail)
    ),
    # Tells a kernel to repeat a small operand. Array libraries broadcast by themselves.
    "broadcast": Operation(_VIEW, _with_shape, lambda _xp, _, x: x),
    "transpose": Operation(
        _ARRAY, lambda axes, x: x._replace(shape=tuple(x.shape[a] for a in axes)), _transpose
    ),
    # Axes are counted from the end, so they stay right when weights are stacked.
    "sum_along": Operation(_ARRAY, _reduced, lambda xp, i, x: xp.sum(x, i.detail, True)),
    "squares_along": Operation(_ARRAY, _reduced, lambda xp, i, x: xp.squares(x, i.detail, True)),
    # With a third operand, it is `alpha·(a @ b) + beta·c`, and `detail` is `(alpha, beta)`.
    "matmul": Operation(_ARRAY, _product, _matmul),
    "identity": Operation(_ARRAY, _square, _identity),
    "eigh": Operation(_ARRAY, _square, _eigh),
    "qr": Operation(_ARRAY, _square, _qr),
    "argsort": Operation(
        _ARRAY, lambda _, x: x._replace(dtype="int32"), lambda xp, _, x: xp.argsort(x)
    ),
    "take": Operation(_ARRAY, _same, lambda xp, _, x, positions: xp.take(x, positions)),
    "when": Operation(_ARRAY, lambda *_: Type(Kind.TENSOR), _when),
    # One of the results of "when". `detail` is its name and its type.
    "part": Operation(_ARRAY, lambda part, _: part[1], lambda _xp, i, parts: parts[i.detail[0]]),
}
