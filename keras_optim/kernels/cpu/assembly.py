"""Generates LLVM assembly for a CPU kernel, with one function for each pass.

The code is explicitly vectorised, so its speed does not depend on LLVM's auto-vectoriser, and it
compiles in some tens of milliseconds. Scalars are doubles, computed before the loop.
"""

from keras_optim.kernels.cpu import launcher
from keras_optim.kernels.cpu.arithmetic import Arithmetic, Value, literal, numbers
from keras_optim.kernels.cpu.native import PREFIX
from keras_optim.kernels.cpu.platform import Target
from keras_optim.lowering.passes import Access, KernelPlan, Pass
from keras_optim.rules.node import Node
from keras_optim.rules.operations import BLOCK_SIZE, NUMBER, Kind

#: Elements per loop iteration. That is four AVX2 registers, enough to hide instruction latency.
_VECTOR_WIDTH = 32

#: The parameters of a pass's function. `addresses` points to each operand's data, and `records` to
#: the operands' fields in the launch description. The loop runs `blocks` times, starting at block
#: `first`, and `live` lanes of a block hold real data. `sums` holds the totals of earlier passes,
#: and this pass adds its own sums to `partial`.
_PARAMETERS = (
    *("addresses", "blocks", "first", "live", "records", "size", "settings", "table_width"),
    *("sums", "partial"),
)


def lanes_of(plan: KernelPlan) -> int:
    """The elements per loop iteration. With int8 state, that is one quantisation block."""
    return BLOCK_SIZE if plan.has_blocks else _VECTOR_WIDTH


def emit(plan: KernelPlan, setting_rows: dict[str, int], target: Target) -> str:
    """A module with the functions `pass_0`, `pass_1` and so on."""
    declared, start, end = target.flush_subnormals()
    declarations = set(declared)
    parameters = ", ".join(f"i64 %{name}" for name in _PARAMETERS)
    lines = []
    for number, each in enumerate(plan.passes):
        body = _Function(plan, each, setting_rows, declarations).lines
        lines += [
            f"define void @pass_{number}({parameters}) {{",
            *start,
            *body,
            *end,
            "ret void",
            "}",
        ]
    return "\n".join([*sorted(declarations), *lines])


