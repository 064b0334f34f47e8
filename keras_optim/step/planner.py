"""Gives the weights whose graphs are equal to one job."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.backends.job import Job, JobList
from keras_optim.lowering.lowered import Lowered, TableLayout, is_flat_for
from keras_optim.rules.graph import Graph
from keras_optim.state.spec import WEIGHT
from keras_optim.state.state import Parameter

#: The most elements to stack for array stages, by whether they are on an accelerator and whether
#: the rule multiplies matrices. On a CPU a stack should fit in the cache. On an accelerator it only
#: bounds the temporaries.
_STACKED_ELEMENTS = {
    (False, False): 1 << 17,
    (False, True): 1 << 21,
    (True, False): 1 << 25,
    (True, True): 1 << 26,
}


class Planner:
    def __init__(self, layout: TableLayout, is_fused: bool) -> None:
        self.layout = layout
        self._is_fused = is_fused

    def lowered(self, graph: Graph, parameters: Sequence[Parameter]) -> Lowered:
        sizes, columns = [each.size for each in parameters], [each.column for each in parameters]
        return Lowered(graph, self.layout, sizes, columns, self._is_fused)

    def jobs(self, graphs: Iterable[tuple[Graph, Parameter, Any]]) -> JobList:
        """Each graph comes with its weight, and the position of that weight's gradient."""
        alike: dict[Any, list[tuple[Graph, Parameter, Any]]] = {}
        for graph, parameter, position in graphs:
            if graph.outputs:
                spec = None if is_flat_for(graph, parameter.size) else parameter.spec
                key = (graph.key, parameter.device, spec)
                alike.setdefault(key, []).append((graph, parameter, position))
        jobs = JobList()
        for members in alike.values():
            most = self._most_weights(*members[0][:2]) or len(members)
            for start in range(0, len(members), most):
                (graph, *_), parameters, positions = zip(
                    *members[start : start + most], strict=True
                )
                variables = [each.variables for each in parameters]
                jobs.append(Job(self.lowered(graph, parameters), variables, positions))
        return jobs

    def scalar_job(self, graph: Graph, variables: Mapping[str, Variable]) -> Job:
        """Writes scalars on the device, as if they belonged to a weight of one element."""
        own = {WEIGHT: next(iter(variables.values())), **variables}
        return Job(Lowered(graph, self.layout, [1], [0], self._is_fused), [own], ())

    def _most_weights(self, graph: Graph, parameter: Parameter) -> int | None:
        most = backend.most_weights_in_a_job()
        if is_flat_for(graph, parameter.size):
            return most
        multiplies = any(node.op == "matmul" for node in graph.nodes)
        elements = _STACKED_ELEMENTS[parameter.spec.weight.on_accelerator, multiplies]
        stacked = max(1, elements // max(1, parameter.size)) if self._is_fused else 1
        return min(stacked, most or stacked)
