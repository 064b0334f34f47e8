"""The computation graph of a traced rule. It is the same on every backend."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping

from keras_optim.rules.node import Node, as_node, named_input
from keras_optim.rules.operations import HALVES, Category, Kind

#: The operations that add up a whole tensor.
SUMS = ("sum", "squares")


def in_order(
    roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """`roots` and their dependencies in topological order. The search stops where `is_leaf`."""
    done: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        node = pending[-1]
        waiting = [] if is_leaf(node) else [each for each in node.operands if each not in done]
        if waiting:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def substitute(roots: Mapping[str, Node], replacements: Mapping[Node, Node]) -> dict[str, Node]:
    """The same computation, with some nodes exchanged for others of the same type."""
    new = dict(replacements)
    for node in in_order(roots.values(), replacements.__contains__):
        if node not in new:
            new[node] = node.with_operands(*(new[operand] for operand in node.operands))
    return {name: new[node] for name, node in roots.items()}


class Graph:
    """Named outputs, and the nodes that they depend on.

    A tensor among the outputs is the next value of the variable of that name. A scalar is a
    result, of which a run gives one for each weight.
    """

    def __init__(self, outputs: Mapping[str, Node]) -> None:
        self.outputs = dict(outputs)
        self.nodes = in_order(self.outputs.values())
        self.inputs: dict[str, Node] = {n.detail: n for n in self.nodes if n.op == "input"}
        self.writes = [name for name, node in self.outputs.items() if not node.is_scalar]
        self.results = [name for name, node in self.outputs.items() if node.is_scalar]
        #: The names of the scalars that all weights share, such as sums over them.
        self.shared = [name for name, node in self.inputs.items() if node.kind == Kind.MEASURED]
        #: The names of the tensors that are only read.
        self.reads = [
            name
            for name, node in self.inputs.items()
            if not node.is_scalar and name not in self.outputs
        ]

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether it works element by element, apart from sums, and so suits any shape."""
        shapes = {node.shape for node in self.inputs.values() if node.kind == Kind.TENSOR}
        return (
            len(shapes) == 1
            and all(self.outputs[name].op in SUMS for name in self.results)
            and not any(node.category in (Category.VIEW, Category.ARRAY) for node in self.nodes)
            and not any(node.compute_dtype in HALVES for node in self.nodes)
        )

    @functools.cached_property
    def key(self) -> str:
        """A cache key for the graph's compiled code. It is the same in every process."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        lines = [
            (
                node.op,
                [numbers[operand] for operand in node.operands],
                _detail_key(node),
                (int(node.kind), node.dtype, None if self.is_flat else node.shape),
            )
            for node in self.nodes
        ]
        outputs = {name: numbers[node] for name, node in self.outputs.items()}
        return hashlib.sha256(repr((lines, outputs)).encode()).hexdigest()

    def split(self, is_early: Callable[[Node], bool], prefix: str) -> tuple["Graph", "Graph"]:
        """Two graphs: the `is_early` nodes, and the rest, which takes their values as inputs."""
        border = filter(is_early, in_order(self.outputs.values(), is_early))
        inputs = {
            node: named_input(f"{prefix}.{number}", node.type) for number, node in enumerate(border)
        }
        early = Graph({each.detail: node for node, each in inputs.items()})
        return early, Graph(substitute(self.outputs, inputs))


def with_constant_sizes(graph: Graph) -> Graph:
    """Replace each `size` node by a constant. The graph then fits only its traced shape."""
    sizes = {n: as_node(n.operands[0].size) for n in graph.nodes if n.op == "size"}
    return Graph(substitute(graph.outputs, sizes)) if sizes else graph


def _detail_key(node: Node) -> object:
    if isinstance(node.detail, Graph):
        return node.detail.key
    # A "lift" node's `detail` holds a rank, and an elementwise graph's key must not depend on rank.
    return None if node.op == "lift" else node.detail
