"""Runs one optimizer step: accumulating, clipping, updating, constraining and averaging."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import SparseRows, Tensor
from keras_optim.backends.job import Job, JobList, Table
from keras_optim.lowering.lowered import GRADIENT, Lowered
from keras_optim.state.schedule import Scheduled
from keras_optim.state.spec import SUM, WEIGHT
from keras_optim.state.state import HAS_GRADIENT, HOLDS_AVERAGE, OptimizerState, Parameter
from keras_optim.step.plan import RowUpdate, StepPlan
from keras_optim.step.planner import Planner
from keras_optim.step.table import TableBuilder
from keras_optim.step.tracer import Tracer


class Selection:
    """The parameters that a step is given gradients for, in that order."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        self.weights = [parameter.weight for parameter in parameters]
        self.plans: dict[Any, StepPlan] = {}
        self.cache: dict[str, Any] = {}


class Stepper:
    """Applies or accumulates gradients. While `measures` is set, it also records their norms."""

    def __init__(
        self, tracer: Tracer, state: OptimizerState, rate: Scheduled, measures: bool
    ) -> None:
        self.tracer = tracer
        self.state = state
        #: A cache for other modules. It is discarded with the stepper when the rule is retraced.
        self.cache: dict[Any, Any] = {}
        self.tables = TableBuilder(state, rate)
        options = tracer.options
        self.planner = Planner(self.tables.layout, options["fused"])
        #: The latest plan, which `explain` describes.
        self.plan: StepPlan
        self.everything = Selection(state.parameters)
        self._selections = {tuple(range(1, 1 + len(state.parameters))): self.everything}
        self.batches_per_update = options["gradient_accumulation_steps"] or 1
        self._is_lazy = bool(options.get("lazy"))
        self._counter_dtype = state.counter.dtype
        self._most_batches = int(np.iinfo(self._counter_dtype).max)
        cycle = self.batches_per_update * (options["ema_overwrite_frequency"] or 1)
        self._rewind = cycle * max(1, 2**16 // cycle)
        columns = range(1 + len(state.parameters))
        self._carry = Lowered(tracer.carry(), self.tables.layout, [1] * len(columns), columns)
        self.set_measures(measures)

    def set_measures(self, measures: bool) -> None:
        self.measures = measures
        # Plan now, so that no planning happens while the backend traces.
        self.plan = self._plan(self.everything, tuple(x.spec.dtype for x in self.state.parameters))

    def select(self, parameters: list[Parameter]) -> Selection:
        columns = tuple(parameter.column for parameter in parameters)
        if columns not in self._selections:
            self._add_selection(columns, parameters)
        return self._selections[columns]

    @backend.untraced
    def _add_selection(self, columns: tuple[int, ...], parameters: list[Parameter]) -> None:
        if len(set(columns)) < len(columns):
            raise ValueError("The same weight was passed to the optimizer more than once.")
        _remember(self._selections, columns, Selection(parameters))

    def _plan(self, selection: Selection, dtypes: tuple[str | None, ...]) -> StepPlan:
        # The public property would be a Python call for each weight on each step.
        constraints = [weight._constraint for weight in selection.weights]  # noqa: SLF001
        key: Any = (dtypes, self.measures)
        if constraints.count(None) < len(constraints):
            key = (key, tuple(each is None for each in constraints))
        if self._is_lazy and self.batches_per_update > 1:
            key = (key, tuple(parameter.is_sparse for parameter in self.state.parameters))
        if key not in selection.plans:
            self._add_plan(selection, key, dtypes)
        return selection.plans[key]

    @backend.untraced
    def _add_plan(self, selection: Selection, key: Any, dtypes: tuple[str | None, ...]) -> None:
        arguments = (self.planner, selection.parameters, dtypes, self.measures)
        self.plan = StepPlan(self.tracer, self.state, *arguments)
        _remember(selection.plans, key, self.plan)

    def take(self, selection: Selection, gradients: list[Any]) -> None:
        """Apply or accumulate one batch's gradients, which are already summed over replicas."""
        gradients, dtypes = backend.standardize(gradients, selection.weights, selection.cache)
        plan, host, state = self._plan(selection, dtypes), backend.host, self.state
        for parameter, is_sparse in plan.sparseness if self._is_lazy else ():
            parameter.is_sparse = is_sparse
        for parameter, position in plan.densified:
            gradients[position] = backend.densify(gradients[position], parameter.weight)
        batches = backend.read_for_host(state.counter)
        # Rewind the counter instead of letting it overflow. `_rewind` is a whole number of
        # accumulation and EMA-overwrite periods, so neither cycle is disturbed.
        steps = (host.constant(each, self._counter_dtype) for each in (1, 1 - self._rewind))
        next_count = batches + host.apply("where", batches < self._most_batches, *steps)
        if self.batches_per_update == 1:
            self._update(plan, gradients, *self.tables.at(batches), next_count)
        else:
            self._accumulate(plan, gradients, batches, next_count)

    def _accumulate(
        self, plan: StepPlan, gradients: list[Any], batches: Tensor, next_count: Tensor
    ) -> None:
        for parameter, position in plan.summed_rows:
            indices, values = backend.merge(gradients[position], parameter.weight)
            total = parameter.variables[SUM]
            added = backend.read_rows(total, indices) + backend.arrays.cast(values, total.dtype)
            backend.write_rows(total, SparseRows(indices, added))
        per_update, flag = self.batches_per_update, self.state.flags[HAS_GRADIENT]
        table, rate = self.tables.at(batches // per_update, plan.arrived)
        has_gradient = self.tables.row(table, HAS_GRADIENT)

        def update() -> None:
            self._update(plan, gradients, table, rate, next_count)
            backend.write(flag, has_gradient * 0)

        def add() -> None:
            run_all(plan.accumulate, gradients, table)
            backend.write(flag, has_gradient)
            backend.write(self.state.counter, next_count)

        is_due = batches % per_update + 1 >= per_update
        backend.branch(is_due, update, add, self.state.variables())

    def _update(
        self, plan: StepPlan, given: Sequence[Any], table: Table, rate: Tensor, next_count: Tensor
    ) -> None:
        rows = [(x, backend.merge(given[x.position], x.parameter.weight)) for x in plan.rows]
        gradients, state = backend.begin(plan.every_job, given, table), self.state

        def run(jobs: Sequence[Job]) -> list[dict[str, Tensor]]:
            return [backend.run(job, gradients, table) for job in jobs]

        def on_rows(name: str) -> list[dict[str, Tensor]]:
            results = (_on_rows(getattr(x, name), x.parameter, own, table) for x, own in rows)
            return [{key: value[None] for key, value in each.items()} for each in results]

        if plan.needs_norm:
            table = _with_shared(table, add_up(on_rows("norm") + run(plan.norm)))
        decision = None
        if plan.guard:
            run(plan.guard)
            is_accepted = backend.read(state.guard["is_accepted"])
            table = _with_shared(table, {"guard.is_accepted": is_accepted})
            decision = backend.start_reading(is_accepted)
        row_start = plan.history.begin(table) if plan.history else []
        if plan.totals:
            table = _with_shared(table, add_up(run(plan.totals)))
        results = run(plan.update)
        if plan.history:
            plan.history.write(row_start, results + on_rows("measures"), table)
        for row_update, own in rows:
            self._update_rows(row_update, own, table)
        for parameter, name, job in plan.constrain:
            value = parameter.weight.constraint(self.value_of(parameter, name))
            value = backend.arrays.cast(value, parameter.spec.compute_dtype)
            backend.run(job, backend.standardize([value], [parameter.weight], {})[0], table)
        run(plan.average)
        run(plan.carry)
        self._write_scalars(
            plan, table, rate, next_count, None if decision is None else decision() > 0
        )

    def _write_scalars(
        self,
        plan: StepPlan,
        table: Table,
        rate: Tensor,
        next_count: Tensor,
        is_accepted: Tensor | None,
    ) -> None:
        """Advance the step count, flags and kept scalars, unless the update was skipped.

        `is_accepted` is None if the optimizer never skips updates.
        """
        state, host = self.state, backend.host
        values = [(state.applied_rate, rate)]
        for name, flag in state.flags.items():
            if name == HOLDS_AVERAGE:
                backend.write(flag, self.tables.row(table, name) * 0)
            elif name != HAS_GRADIENT:
                took_part = (
                    self.tables.row(table, HAS_GRADIENT)
                    if HAS_GRADIENT in state.flags
                    else host.constant(plan.arrived, state.dtype)
                )
                values.append(
                    (flag, host.apply("maximum", self.tables.row(table, name), took_part))
                )
        if state.kept and not state.shares_kept:
            kept = backend.evaluate_settings(self._carry, table)
            values += [(state.kept[name], each) for name, each in kept.items()]
        if is_accepted is not None:
            next_count = host.apply(
                "where", is_accepted, next_count, next_count - self.batches_per_update
            )
            values = [
                (each, host.apply("where", is_accepted, new, backend.read_for_host(each)))
                for each, new in values
            ]
        for variable, value in [*values, (state.counter, next_count)]:
            backend.write(variable, value)

    def _update_rows(self, update: RowUpdate, rows: SparseRows, table: Table) -> None:
        parameter, dense = update.parameter, update.dense

        def touched_rows() -> None:
            for name, values in _on_rows(update.update, parameter, rows, table).items():
                backend.write_rows(parameter.variables[name], SparseRows(rows.indices, values))

        if dense is None:
            touched_rows()
            return

        def all_rows() -> None:
            backend.run(dense, [backend.densify(rows, parameter.weight)], table)

        decays = self.tables.row(table, "weight_decay.0")[parameter.column] > 0
        backend.branch_in_place(decays, all_rows, touched_rows, parameter.variables.values())

    def value_of(self, parameter: Parameter, name: str = WEIGHT) -> Tensor:
        """The weight, or a slot that is not compact, in full precision."""
        keys = parameter.spec.values[name].inputs
        tensors = {key: backend.read(parameter.variables[key]) for key in keys}
        if name != WEIGHT:
            return tensors[name]
        return parameter.spec.widening.run(backend.arrays_beside(tensors[WEIGHT]), tensors)[WEIGHT]


def run_all(jobs: JobList, gradients: Any, table: Table) -> list[dict[str, Tensor]]:
    gradients = backend.begin(jobs, gradients, table)
    return [backend.run(job, gradients, table) for job in jobs]


def _on_rows(
    lowered: Lowered, parameter: Parameter, rows: SparseRows, table: Table
) -> dict[str, Tensor]:
    """A graph's outputs for the rows that a sparse gradient touches."""
    inputs = {
        name: [
            rows.values
            if name == GRADIENT
            else backend.read_rows(parameter.variables[name], rows.indices)
        ]
        for name in lowered.whole.tensors
    }
    return {k: v for k, [v] in backend.evaluate(lowered, lowered.whole, inputs, table).items()}


def add_up(results: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each result's sum over all weights."""
    sums: dict[str, Tensor] = {}
    for each in results:
        for name, vector in each.items():
            part = backend.arrays.total(vector)
            if name in sums:
                part = sums[name] + backend.arrays_beside(sums[name]).from_host(part)
            sums[name] = part
    return sums


def _with_shared(table: Table, scalars: dict[str, Tensor]) -> Table:
    return Table(table.settings, table.shared | scalars)


def _remember(cache: dict[Any, Any], key: Any, value: Any, most: int = 64) -> None:
    """Add to a bounded cache. A model may train a different subset of weights on every step."""
    if len(cache) >= most:
        del cache[list(cache)[1]]
    cache[key] = value
