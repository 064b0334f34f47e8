"""Batches weights into jobs. Weights on one device share a job if their graphs are equal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.backends.job import Job, JobList
from keras_optim.lowering.lowered import Lowered, TableLayout, is_flat_for
from keras_optim.rules.graph import Graph
from keras_optim.state.spec import WEIGHT
from keras_optim.state.state import Parameter

#: Stages without a kernel run on several weights stacked into one tensor. This is the largest size
#: of that tensor, keyed by (on an accelerator, has a matrix product). On a CPU it should fit in the
#: cache. On an accelerator the limit only bounds the memory for temporaries.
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
        """Batch into jobs some triples of a graph, its weight, and the index of its gradient."""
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
        """A job that writes scalar variables on the device, by treating them as one tiny weight."""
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
