"""Turns a rule into in-place PyTorch calls, as one would write them by hand.

Run on tensors, `w - rate * g / d` allocates three results. Run on `Term`s, it records a graph
from which `Program` emits one `addcdiv` into `w`.
"""

from collections.abc import Callable
from typing import Any

import torch

#: These take a number as the bound, which `torch.maximum` and `torch.minimum` don't.
FUNCTIONS = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}
_FUSED_WITH_ADD = {torch.mul: torch.addcmul, torch.div: torch.addcdiv}


class Node:
    """One call, or an input if `function` is None."""

    def __init__(self, function: Callable[..., Any] | None, *arguments: Any, **options: Any):
        self.function = function
        self.arguments = arguments
        self.options = options


class Term:
    """`factor × node`. The factor is held back, since most calls can apply one for free."""

    __array_ufunc__ = None

    def __init__(self, node: Node, factor: float = 1.0) -> None:
        self.node = node
        self.factor = factor
        self.settled = node if factor == 1 else Node(torch.mul, node, factor)

    @staticmethod
    def of(function: str, *arguments: Any) -> "Term":
        nodes = (a.settled if isinstance(a, Term) else a for a in arguments)
        return Term(Node(FUNCTIONS.get(function) or getattr(torch, function), *nodes))

    def __mul__(self, other: Any) -> "Term":
        if isinstance(other, int | float):
            return Term(self.node, self.factor * other)
        return Term.of("mul", self, other)

    def __truediv__(self, other: Any) -> "Term":
        if isinstance(other, Term):
            return Term(Node(torch.div, self.node, other.settled), self.factor)
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> "Term":
        return Term.of("reciprocal", self) * other

    def __add__(self, other: Any) -> "Term":
        if not isinstance(other, Term):
            return Term.of("add", self, other)
        base, addend = (other, self) if other.factor == 1 != self.factor else (self, other)
        if fused := _FUSED_WITH_ADD.get(addend.node.function):
            factors = addend.node.arguments
            if all(isinstance(factor, Node) for factor in factors):
                return Term(Node(fused, base.settled, *factors, value=addend.factor))
        return Term(Node(torch.add, base.settled, addend.node, alpha=addend.factor))

    def __neg__(self) -> "Term":
        return self * -1

    def __sub__(self, other: Any) -> "Term":
        return self + -other

    def __rsub__(self, other: Any) -> "Term":
        return -self + other

    def __pow__(self, exponent: float) -> "Term":
        return Term.of("pow", self, exponent)

    __radd__ = __add__
    __rmul__ = __mul__


class Program:
    """Calls that overwrite the inputs with the outputs of the same name.

    A call works on registers: first the inputs named in `reads`, then `scratch_count` spare ones.
    """

    def __init__(self, inputs: dict[str, Term], outputs: dict[str, Term]) -> None:
        results = {name: term.settled for name, term in outputs.items()}
        order: dict[Node, None] = {}
        for node in results.values():
            _schedule(node, order)
        last_use = {a: time for time, n in enumerate(order) for a in n.arguments if type(a) is Node}
        last_use |= dict.fromkeys(results.values(), len(order))

        self.reads = [name for name in inputs if name in outputs or inputs[name].node in last_use]
        self.writes = list(outputs)
        self.scratch_count = 0
        self.calls: list[tuple[Any, list[Any], dict[str, Any], int]] = []
        register = {inputs[name].node: index for index, name in enumerate(self.reads)}
        destination = {node: inputs[name].node for name, node in results.items()}
        free: list[int] = []
        for time, node in enumerate(order):
            for argument in {a for a in node.arguments if type(a) is Node}:
                if last_use[argument] == time and argument.function is not None:
                    free.append(register[argument])
            if node in destination and last_use.get(destination[node], time) <= time:
                register[node] = register[destination[node]]
            elif free:
                register[node] = free.pop()
            else:
                register[node] = len(self.reads) + self.scratch_count
                self.scratch_count += 1
            operands = [_Register(register[a]) if type(a) is Node else a for a in node.arguments]
            self.calls.append((node.function, operands, node.options, register[node]))
        self.copies = [
            (self.reads.index(name), register[node])
            for name, node in results.items()
            if register[node] != self.reads.index(name)
        ]

    def run(self, registers: list[torch.Tensor]) -> None:
        for function, operands, options, target in self.calls:
            values = [registers[o] if type(o) is _Register else o for o in operands]
            function(*values, **options, out=registers[target])
        for target, source in self.copies:
            registers[target].copy_(registers[source])


class _Register(int):
    """An operand that is the number of a register, not a constant."""


def _schedule(node: Node, order: dict[Node, None]) -> None:
    if node.function is not None and node not in order:
        for argument in node.arguments:
            if type(argument) is Node:
                _schedule(argument, order)
        order[node] = None
