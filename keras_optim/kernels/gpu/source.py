"""The Triton emitter: a kernel for each pass, which serves all weights in one launch.

Each program of a launch takes one tile of one weight, and finds that weight's addresses in a
table on the device. Every argument is a plain integer, so one compiled kernel fits every launch.
"""

import math

from keras_optim.lowering.lowered import GRADIENT
from keras_optim.lowering.passes import Access, KernelPlan, Operand, Pass, Sharing
from keras_optim.rules.node import Node
from keras_optim.rules.operations import BLOCK_SIZE, NUMBER, Kind

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "logical_and": "&",
    "logical_or": "|",
    "left_shift": "<<",
    "right_shift": ">>",
}
_SPELLINGS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "exp", "log", "sqrt")},
    **{op: f"libdevice.{op}({{0}})" for op in ("expm1", "log1p", "tanh")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "power": "libdevice.pow({0}, {1})",
    "remainder": "remainder({0}, {1})",
    "sign": "sign({0})",
    "negative": "-{0}",
    "logical_not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "fill": "{1}",
    "spread": "{0}",
    "position": "start.to(tl.int32) + lane",
}
_HEADER = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

from keras_optim.kernels.gpu.library import (
    column_of, from_bfloat16, pointer, remainder, row_of, sign, to_bfloat16
)
"""
#: `table` holds rows with a number for each weight: see `TABLE_ROWS`. `owners` holds each tile's
#: weight. `gradients` and `settings` change with every step.
_ARGUMENTS = ("table", "owners", "weights", "tiles", "gradients", "settings", "sums", "partials")
#: After these comes a row of addresses for each operand that is a variable.
TABLE_ROWS = ("size", "first_tile")
#: A partial or misaligned tile is done in pieces of this size, which keeps that code small.
_EDGE_PIECE = 256


def tile_size(plan: KernelPlan) -> int:
    """Elements per tile. Narrower dtypes get larger tiles, to keep using the memory bandwidth."""
    if plan.has_blocks:
        return 512
    widths = [each.item_size for each in plan.operands if each.access == Access.ELEMENT]
    return 2048 if sum(widths) <= 8 else 1024


def options(plan: KernelPlan) -> dict[str, int]:
    """Triton's compiler options. With int8 state one warp is fastest, as it never has to sync."""
    return {"num_warps": 1 if plan.has_blocks else 4}


def variables_of(plan: KernelPlan) -> list[Operand]:
    return [x for x in plan.operands if x.sharing == Sharing.OWN and x.name != GRADIENT]


def emit(plan: KernelPlan) -> str:
    """A module with the kernels `pass_0`, `pass_1` and so on.

    After `_ARGUMENTS` each takes, for every operand that is stacked or shared, its address, its
    stride, and its `inner` and `count`.
    """
    return _HEADER + "".join(
        _KernelWriter(plan, each).text(n) for n, each in enumerate(plan.passes)
    )


