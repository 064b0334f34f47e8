"""Splits a graph into stages that alternate between kernels and array operations.

Even-numbered stages work element by element on tensors of the weight's size, so a kernel can run
them. Odd-numbered stages hold the matrix products, factorisations and sums along axes.

A value that passes from one stage to a later one is a *temporary*. A later kernel recomputes the
elementwise values that it needs, because that moves less memory than storing them.
"""

import math

from keras_optim.rules import node as nodes
from keras_optim.rules.graph import Graph, in_order, with_constant_sizes
from keras_optim.rules.node import Node
from keras_optim.rules.operations import FLOATS, HALVES, Category, Kind, Shape

TEMPORARY = "temporary."


def partition(graph: Graph, size: int) -> list[tuple[Graph, bool]]:
    """Each stage's graph, and whether it is elementwise. `size` is the weight's."""
    return _Partition(with_constant_sizes(graph), size).stages()


def repetition(shape: Shape, full_shape: Shape) -> tuple[int, int] | None:
    """How `shape` broadcasts to `full_shape`, as `(inner, count)`.

    Flat element `i` of the full tensor reads element `i // inner % count` of the small one. Returns
    None if the broadcast can't be written that way.
    """
    kept = [axis for axis, size in enumerate(shape) if size != 1] or [0]
    start, stop = kept[0], kept[-1] + 1
    if math.prod(shape) == 1:
        return math.prod(full_shape), 1
    if shape[start:stop] != full_shape[start:stop]:
        return None
    return math.prod(full_shape[stop:]), math.prod(shape)


