"""The symbolic tensors of a rule. Arithmetic on them records a node and computes nothing."""

import math
import numbers
import weakref
from typing import Any, ClassVar, NoReturn

from keras_optim.rules.operations import FLOATS, HALVES, OPERATIONS, Category, Kind, Shape, Type


class Node:
    """One operation in a graph. Equal nodes are the same object, so nothing is computed twice."""

    _existing: ClassVar[weakref.WeakValueDictionary[Any, "Node"]] = weakref.WeakValueDictionary()
    __array_ufunc__ = None

    op: str
    operands: tuple["Node", ...]
    #: The static argument: an input's name, a constant's value, axes, a shape or the like.
    detail: Any
    type: Type
    kind: Kind
    dtype: str
    compute_dtype: str
    shape: Shape

    @classmethod
    def of(cls, op: str, operands: tuple["Node", ...], detail: Any, result: Type) -> "Node":
        key = (op, tuple(map(id, operands)), detail, result)
        if (node := cls._existing.get(key)) is None:
            node = cls()
            node.op, node.operands, node.detail, node.type = op, operands, detail, result
            node.kind, node.dtype, node.compute_dtype, node.shape = result
            cls._existing[key] = node
        return node

    def with_operands(self, *operands: "Node") -> "Node":
        return Node.of(self.op, operands, self.detail, self.type)

    @property
    def category(self) -> Category | None:
        """The operation's category, or None for an input or a constant."""
        return OPERATIONS[self.op].category if self.operands else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_scalar(self) -> bool:
        return self.kind < Kind.BLOCK

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __add__(self, other: Any) -> "Node":
        return elementwise("add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return elementwise("subtract", self, other)

    def __mul__(self, other: Any) -> "Node":
        return elementwise("multiply", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return elementwise("divide", self, other)

    def __mod__(self, other: Any) -> "Node":
        return elementwise("remainder", self, other)

    def __floordiv__(self, other: Any) -> "Node":
        return elementwise("floor", (self - self % other) / other + 0.5)

    def __pow__(self, exponent: Any) -> "Node":
        if isinstance(exponent, numbers.Real) and float(exponent) in (-1, -0.5, 0.5, 1, 2):
            if float(exponent) < 0:
                return 1 / self**-exponent
            return {0.5: elementwise("sqrt", self), 1: self, 2: self * self}[float(exponent)]
        return elementwise("power", self, exponent)

    def __radd__(self, other: Any) -> "Node":
        return elementwise("add", other, self)

    def __rsub__(self, other: Any) -> "Node":
        return elementwise("subtract", other, self)

    def __rmul__(self, other: Any) -> "Node":
        return elementwise("multiply", other, self)

    def __rtruediv__(self, other: Any) -> "Node":
        return elementwise("divide", other, self)

    def __rpow__(self, base: Any) -> "Node":
        return elementwise("power", base, self)

    def __neg__(self) -> "Node":
        return elementwise("negative", self)

    def __pos__(self) -> "Node":
        return self

    def __abs__(self) -> "Node":
        return elementwise("abs", self)

    def __lt__(self, other: Any) -> "Node":
        return elementwise("less", self, other)

    def __le__(self, other: Any) -> "Node":
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Any) -> "Node":
        return elementwise("less", other, self)

    def __ge__(self, other: Any) -> "Node":
        return elementwise("less_equal", other, self)

    def __eq__(self, other: Any) -> "Node":  # type: ignore[override]
        return elementwise("equal", self, other)

    def __ne__(self, other: Any) -> "Node":  # type: ignore[override]
        return elementwise("not_equal", self, other)

    def __and__(self, other: Any) -> "Node":
        return _bitwise("and", self, other)

    def __or__(self, other: Any) -> "Node":
        return _bitwise("or", self, other)

    def __invert__(self) -> "Node":
        return _bitwise("not", self)

    def __lshift__(self, other: Any) -> "Node":
        return elementwise("left_shift", self, other)

    def __rshift__(self, other: Any) -> "Node":
        return elementwise("right_shift", self, other)

    def __matmul__(self, other: "Node") -> "Node":
        return apply("matmul", *matrix_operands(self, other))

    @property
    def T(self) -> "Node":
        """The last two axes swapped."""
        return transpose(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    __hash__ = object.__hash__

    def _has_no_value(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise TypeError(
            "a rule is traced once, so its tensors and scalars have no values yet. Choose with "
            "`keras_optim.ops.where` instead of `if`, and compute with `keras_optim.ops` instead "
            "of `math`, NumPy or `keras.ops`"
        )

    __bool__ = __float__ = __int__ = __array__ = __iter__ = _has_no_value


def apply(op: str, *operands: Node, detail: Any = None) -> Node:
    """The node for one of the `OPERATIONS`. The operands must already have the right dtypes."""
    result = OPERATIONS[op].result(detail, *(each.type for each in operands))
    return Node.of(op, operands, detail, result)


def named_input(name: str, of_type: Type) -> Node:
    return Node.of("input", (), name, of_type)


def setting(name: str) -> Node:
    return named_input(name, Type(Kind.SETTING))


def measured(name: str) -> Node:
    return named_input(name, Type(Kind.MEASURED))


def tensor(name: str, shape: Shape, dtype: str, compute_dtype: str) -> Node:
    return named_input(name, Type(Kind.TENSOR, dtype, compute_dtype, shape))


def as_node(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise TypeError(f"a rule computes with its own tensors and with numbers, not {value!r}")
    return Node.of("constant", (), float(value), Type())


def convert(op: str, node: Node, dtype: str) -> Node:
    """A change of dtype. The compute dtype changes too only for float32 and float64."""
    return apply(op, node, detail=(dtype, dtype if dtype in FLOATS else node.compute_dtype))


def cast(node: Node, dtype: str) -> Node:
    return node if node.dtype == dtype else convert("cast", node, dtype)


def compute_in(node: Node, dtype: str) -> Node:
    """Like `cast`, but arithmetic on the result is done in that dtype, even if it has 16 bits."""
    if node.dtype == node.compute_dtype == dtype:
        return node
    return apply("cast", node, detail=(dtype, dtype))


def reshape(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else apply("reshape", node, detail=shape)


def transpose(node: Node, axes: Shape) -> Node:
    return node if axes == tuple(range(node.ndim)) else apply("transpose", node, detail=axes)


def _with_rank(node: Node, ndim: int) -> Node:
    return reshape(node, (1,) * (ndim - node.ndim) + node.shape)


def lift(value: Any, like: Type, dtype: str) -> Node:
    """Cast a number or node to `dtype`, and give it the rank to broadcast against `like`."""
    node = as_node(value)
    if node.op == "constant":
        return Node.of("constant", (), node.detail, Type(dtype=dtype))
    if like.kind < Kind.BLOCK:
        return cast(node, dtype)
    ndim = len(like.shape)
    if node.is_scalar:
        return apply("lift", node, detail=like._replace(dtype=dtype, shape=(1,) * ndim))
    return _with_rank(compute_in(node, dtype) if dtype in HALVES else cast(node, dtype), ndim)


def _common_type(operands: tuple[Any, ...]) -> Type:
    """The type of the operand of highest kind and rank, with the widest compute dtype."""
    nodes = list(map(as_node, operands))
    like = max(nodes, key=lambda node: (node.kind, node.ndim)).type
    dtypes = {node.compute_dtype for node in nodes if not node.is_scalar}
    if len(dtypes) > 1:
        return like._replace(compute_dtype="float64" if "float64" in dtypes else "float32")
    return like


def _lifted(operands: tuple[Any, ...], like: Type) -> list[Node]:
    is_integer = any(as_node(each).dtype == "int32" for each in operands)
    return [lift(each, like, "int32" if is_integer else like.compute_dtype) for each in operands]


def elementwise(op: str, *operands: Any) -> Node:
    return apply(op, *_lifted(operands, _common_type(operands)))


def select(condition: Node, *choices: Any) -> Node:
    like = _common_type((condition, *choices))
    chosen = apply("where", lift(condition, like, "bool"), *_lifted(choices, like))
    return Node.of(
        "where", chosen.operands, None, chosen.type._replace(compute_dtype=like.compute_dtype)
    )


def matrix_operands(*matrices: Any) -> list[Node]:
    """The matrices, brought to one dtype and one rank."""
    for each in map(as_node, matrices):
        if each.ndim < 2:
            raise ValueError(f"Can't multiply a tensor of shape {each.shape} as a matrix.")
    like = _common_type(matrices)
    return [lift(each, like, like.compute_dtype) for each in matrices]


def _bitwise(name: str, *operands: Any) -> Node:
    like = _common_type(operands)
    if like.dtype == "int32":
        return elementwise(f"bitwise_{name}", *operands)
    return apply(f"logical_{name}", *(lift(each, like, "bool") for each in operands))