class _KernelWriter:
    def __init__(self, plan: KernelPlan, own: Pass) -> None:
        self._plan = plan
        self._tile = tile_size(plan)
        self._names: dict[Node, str] = {}
        self._lines: list[str] = []
        for node in own.nodes:
            expression = self._expression(node)
            self._names[node] = f"v{len(self._names)}"
            self._lines.append(f"{self._names[node]} = {expression}")
        self._sums = own.sums
        for name, node in own.writes.items():
            address, mask = self._address(plan.index_of(name))
            self._lines.append(
                f"tl.store({address}, {self._names[node]}, {mask} if EDGE else None)"
            )
        for index, node in enumerate(own.sums):
            term = self._names[node.operands[0]]
            term = f"{term} * {term}" if node.op == "squares" else term
            total = f"tl.sum(tl.where(is_live, {term}, 0.0)).to({self._type(NUMBER)})"
            self._lines.append(f"total_{index} += {total}")

    def _type(self, dtype: str) -> str:
        names = {NUMBER: self._plan.number_dtype, "bool": "int1", "bfloat16": "int16"}
        return f"tl.{names.get(dtype, dtype)}"

    def _expression(self, node: Node) -> str:
        match node.op:
            case "constant":
                return f"tl.full([], {_literal(node.detail, node.dtype)}, {self._type(node.dtype)})"
            case "input":
                return self._input(node)
            case "size":
                return f"size.to({self._type(NUMBER)})"
            case "sum" | "squares":
                return self._number("sums", self._plan.rows_of(node)[0])
        operands = [self._names[each] for each in node.operands]
        match node.op:
            case "lift" if node.operands[0].dtype == node.dtype == "bool":
                # The interpreter would broadcast a scalar truth value as a float.
                return f"{operands[0]}.to(tl.int32) != tl.zeros([1, 1], tl.int32)"
            case "cast" | "round" | "lift":
                return self._cast(operands[0], node.operands[0].dtype, node.dtype)
            case "bitcast":
                return f"{operands[0]}.to({self._type(node.dtype)}, bitcast=True)"
            case "block_max":
                return f"tl.max(tl.where(is_live, {operands[0]}, -2147483648), 1, keep_dims=True)"
            case "maximum" | "minimum" if node.dtype == "int32":
                return f"tl.{node.op}({operands[0]}, {operands[1]})"
        return _SPELLINGS[node.op].format(*operands)

    def _cast(self, value: str, source: str, target: str) -> str:
        if source == target:
            return value
        value = f"from_bfloat16({value})" if source == "bfloat16" else value
        if target == "bfloat16":
            return f"to_bfloat16({value}.to(tl.float32))"
        return f"{value} != 0" if target == "bool" else f"{value}.to({self._type(target)})"

    def _number(self, matrix: str, row: int) -> str:
        return f"tl.load(pointer({matrix}, {self._type(NUMBER)}) + {row} * weights + weight)"

    def _input(self, node: Node) -> str:
        if node.kind == Kind.SETTING:
            number = self._number("settings", self._plan.settings.index(node.detail))
            return self._cast(number, NUMBER, node.dtype)
        address, mask = self._address(self._plan.index_of(node.detail))
        if node.is_scalar:
            return f"tl.load({address})"
        return f"tl.load({address}, {mask}, 0) if EDGE else tl.load({address})"

    def _address(self, index: int) -> tuple[str, str]:
        """Where an operand's values for this tile are, and the mask of those that exist."""
        operand = self._plan.operands[index]
        kind = self._type(operand.dtype)
        start = f"pointer(address_{index}, {kind})"
        match operand.access:
            case Access.SCALAR:
                return start, ""
            case Access.BLOCK:
                return f"{start} + start // {BLOCK_SIZE} + block", f"block * {BLOCK_SIZE} < live"
            case Access.COLUMN:
                return f"{start} + column_of(start, lane, count_{index})", "is_live"
            case Access.ROW:
                return f"{start} + row_of(start, lane, inner_{index}, count_{index})", "is_live"
        # Without the hint, an address from a table gets 4-byte loads in place of 16-byte ones.
        start = f"(address_{index} + start * {operand.item_size}).to(tl.pointer_type({kind}))"
        return f"({start} if EDGE else tl.multiple_of({start}, 16)) + lane", "is_live"

    def text(self, number: int) -> str:
        plan, tile = self._plan, self._tile
        variables = variables_of(plan)
        arguments, addresses, repeats = list(_ARGUMENTS), [], []
        for index, operand in enumerate(plan.operands):
            if operand.sharing != Sharing.OWN:
                repeats += [f"inner_{index}", f"count_{index}"]
                arguments += [f"buffer_{index}", f"stride_{index}", *repeats[-2:]]
                source = f"buffer_{index} + weight.to(tl.int64) * stride_{index}"
            elif operand.name == GRADIENT:
                source = "tl.load(pointer(gradients, tl.int64) + weight)"
            else:
                row = len(TABLE_ROWS) + variables.index(operand)
                source = f"tl.load(pointer(table, tl.int64) + {row} * weights + weight)"
            addresses.append(f"address_{index} = {source}")
        wide = [f"address_{i}" for i, x in enumerate(plan.operands) if x.access == Access.ELEMENT]
        totals = [f"total_{index}" for index in range(len(self._sums))]
        given = ["weights", "settings", "sums", "weight", "size", "start", *totals, *repeats]
        shared = ", ".join([*given, *(f"address_{index}" for index in range(len(plan.operands)))])
        number_type, indent = self._type(NUMBER), "\n    "
        partials = f"pointer(partials, {number_type}) + tl.program_id(0)"
        stores = [
            f"tl.store({partials} + {row} * tiles, {total})"
            for node, total in zip(self._sums, totals, strict=True)
            for row in plan.rows_of(node)
        ]

        def call(elements: int, is_edge: bool) -> str:
            results = f"{', '.join(totals)} = " if totals else ""
            return f"{results}tile_{number}({shared}, {elements // BLOCK_SIZE}, {is_edge})"

        # A mask stops wide loads, so only a tile that is partial or misaligned gets one.
        return f"""

@triton.jit
def tile_{number}({shared}, BLOCKS: tl.constexpr, EDGE: tl.constexpr):
    block = tl.arange(0, BLOCKS)[:, None]
    lane = block * {BLOCK_SIZE} + tl.arange(0, {BLOCK_SIZE})[None, :]
    live = tl.minimum(size - start, BLOCKS * {BLOCK_SIZE}).to(tl.int32)
    is_live = lane < live if EDGE else tl.full([BLOCKS, {BLOCK_SIZE}], 1, tl.int1)
    {indent.join(self._lines)}
    {"return " + ", ".join(totals) if totals else ""}


@triton.jit(do_not_specialize={arguments})
def pass_{number}({", ".join(f"{name}: tl.int64" for name in arguments)}):
    weight = tl.load(pointer(owners, tl.int32) + tl.program_id(0))
    size = tl.load(pointer(table, tl.int64) + weight)
    start = (tl.program_id(0) - tl.load(pointer(table, tl.int64) + weights + weight)) * {tile}
    {indent.join([*addresses, *(f"{each} = tl.zeros([], {number_type})" for each in totals)])}
    if (start + {tile} <= size) & (({" | ".join(wide)}) % 16 == 0):
        {call(tile, False)}
    else:
        stop = tl.minimum(start + {tile}, size)
        while start < stop:
            {call(_EDGE_PIECE, True)}
            start += {_EDGE_PIECE}
    {indent.join(stores)}
"""


def _literal(value: float, dtype: str) -> str:
    if "int" in dtype or dtype == "bool":
        return str(int(value))
    return repr(value) if math.isfinite(value) else f"float('{value}')"
