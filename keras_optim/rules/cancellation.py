"""Finds the slots that need full precision, because a rule subtracts one from another."""

from collections.abc import Iterable, Mapping

from keras_optim.rules.graph import in_order
from keras_optim.rules.node import Node
from keras_optim.rules.ops import AVERAGING

#: For each operation that magnifies the error of a small operand, which operand that is.
_MAGNIFIES = {"divide": 1, "sqrt": 0, "log": 0, "power": 0}


def subtracted_slots(outputs: Iterable[Node], slots: Mapping[Node, str]) -> set[str]:
    """The slots whose difference ends up in a divisor, a root, a power or a logarithm.

    In centered RMSprop's `s − m²`, the rounding error of compact state can exceed the difference.
    """
    nodes = in_order(outputs)
    sources: dict[Node, frozenset[str]] = {}
    for node in nodes:
        own = [slots[node]] if node in slots else []
        sources[node] = frozenset(own).union(*(sources[each] for each in node.operands))
    found: set[str] = set()
    for node in in_order(x.operands[_MAGNIFIES[x.op]] for x in nodes if x.op in _MAGNIFIES):
        if _is_difference(node):
            left, right = (sources[each] for each in node.operands)
            found |= left | right if left and right and left != right else set()
    return found


def _is_difference(node: Node) -> bool:
    if node.op == "add":
        return _is_negated(node.operands[0]) != _is_negated(node.operands[1])
    return node.op == "subtract" and node.detail != AVERAGING


def _is_negated(node: Node) -> bool:
    if node.op == "multiply":
        return _is_negated(node.operands[0]) != _is_negated(node.operands[1])
    return node.op == "negative" or (node.op == "constant" and node.detail < 0)
