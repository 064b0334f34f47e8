"""Which graphs run on which weights, worked out once for each pattern of gradients."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.job import Job, JobList
from keras_optim.lowering.lowered import Lowered, TableLayout, is_flat_for
from keras_optim.rules.graph import Graph, with_constant_sizes
from keras_optim.state.form import WEIGHT
from keras_optim.state.state import Parameter, State
from keras_optim.step.recipe import Arrival, Recipe

#: The most elements to stack for array stages, by whether they are on an accelerator and whether
#: the rule multiplies matrices. On a CPU a stack should fit in the cache. On an accelerator it only
#: bounds the temporaries.
_STACKED_ELEMENTS = {
    (False, False): 1 << 17,
    (False, True): 1 << 21,
    (True, False): 1 << 25,
    (True, True): 1 << 26,
}


class Member(NamedTuple):
    parameter: Parameter
    #: Of its gradient, in the list that the step is given.
    position: int | None
    arrival: Arrival


class RowUpdate(NamedTuple):
    """An update of just the rows that a sparse gradient touches."""

    parameter: Parameter
    position: int
    norm: Lowered
    update: Lowered
    #: What to do instead while the weight decays, if that moves the other rows.
    dense: Job | None


class Planner:
    def __init__(self, recipe: Recipe, layout: TableLayout) -> None:
        self.layout = layout
        self._is_fused = recipe.options["fused"]

    def lowered(self, graph: Graph, parameters: Sequence[Parameter]) -> Lowered:
        sizes, columns = [each.size for each in parameters], [each.place for each in parameters]
        return Lowered(graph, self.layout, sizes, columns, self._is_fused)

    def jobs(self, graphs: Iterable[tuple[Graph, Parameter, Any]]) -> JobList:
        """Weights whose graphs are equal share a job. Each comes with its gradient's position."""
        alike: dict[Any, list[tuple[Graph, Parameter, Any]]] = {}
        for graph, parameter, position in graphs:
            if graph.outputs:
                shape = None if is_flat_for(graph, parameter.size) else parameter.form
                key = (graph.key, parameter.device, shape)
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

    def _most_weights(self, graph: Graph, parameter: Parameter) -> int | None:
        most = backend.most_weights_in_a_job()
        if is_flat_for(graph, parameter.size):
            return most
        multiplies = any(node.op == "matmul" for node in graph.nodes)
        elements = _STACKED_ELEMENTS[parameter.form.weight.on_accelerator, multiplies]
        stacked = max(1, elements // max(1, parameter.size)) if self._is_fused else 1
        return min(stacked, most or stacked)


class Plan:
    """`forms` has the dtype of each parameter's gradient, as `Backend.standardize` gives it."""

    def __init__(
        self,
        recipe: Recipe,
        state: State,
        planner: Planner,
        parameters: list[Parameter],
        forms: tuple[str | None, ...],
    ) -> None:
        options = recipe.options
        accumulates = bool(options["gradient_accumulation_steps"])
        #: For each place, 1 if its weight has a gradient now.
        self.arrived = np.zeros(1 + len(state.parameters), state.dtype)
        #: The sparse gradients that are added to their sums, and those that are made dense.
        self.summed_rows: list[tuple[Parameter, int]] = []
        self.densified: list[tuple[Parameter, int]] = []
        self.sparseness = [
            (p, " " in form) for p, form in zip(parameters, forms, strict=True) if form
        ]
        members, by_rows = [], []
        for position, (parameter, form) in enumerate(zip(parameters, forms, strict=True)):
            if form is None:
                continue
            self.arrived[parameter.place] = 1
            sparse, _, dtype = form.rpartition(" ")
            arrival = Arrival(dtype, is_lazy=bool(sparse and options.get("lazy")))
            member = Member(parameter, position, arrival)
            if sparse and accumulates:
                self.summed_rows.append((parameter, position))
                member = Member(parameter, None, arrival._replace(dtype=None))
            elif sparse and _can_skip_rows(recipe, member):
                by_rows.append(member)
                continue
            elif sparse:
                self.densified.append((parameter, position))
            members.append(member)
        absent = [each for each in state.parameters if not self.arrived[each.place]]
        if accumulates:
            # Such a weight is updated only if an earlier micro-batch brought a gradient.
            members += [
                Member(
                    each, None, Arrival(None, True, each.is_sparse and bool(options.get("lazy")))
                )
                for each in absent
            ]
            absent = []

        def jobs(graph_of: Any, chosen: Iterable[Member]) -> JobList:
            graphs = (
                (graph_of(m.parameter.form, m.arrival), m.parameter, m.position) for m in chosen
            )
            return planner.jobs(graphs)

        trained = [member for member in members if not member.parameter.form.is_overwritten]
        fresh = [member for member in members if member.arrival.dtype]
        self.accumulate = jobs(recipe.accumulate, fresh if accumulates else ())
        self.norm = jobs(recipe.norm, trained if options["global_clipnorm"] else ())
        self.totals = jobs(recipe.totals, trained if recipe.has_totals else ())
        self.rows = [self._row_update(recipe, planner, member) for member in by_rows]

        constrained = [m for m in (*trained, *by_rows) if m.parameter.weight.constraint is not None]
        late = {m.parameter for m in (*constrained, *by_rows)}.union(absent)
        self.update = planner.jobs(
            (
                (recipe.update(p.form, arrival, options["use_ema"] and p not in late), p, position)
                for p, position, arrival in members
            )
        )
        self.constrain = [
            (p, planner.jobs([(recipe.constrain(p.form, arrival.is_uncertain), p, 0)])[0])
            for p, _, arrival in constrained
        ]
        averaged = [each for each in state.parameters if each in late and options["use_ema"]]
        self.average = planner.jobs((recipe.average(each.form), each, None) for each in averaged)
        #: Writes the kept scalars that come from sums over all weights, as if they were a weight's.
        self.carry = JobList()
        if state.kept and state.shares_kept:
            lowered = Lowered(recipe.carry(), planner.layout, [1], [0], options["fused"])
            self.carry.append(
                Job(lowered, [{WEIGHT: next(iter(state.kept.values())), **state.kept}], ())
            )
        self.every_job = JobList(
            [*self.norm, *self.totals, *self.update, *self.average, *self.carry]
        )

    @staticmethod
    def _row_update(recipe: Recipe, planner: Planner, member: Member) -> RowUpdate:
        parameter, position, arrival = member
        graph = recipe.update(parameter.form, arrival, False)
        return RowUpdate(
            parameter,
            position or 0,
            planner.lowered(recipe.norm(parameter.form, arrival), [parameter]),
            planner.lowered(with_constant_sizes(graph), [parameter]),
            None if arrival.is_lazy else planner.jobs([(graph, parameter, 0)])[0],
        )


def _can_skip_rows(recipe: Recipe, member: Member) -> bool:
    """Whether the untouched rows may be left out: by request, or because they would not move."""
    form = member.parameter.form
    if form.is_compact or form.is_overwritten or recipe.has_totals:
        return False
    is_flat = recipe.update(form, member.arrival._replace(is_lazy=False), False).is_flat
    return is_flat and (member.arrival.is_lazy or recipe.rule.ignores_zeros())