class _Function(Arithmetic):
    def __init__(
        self, plan: KernelPlan, own: Pass, setting_rows: dict[str, int], declarations: set[str]
    ) -> None:
        super().__init__(declarations)
        self._plan = plan
        self._setting_rows = setting_rows
        self._lanes = lanes = lanes_of(plan)
        self._values: dict[Node, Value] = {}

        self.lines += [f"%spare.pointer = alloca [{lanes} x i64]"]
        self.lines += [f"%spare = ptrtoint [{lanes} x i64]* %spare.pointer to i64"]
        self._addresses = {
            operand.name: self.load("%addresses", index, "int64").text
            for index, operand in enumerate(plan.operands)
        }
        self._lane = numbers(range(lanes))
        live = self.spread(self.emit("trunc i64 %live to i32", "int32"), lanes)
        self._is_live = self.binary("less", self._lane, live)
        self._compute([node for node in own.nodes if node.is_scalar])
        # Keep boolean constants as int32 masks, or LLVM would unpack them on every iteration.
        lifts = [node for node in own.nodes if node.op == "lift" and node.kind == Kind.TENSOR]
        masks = {node: self._mask(node.operands[0]) for node in lifts if node.dtype == "bool"}
        self._compute([node for node in lifts if node not in masks])

        self.lines += ["br label %entry", "entry:", "br label %loop", "loop:"]
        self.lines.append("%block = phi i64 [0, %entry], [%next, %latch]")
        totals = [Value(f"%total{n}", x.operands[0].dtype, lanes) for n, x in enumerate(own.sums)]
        for total in totals:
            name = total.text
            self.lines.append(
                f"{name} = phi {total.type} [zeroinitializer, %entry], [{name}.next, %latch]"
            )
        self.lines += ["%index = add i64 %first, %block", f"%start = mul i64 %index, {lanes}"]
        self._values |= {node: self.binary("less", mask, 0) for node, mask in masks.items()}
        self._compute(own.nodes)
        for node, total in zip(own.sums, totals, strict=True):
            self.lines.append(f"{total.text}.next = fadd {total}, {self._term(node).text}")
        for name, node in own.writes.items():
            self.store(self._values[node], self._addresses[name], "%block")
        self.lines += ["br label %latch", "latch:", "%next = add i64 %block, 1"]
        self.lines += ["%more = icmp slt i64 %next, %blocks"]
        self.lines += ["br i1 %more, label %loop, label %done", "done:"]

        for node, total in zip(own.sums, totals, strict=True):
            vector = self.cast(total._replace(text=f"{total.text}.next"), "float64")
            added = self.reduce("add", vector)
            for row in plan.rows_of(node):
                earlier = self.load("%partial", row, "float64")
                self.store(self.binary("add", earlier, added), "%partial", row)

    def _mask(self, condition: Node) -> Value:
        is_true = self.cast(self._values[condition], "bool")
        return self.spread(self.convert("sext", is_true, "int32"), self._lanes)

    def _lanes_of(self, node: Node) -> int:
        return self._lanes if node.kind == Kind.TENSOR else 1

    def _compute(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node not in self._values:
                self._values[node] = self._value_of(node)

    def _value_of(self, node: Node) -> Value:
        match node.op:
            case "sum" | "squares":
                return self.cast(self.load("%sums", self._plan.rows_of(node)[0], "float64"), NUMBER)
            case "size":
                return self.emit("sitofp i64 %size to double", NUMBER)
            case "constant":
                return literal(node.detail, node.dtype, 1)
            case "input":
                return self._input(node)
        operands = [
            literal(each.detail, each.dtype, 1 if node.op == "lift" else self._lanes_of(node))
            if each.op == "constant"
            else self._values[each]
            for each in node.operands
        ]
        match node.op:
            case "cast" | "round":
                return self.cast(operands[0], node.dtype)
            case "bitcast":
                return self.convert("bitcast", operands[0], node.dtype)
            case "lift" | "spread":
                return self.spread(self.cast(operands[0], node.dtype), self._lanes_of(node))
            case "fill":
                return operands[1]
            case "position":
                start = self.emit("trunc i64 %start to i32", "int32")
                return self.binary("add", self.spread(start, self._lanes), self._lane)
            case "block_max":
                return self.reduce("maximum", operands[0])
        return self.elementwise(node.op, *operands)

    def _input(self, node: Node) -> Value:
        plan, name = self._plan, node.detail
        if node.kind == Kind.SETTING:
            offset = self.emit(f"mul i64 %table_width, {self._setting_rows[name]}").text
            return self.cast(self.load("%settings", offset, plan.number_dtype), NUMBER)
        operand, address = plan.operands[plan.index_of(name)], self._addresses[name]
        if operand.access == Access.SCALAR:
            return self.cast(self.load(address, 0, operand.dtype), NUMBER)
        if operand.access in (Access.ROW, Access.COLUMN):
            return self._repeated(plan.index_of(name), address)
        return self.load(address, "%block", node.dtype, self._lanes_of(node))

    def _repeated(self, index: int, address: str) -> Value:
        """Load a broadcast operand. If the block spans two rows, gather it value by value."""
        operand, lanes, label = self._plan.operands[index], self._lanes, f"operand{index}"
        record = self.emit(f"add i64 %records, {8 * launcher.OPERAND_FIELDS * index}").text
        inner, count = (
            self.load(record, x, "int64").text for x in (launcher.INNER, launcher.COUNT)
        )
        period = count if operand.access == Access.COLUMN else inner
        within = self.emit(f"urem i64 %start, {period}").text
        end = self.emit(f"add i64 {within}, {lanes}").text
        fits = self.emit(f"icmp ule i64 {end}, {period}").text
        self.lines += [f"br i1 {fits}, label %{label}.fits, label %{label}.split", f"{label}.fits:"]
        if operand.access == Access.COLUMN:
            start = self.address(address, within, operand.dtype)
            plain = self.load(start, 0, operand.dtype, lanes)
        else:
            row = self.emit(f"urem i64 {self.emit(f'udiv i64 %start, {inner}').text}, {count}")
            plain = self.spread(self.load(address, row.text, operand.dtype), lanes)
        self.lines += [f"br label %{label}", f"{label}.split:"]
        arguments = ("%spare", address, record, "%start", "%live", str(lanes))
        self.call(f"{PREFIX}gather", *(Value(each, "int64", 1) for each in arguments))
        gathered = self.load("%spare", 0, operand.dtype, lanes)
        self.lines += [f"br label %{label}", f"{label}:"]
        choices = f"[{plain.text}, %{label}.fits], [{gathered.text}, %{label}.split]"
        return self.emit(f"phi {plain.type} {choices}", operand.dtype, lanes)

    def _term(self, node: Node) -> Value:
        """One block's contribution to a sum, with the lanes past the tensor's end set to zero."""
        x = self._values[node.operands[0]]
        x = self.binary("multiply", x, x) if node.op == "squares" else x
        return self.select(self._is_live, x, literal(0, x.dtype, self._lanes))
