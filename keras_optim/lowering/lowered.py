"""A graph split into stages for a list of weights. It knows their sizes, not their variables."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_optim.lowering.partition import TEMPORARY, partition
from keras_optim.lowering.passes import KernelPlan
from keras_optim.lowering.program import Program
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import Node
from keras_optim.rules.operations import Category, Kind

#: The name of the gradient input. Every other input tensor of a whole graph is a variable.
GRADIENT = "gradient"


class TableLayout(NamedTuple):
    """The table of settings has a row for each name, and a column for each weight."""

    names: tuple[str, ...]
    dtype: str
    #: The rows that hold one number for all weights.
    uniform: tuple[str, ...] = ()


class Stage:
    """A part of a graph that runs as one kernel, or as one list of array operations.

    If an elementwise stage has no kernel, it runs on one weight at a time. A stage that is not
    elementwise runs once, on all its weights stacked along a new first axis.
    """

    def __init__(self, graph: Graph, is_elementwise: bool, layout: TableLayout) -> None:
        self.graph = graph
        self.is_elementwise = is_elementwise
        self.layout = layout
        names = [*graph.writes, *graph.reads]
        #: `tensors` names the variables and the gradient that it uses, and `writes` those it sets.
        self.tensors = tuple(name for name in names if not name.startswith(TEMPORARY))
        self.writes = tuple(name for name in graph.writes if name in self.tensors)
        #: All tensors whose values it reads, temporaries included.
        self.reads = tuple(name for name, node in graph.inputs.items() if not node.is_scalar)
        self.results = tuple(graph.results)
        self.temporaries = tuple(name for name in graph.inputs if name.startswith(TEMPORARY))
        self.shared = tuple(name for name in graph.shared if name not in self.temporaries)

        self.settings_graph, self.prepared_graph = graph.split(_is_setting, "prepared")
        #: Computes on the host the scalars that depend only on settings, such as bias corrections.
        self.settings_program = Program(self.settings_graph, layout.dtype)
        self.setting_rows = {name: layout.names.index(name) for name in self.settings_graph.inputs}
        self.host_settings = tuple(
            name for name, node in self.settings_graph.outputs.items() if node.op == "on_host"
        )
        self.uniform_settings = tuple(
            name
            for name, node in self.settings_graph.outputs.items()
            if is_elementwise and set(Graph({name: node}).inputs) <= set(layout.uniform)
        )
        scalars, body = self.prepared_graph.split(_is_known_early, "scalar")
        #: Computes, for all weights at once, the scalars that depend on no reduction in this stage.
        self.scalars_program = Program(scalars, layout.dtype)
        self.body = Program(body, layout.dtype, is_stacked=not is_elementwise)
        #: The backend's cache of what it compiles for this stage.
        self.cache: dict[Any, Any] = {}

    @functools.cached_property
    def plan(self) -> KernelPlan:
        """The passes of a kernel that reads the table of settings itself."""
        return KernelPlan(self.graph, self.layout.dtype)

    @functools.cached_property
    def prepared_plan(self) -> KernelPlan:
        """The passes of a kernel that is given the outputs of `settings_program`."""
        return KernelPlan(self.prepared_graph, self.layout.dtype)


def _is_setting(node: Node) -> bool:
    return node.kind == Kind.SETTING


def _is_known_early(node: Node) -> bool:
    if not node.is_scalar or node.category == Category.REDUCTION or node.op == "constant":
        return False
    return all(each.op == "constant" or _is_known_early(each) for each in node.operands)


class Lowered:
    """A graph split into stages, for weights of these sizes and in these columns of the table.

    A *flat* graph is elementwise apart from whole-tensor sums, so its weights may have any shapes.
    For any other graph, all weights have the shape that it was traced for.
    """

    def __init__(
        self,
        graph: Graph,
        layout: TableLayout,
        sizes: Sequence[int],
        columns: Sequence[int],
        is_fused: bool = True,
    ) -> None:
        self.graph = graph
        self.layout = layout
        self.sizes = tuple(sizes)
        self.columns = tuple(columns)
        self.is_fused = is_fused
        self.is_flat = is_flat_for(graph, sizes[0])
        self.results = tuple(graph.results)
        self.whole, self.stages = _stages(_Keyed(graph), layout, None if self.is_flat else sizes[0])
        self._identity = (self.whole, self.sizes, self.columns, is_fused)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lowered) and self._identity == other._identity


def is_flat_for(graph: Graph, size: int) -> bool:
    """Whether the graph is one elementwise stage for a weight of this size."""
    tensors = (node for node in graph.inputs.values() if node.kind == Kind.TENSOR)
    return graph.is_flat and next(tensors).size == size


class _Keyed:
    """A cache key that compares graphs by structure, so that optimizers share compiled code."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __hash__(self) -> int:
        return hash(self.graph.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.graph.key == other.graph.key


@functools.lru_cache(256)
def _stages(keyed: _Keyed, layout: TableLayout, size: int | None) -> tuple[Stage, list[Stage]]:
    """The whole graph as one stage, and its list of stages. `size` is None for a flat graph."""
    whole = Stage(keyed.graph, size is None, layout)
    if size is None:
        return whole, [whole]
    return whole, [Stage(*each, layout) for each in partition(keyed.graph, size)]