class _Partition:
    def __init__(self, graph: Graph, size: int) -> None:
        self._graph = graph
        self._size = size
        self._names = {node: f"{TEMPORARY}{number}" for number, node in enumerate(graph.nodes)}
        #: Tensors that hold one number everywhere.
        self._uniform: set[Node] = set()
        for node in graph.nodes:
            is_derived = node.category == Category.ELEMENTWISE and not node.is_scalar
            if node.op in ("lift", "constant") or (
                is_derived and self._uniform.issuperset(node.operands)
            ):
                self._uniform.add(node)
        self._in_kernel = self._kernel_nodes()
        #: For each node, the number of the earliest stage that can compute it.
        self._level: dict[Node, int] = {}
        for node in graph.nodes:
            level = max((self._level[each] for each in node.operands), default=0)
            is_odd = node not in self._in_kernel
            self._level[node] = level if self._is_cheap(node) else level + (level % 2 != is_odd)

    def _is_full(self, node: Node) -> bool:
        return node.kind == Kind.BLOCK or (node.kind == Kind.TENSOR and node.size == self._size)

    def _is_cheap(self, node: Node) -> bool:
        """Whether the node is so cheap that each stage recomputes it instead of storing it."""
        if node.is_scalar:
            return node.category != Category.REDUCTION
        return node in self._uniform or (node.op in ("input", "reshape") and self._is_full(node))

    def _is_broadcast(self, node: Node) -> bool:
        return not (node.is_scalar or node in self._uniform or self._is_full(node))

    def _fits_kernel(self, node: Node) -> bool:
        if node.category not in (Category.ELEMENTWISE, Category.BLOCKWISE):
            return False
        return (
            self._is_full(node)
            and (node.compute_dtype not in HALVES or node.op == "cast")
            and all(
                each.dtype in (*FLOATS, "int32", "bool") and repetition(each.shape, node.shape)
                for each in filter(self._is_broadcast, node.operands)
            )
        )

    def _kernel_nodes(self) -> set[Node]:
        """The nodes to run in kernels: elementwise chains from an input or to an output.

        Elementwise work between two array operations is not worth a kernel launch.
        """
        graph = self._graph
        passable = {
            node
            for node in graph.nodes
            if self._fits_kernel(node) or (self._is_full(node) and self._is_cheap(node))
        }
        reading: set[Node] = set()
        for node in filter(passable.__contains__, graph.nodes):
            if node.op == "input" or reading.intersection(node.operands):
                reading.add(node)
        writing = passable.intersection(graph.outputs.values())
        for node in reversed(graph.nodes):
            if node in writing:
                writing |= passable.intersection(node.operands)
        chosen = reading | writing
        sums = (node for node in graph.nodes if node.category == Category.REDUCTION)
        return chosen.union(node for node in sums if node.operands[0] in chosen)

    def _first_stage(self, node: Node) -> int:
        """The first stage that can produce this output.

        The only scalars that a kernel returns are sums, so other scalars go to an odd stage.
        """
        return self._level[node] | (node.is_scalar and self._is_cheap(node))

    def stages(self) -> list[tuple[Graph, bool]]:
        written_in = {name: self._first_stage(node) for name, node in self._graph.outputs.items()}
        last = max(self._level.values(), default=0)
        last += 2 - last % 2
        while True:
            graphs = self._graphs(written_in, last + 1)
            # A kernel writes in place, so it must wait until no later stage reads the old value.
            too_early = {
                name: reader + reader % 2
                for name, number in written_in.items()
                for reader in range(number + 1, len(graphs))
                if number % 2 == 0 and name in graphs[reader].inputs
            }
            if not too_early:
                return [(each, n % 2 == 0) for n, each in enumerate(graphs) if each.outputs]
            written_in |= too_early

    def _graphs(self, written_in: dict[str, int], count: int) -> list[Graph]:
        outputs: list[dict[str, Node]] = [{} for _ in range(count)]
        for name, number in written_in.items():
            outputs[number][name] = self._graph.outputs[name]
        # For each node that is computed only once, the stage that computes it.
        homes = {
            node: level
            for node, level in self._level.items()
            if not (node in self._in_kernel or self._is_cheap(node))
        }
        while True:
            before = [len(each) for each in outputs], dict(homes)
            for number in range(count):
                for node in self._needed(number, outputs[number], homes):
                    if node in self._in_kernel and node.category == Category.REDUCTION:
                        homes[node] = min(homes.get(node, count), number - number % 2)
                    if self._is_imported(node, number, homes):
                        source = homes.get(node, number - 1)
                        if not any(self._names[node] in each for each in outputs[: source + 1]):
                            outputs[source][self._names[node]] = node
            if before == ([len(each) for each in outputs], homes):
                return [self._rebuilt(number, outputs[number], homes) for number in range(count)]

    def _is_imported(self, node: Node, number: int, homes: dict[Node, int]) -> bool:
        if node in homes:
            return homes[node] < number
        return number % 2 == 1 and not self._is_cheap(node)

    def _needed(self, number: int, outputs: dict[str, Node], homes: dict[Node, int]) -> list[Node]:
        return in_order(outputs.values(), lambda node: self._is_imported(node, number, homes))

    def _rebuilt(self, number: int, outputs: dict[str, Node], homes: dict[Node, int]) -> Graph:
        new: dict[Node, Node] = {}
        for node in self._needed(number, outputs, homes):
            if self._is_imported(node, number, homes):
                new[node] = nodes.named_input(self._names[node], _storable(node).type)
                continue
            operands = []
            for old in node.operands:
                operand = new[old]
                if number % 2 == 0 and self._is_broadcast(old):
                    operand = nodes.apply("broadcast", operand, detail=node.shape)
                operands.append(nodes.cast(operand, old.dtype))
            new[node] = node.with_operands(*operands)
        return Graph(
            {
                name: _storable(new[node]) if name.startswith(TEMPORARY) else new[node]
                for name, node in outputs.items()
                if not (name.startswith(TEMPORARY) and self._is_imported(node, number, homes))
            }
        )


def _storable(node: Node) -> Node:
    """Cast booleans to int32. A kernel holds them as single bits, which have no address."""
    return nodes.cast(node, "int32") if node.dtype == "bool" else node
