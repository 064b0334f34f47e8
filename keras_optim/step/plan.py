"""Plans which graphs a step runs on which weights.

A plan is made once for each combination of dense, sparse and missing gradients and their dtypes.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_optim.backends.job import Job, JobList
from keras_optim.lowering.lowered import Lowered
from keras_optim.rules.graph import with_constant_sizes
from keras_optim.state.state import OptimizerState, Parameter
from keras_optim.step.history import HistoryWriter
from keras_optim.step.planner import Planner
from keras_optim.step.tracer import GradientSpec, Tracer


class Member(NamedTuple):
    """A weight that takes part in the step, and the form in which its gradient arrives."""

    parameter: Parameter
    #: The position of its gradient in the list that the step is given.
    position: int | None
    given: GradientSpec


class RowUpdate(NamedTuple):
    """An update of just the rows that a sparse gradient touches."""

    parameter: Parameter
    position: int
    norm: Lowered
    update: Lowered
    measures: Lowered
    #: The dense update, used while weight decay is on and so moves all rows. None under `lazy`.
    dense: Job | None


class StepPlan:
    """The jobs that one step runs, with an attribute for each phase of the step.

    `dtypes` has a label for each gradient from `Backend.standardize`, such as "rows float32".
    """

    def __init__(
        self,
        tracer: Tracer,
        state: OptimizerState,
        planner: Planner,
        parameters: list[Parameter],
        dtypes: tuple[str | None, ...],
        measures: bool,
    ) -> None:
        options = tracer.options
        accumulates, is_lazy = (
            bool(options["gradient_accumulation_steps"]),
            bool(options.get("lazy")),
        )
        #: Indexed by `Parameter.column`: 1 if that weight has a gradient in this step.
        self.arrived = np.zeros(1 + len(state.parameters), state.dtype)
        #: The sparse gradients that are accumulated row by row, and those that are made dense.
        self.summed_rows: list[tuple[Parameter, int]] = []
        self.densified: list[tuple[Parameter, int]] = []
        self.sparseness: list[tuple[Parameter, bool]] = []
        members, by_rows = [], []
        for position, (parameter, described) in enumerate(zip(parameters, dtypes, strict=True)):
            if described is None:
                continue
            self.arrived[parameter.column] = 1
            sparse, _, dtype = described.rpartition(" ")
            self.sparseness.append((parameter, bool(sparse)))
            given = GradientSpec(dtype, is_lazy=bool(sparse) and is_lazy)
            member = Member(parameter, position, given)
            if sparse and accumulates:
                self.summed_rows.append((parameter, position))
                member = Member(parameter, None, given._replace(dtype=None))
            elif sparse and _can_skip_rows(tracer, member):
                by_rows.append(member)
                continue
            elif sparse:
                self.densified.append((parameter, position))
            members.append(member)
        absent = [each for each in state.parameters if not self.arrived[each.column]]
        if accumulates:
            # Such a weight is updated only if an earlier micro-batch brought a gradient.
            members += [
                Member(x, None, GradientSpec(None, True, x.is_sparse and is_lazy)) for x in absent
            ]
            absent = []

        def jobs(graph_of: Any, chosen: Iterable[Member]) -> JobList:
            return planner.jobs(
                (graph_of(p.spec, given), p, position) for p, position, given in chosen
            )

        trained = [member for member in members if not member.parameter.spec.is_overwritten]
        fresh = [member for member in members if member.given.dtype]
        self.needs_norm = bool(options["global_clipnorm"]) or tracer.may_skip
        self.accumulate = jobs(tracer.accumulate, fresh if accumulates else ())
        self.norm = jobs(tracer.norm, trained if self.needs_norm else ())
        self.guard = [planner.scalar_job(tracer.guard(), state.guard)] if state.guard else []
        self.totals = jobs(tracer.totals, trained if tracer.rule.totals else ())
        self.rows = [_row_update(tracer, planner, member) for member in by_rows]

        constrained = [m for m in (*trained, *by_rows) if m.parameter.weight.constraint is not None]
        # These weights get their moving average in a separate job, once their values are final.
        late = {m.parameter for m in (*constrained, *by_rows)}.union(absent)
        self.update = planner.jobs(
            (
                tracer.update(p.spec, given, options["use_ema"] and p not in late, measures),
                p,
                position,
            )
            for p, position, given in members
        )
        self.constrain = [
            (p, name, planner.jobs([(tracer.constrain(p.spec, name, given.is_uncertain), p, 0)])[0])
            for p, _, given in constrained
            for name in tracer.constrained_values(p.spec)
        ]
        averaged = [each for each in state.parameters if each in late and options["use_ema"]]
        self.average = planner.jobs((tracer.average(each.spec), each, None) for each in averaged)
        carries = state.kept and state.shares_kept
        self.carry = [planner.scalar_job(tracer.carry(), state.kept)] if carries else []
        self.every_job = JobList(
            [*self.norm, *self.guard, *self.totals, *self.update, *self.average, *self.carry]
        )
        measured = [*(job.lowered for job in self.update), *(each.measures for each in self.rows)]
        self.history = HistoryWriter(tracer, state, planner.layout, measured) if measures else None


def _row_update(tracer: Tracer, planner: Planner, member: Member) -> RowUpdate:
    parameter, position, given = member
    spec = parameter.spec
    graphs = (
        tracer.norm(spec, given),
        tracer.update(spec, given, False, False),
        tracer.measures(spec, given),
    )
    norm, update, measures = (planner.lowered(with_constant_sizes(x), [parameter]) for x in graphs)
    dense = None if given.is_lazy else planner.jobs([(graphs[1], parameter, 0)])[0]
    return RowUpdate(parameter, position or 0, norm, update, measures, dense)


def _can_skip_rows(tracer: Tracer, member: Member) -> bool:
    """Whether rows without a gradient can be skipped: under `lazy`, or if they would not move."""
    spec, rule = member.parameter.spec, tracer.rule
    if (
        spec.is_compact
        or spec.is_overwritten
        or spec.slots_from_weight
        or rule.totals
        or not rule.may_skip_rows
    ):
        return False
    is_flat = tracer.update(spec, member.given._replace(is_lazy=False), False, False).is_flat
    return is_flat and (member.given.is_lazy or rule.ignores_zeros)
