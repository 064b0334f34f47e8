"""Plans an elementwise stage as passes over memory. The LLVM and Triton kernels share this plan."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from keras_optim.lowering.partition import TEMPORARY, repetition
from keras_optim.rules.graph import SUMS, Graph, in_order
from keras_optim.rules.node import Node, named_input
from keras_optim.rules.operations import NUMBER, Category, Kind, block_count


class Access(enum.Enum):
    """Which of an operand's values goes with element `i` of the weight."""

    ELEMENT = "i"
    BLOCK = "i // BLOCK_SIZE"
    ROW = "i // inner % count"
    COLUMN = "i % count"
    SCALAR = "0"


class Sharing(enum.Enum):
    #: Each weight has a buffer of its own: a variable or its gradient.
    OWN = enum.auto()
    #: One buffer holds the values of all weights, one after the other.
    STACKED = enum.auto()
    #: All weights read the same value.
    SHARED = enum.auto()


class Operand(NamedTuple):
    """Memory that a kernel reads or writes."""

    name: str
    dtype: str
    access: Access
    sharing: Sharing
    is_written: bool
    inner: int = 1
    count: int = 1  # type: ignore[assignment]

    @property
    def item_size(self) -> int:
        return np.dtype(self.dtype).itemsize

    def length(self, size: int) -> int:
        """Its number of values for a weight of that size."""
        return {Access.ELEMENT: size, Access.BLOCK: block_count(size)}.get(self.access, self.count)

    def buffer_lengths(self, sizes: Sequence[int]) -> list[int]:
        """The number of values in each of its buffers, for weights of these sizes."""
        lengths = list(map(self.length, sizes))
        if self.sharing == Sharing.OWN:
            return lengths
        return [sum(lengths)] if self.sharing == Sharing.STACKED else lengths[:1]

    def stride(self, size: int) -> int:
        """The bytes from one weight's values to the next one's, within one buffer."""
        return self.length(size) * self.item_size if self.sharing == Sharing.STACKED else 0

    @property
    def source(self) -> str:
        """The tensor that it reads. A broadcast temporary has several operands, named `name:n`."""
        return self.name.partition(":")[0] if self.sharing == Sharing.STACKED else self.name


class Pass(NamedTuple):
    """One loop over the weights' elements. It recomputes intermediate values, and stores none."""

    #: The nodes in the order to compute them. Sums from earlier passes count as inputs.
    nodes: list[Node]
    sums: list[Node]
    writes: dict[str, Node]


class KernelPlan:
    """The operands and passes of one kernel. `number_dtype` is the dtype of scalars in memory."""

    def __init__(self, graph: Graph, number_dtype: str) -> None:
        self.number_dtype = number_dtype
        self.graph, repetitions = _flattened(graph)
        graph = self.graph
        self.settings = [name for name, node in graph.inputs.items() if node.kind == Kind.SETTING]
        #: All whole-tensor sums in the kernel. Those that it returns come first.
        self.sums = [graph.outputs[name] for name in graph.results]
        self.sums += [n for n in graph.nodes if n.op in SUMS and n not in set(self.sums)]
        self.results = graph.results
        self.passes = _passes(graph, self.sums)
        tensors = {**graph.inputs, **{name: graph.outputs[name] for name in graph.writes}}
        operands = [
            self._operand(name, node, repetitions.get(name))
            for name, node in tensors.items()
            if node.kind != Kind.SETTING
        ]
        #: In order: written variables, read-only variables and gradient, other inputs, outputs.
        self.operands = [
            *sorted(
                (x for x in operands if x.sharing == Sharing.OWN), key=lambda x: not x.is_written
            ),
            *sorted((x for x in operands if x.sharing != Sharing.OWN), key=lambda x: x.is_written),
        ]
        self.has_blocks = any(node.kind == Kind.BLOCK for node in graph.nodes)

    def _operand(self, name: str, node: Node, repeats: tuple[int, int] | None) -> Operand:
        sharing = Sharing.STACKED if name.startswith(TEMPORARY) else Sharing.OWN
        if node.is_scalar:
            sharing = Sharing.SHARED if sharing == Sharing.OWN else sharing
            dtype = self.number_dtype if node.dtype == NUMBER else node.dtype
            return Operand(name, dtype, Access.SCALAR, sharing, False)
        if repeats:
            access = Access.COLUMN if repeats[0] == 1 else Access.ROW
            return Operand(name, node.dtype, access, sharing, False, *repeats)
        access = Access.BLOCK if node.kind == Kind.BLOCK else Access.ELEMENT
        return Operand(name, node.dtype, access, sharing, name in self.graph.writes)

    def index_of(self, name: str) -> int:
        return [operand.name for operand in self.operands].index(name)

    def rows_of(self, node: Node) -> list[int]:
        """The node's indices in `sums`. There are several if one sum is returned twice."""
        return [row for row, each in enumerate(self.sums) if each is node]


def _flattened(graph: Graph) -> tuple[Graph, dict[str, tuple[int, int]]]:
    """The graph for flat buffers, without reshapes, and each broadcast input's `repetition`."""
    new: dict[Node, Node] = {}
    repetitions: dict[str, tuple[int, int]] = {}
    for node in graph.nodes:
        if node.op == "broadcast":
            small = node.operands[0]
            repeats = repetition(small.shape, node.shape)
            assert repeats is not None
            name = f"{small.detail}:{len(repetitions)}"
            new[node], repetitions[name] = named_input(name, node.type), repeats
        elif node.op == "reshape":
            new[node] = new[node.operands[0]]
        else:
            new[node] = node.with_operands(*(new[each] for each in node.operands))
    return Graph({name: new[node] for name, node in graph.outputs.items()}), repetitions


def _passes(graph: Graph, sums: list[Node]) -> list[Pass]:
    """Split the graph into passes.

    A sum that other nodes depend on needs an earlier pass. All other sums join the last pass, which
    writes the outputs.
    """
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = max(map(depths.__getitem__, node.operands), default=0) + (node.op in SUMS)
    writes = {name: graph.outputs[name] for name in graph.writes}
    last = max([*(depths[node] + 1 for node in writes.values()), *map(depths.__getitem__, sums)])
    awaited = {each for node in graph.nodes for each in node.operands}
    passes = []
    for depth in range(1, last + 1):
        own = [n for n in dict.fromkeys(sums) if (depths[n] if n in awaited else last) == depth]
        written = writes if depth == last else {}
        roots = [*(node.operands[0] for node in own), *written.values()]
        if roots:
            nodes = in_order(roots, lambda node: node.category == Category.REDUCTION)
            passes.append(Pass(nodes, own, written))
    return passes
