"""Takes steps. It is handed a traced rule, a state and a rate, and knows no optimizer."""

from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Rows, Tensor
from keras_optim.backends.job import Job, JobList, Table
from keras_optim.lowering.lowered import GRADIENT, Lowered
from keras_optim.state.form import SUM, WEIGHT
from keras_optim.state.rate import Rate
from keras_optim.state.state import Parameter, State
from keras_optim.step.plan import Plan, Planner, RowUpdate
from keras_optim.step.recipe import Recipe
from keras_optim.step.table import Tables


class Selection:
    """The parameters that a step is given gradients for, in that order."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        self.weights = [parameter.weight for parameter in parameters]
        self.plans: dict[Any, Plan] = {}
        self.cache: dict[str, Any] = {}


class Stepper:
    def __init__(self, recipe: Recipe, state: State, rate: Rate) -> None:
        self.recipe = recipe
        self.state = state
        #: For whatever others derive from this stepper.
        self.cache: dict[str, Any] = {}
        self.tables = Tables(state, rate)
        self.planner = Planner(recipe, self.tables.layout)
        #: The newest one, for `explain`.
        self.plan: Plan
        self.everything = Selection(state.parameters)
        self._selections = {tuple(range(1, 1 + len(state.parameters))): self.everything}
        options = recipe.options
        self.batches_per_update = options["gradient_accumulation_steps"] or 1
        self._is_lazy = bool(options.get("lazy"))
        self._counter_dtype = state.counter.dtype
        self._most_batches = int(np.iinfo(self._counter_dtype).max)
        cycle = self.batches_per_update * (options["ema_overwrite_frequency"] or 1)
        self._rewind = cycle * max(1, 2**16 // cycle)
        columns = range(1 + len(state.parameters))
        self._carry = Lowered(recipe.carry(), self.tables.layout, [1] * len(columns), columns)
        # Planned now, so that a compiler finds it done.
        forms = tuple(parameter.form.dtype for parameter in state.parameters)
        self._plan(self.everything, forms)

    def select(self, parameters: list[Parameter]) -> Selection:
        places = tuple(parameter.place for parameter in parameters)
        if places not in self._selections:
            self._add_selection(places, parameters)
        return self._selections[places]

    @backend.untraced
    def _add_selection(self, places: tuple[int, ...], parameters: list[Parameter]) -> None:
        if len(set(places)) < len(places):
            raise ValueError("The same weight was passed to the optimizer more than once.")
        _remember(self._selections, places, Selection(parameters))

    def _plan(self, selection: Selection, forms: tuple[str | None, ...]) -> Plan:
        # The public property would be a Python call for each weight on each step.
        constraints = [weight._constraint for weight in selection.weights]  # noqa: SLF001
        key: Any = forms
        if constraints.count(None) < len(constraints):
            key = (key, tuple(each is None for each in constraints))
        if self._is_lazy and self.batches_per_update > 1:
            key = (key, tuple(parameter.is_sparse for parameter in self.state.parameters))
        if key not in selection.plans:
            self._add_plan(selection, key, forms)
        return selection.plans[key]

    @backend.untraced
    def _add_plan(self, selection: Selection, key: Any, forms: tuple[str | None, ...]) -> None:
        plan = self.plan = Plan(self.recipe, self.state, self.planner, selection.parameters, forms)
        _remember(selection.plans, key, plan)

    def take(self, selection: Selection, gradients: list[Any]) -> None:
        """Apply or accumulate one batch's gradients, which are already summed over replicas."""
        gradients, forms = backend.standardize(gradients, selection.weights, selection.cache)
        plan, host, state = self._plan(selection, forms), backend.host, self.state
        for parameter, is_sparse in plan.sparseness if self._is_lazy else ():
            parameter.is_sparse = is_sparse
        for parameter, position in plan.densified:
            gradients[position] = backend.densify(gradients[position], parameter.weight)
        batches, per_update = backend.read_for_host(state.counter), self.batches_per_update
        if per_update == 1:
            self._update(plan, gradients, *self.tables.at(batches))
        else:
            self._accumulate(plan, gradients, batches)
        # At the end of its range, the counter goes back by whole cycles.
        steps = (host.constant(each, self._counter_dtype) for each in (1, 1 - self._rewind))
        backend.write(
            state.counter, batches + host.apply("where", batches < self._most_batches, *steps)
        )

    def _accumulate(self, plan: Plan, gradients: list[Any], batches: Tensor) -> None:
        for parameter, position in plan.summed_rows:
            indices, values = backend.merge(gradients[position], parameter.weight)
            total = parameter.variables[SUM]
            added = backend.read_rows(total, indices) + backend.arrays.cast(values, total.dtype)
            backend.write_rows(total, Rows(indices, added))
        per_update, flag = self.batches_per_update, self.state.flags["has_gradient"]
        table, rate = self.tables.at(batches // per_update, plan.arrived)
        has_gradient = self.tables.line(table, "has_gradient")

        def update() -> None:
            self._update(plan, gradients, table, rate)
            backend.write(flag, has_gradient * 0)

        def add() -> None:
            run_all(plan.accumulate, gradients, table)
            backend.write(flag, has_gradient)

        is_due = batches % per_update + 1 >= per_update
        backend.branch(is_due, update, add, self.state.variables())

    def _update(self, plan: Plan, gradients: list[Any], table: Table, rate: Tensor) -> None:
        rows = [
            backend.merge(gradients[task.position], task.parameter.weight) for task in plan.rows
        ]
        gradients = backend.begin(plan.every_job, gradients, table)

        def run(jobs: JobList) -> list[dict[str, Tensor]]:
            return [backend.run(job, gradients, table) for job in jobs]

        if self.recipe.options["global_clipnorm"]:
            norms = [
                _evaluate(task.norm, {GRADIENT: [each.values]}, table)
                for task, each in zip(plan.rows, rows, strict=True)
            ]
            sparse = [{name: value[None] for name, [value] in each.items()} for each in norms]
            table = _with_sums(table, sparse + run(plan.norm))
        if plan.totals:
            table = _with_sums(table, run(plan.totals))
        run(plan.update)
        for row_update, each in zip(plan.rows, rows, strict=True):
            self._update_sparse(row_update, each, table)
        for parameter, job in plan.constrain:
            self._constrain(parameter, job, table)
        run(plan.average)
        run(plan.carry)
        self._keep_scalars(plan, table, rate)

    def _keep_scalars(self, plan: Plan, table: Table, rate: Tensor) -> None:
        state, host = self.state, backend.host
        backend.write(state.applied_rate, rate)
        if "has_begun" in state.flags:
            has_begun = self.tables.line(table, "has_begun")
            took_part = (
                self.tables.line(table, "has_gradient")
                if "has_gradient" in state.flags
                else host.constant(plan.arrived, state.dtype)
            )
            backend.write(state.flags["has_begun"], host.apply("maximum", has_begun, took_part))
        if state.kept and not state.shares_kept:
            for name, values in backend.evaluate_settings(self._carry, table).items():
                backend.write(state.kept[name], values)

    def _update_sparse(self, task: RowUpdate, rows: Rows, table: Table) -> None:
        parameter, dense = task.parameter, task.dense

        def touched_rows() -> None:
            columns = {
                name: [
                    rows.values
                    if name == GRADIENT
                    else backend.read_rows(parameter.variables[name], rows.indices)
                ]
                for name in task.update.whole.tensors
            }
            for name, [values] in _evaluate(task.update, columns, table).items():
                backend.write_rows(parameter.variables[name], Rows(rows.indices, values))

        if dense is None:
            touched_rows()
            return

        def all_rows() -> None:
            backend.run(dense, [backend.densify(rows, parameter.weight)], table)

        decays = self.tables.line(table, "weight_decay.0")[parameter.place] > 0
        backend.branch_in_place(decays, all_rows, touched_rows, parameter.variables.values())

    def value_of(self, parameter: Parameter) -> Tensor:
        """The weight in full precision."""
        names = parameter.form.values[WEIGHT].inputs
        tensors = {name: backend.read(parameter.variables[name]) for name in names}
        return parameter.form.widening.run(backend.arrays_beside(tensors[WEIGHT]), tensors)[WEIGHT]

    def _constrain(self, parameter: Parameter, job: Job, table: Table) -> None:
        value = parameter.weight.constraint(self.value_of(parameter))
        value = backend.arrays.cast(value, parameter.form.compute_dtype)
        backend.run(job, backend.standardize([value], [parameter.weight], {})[0], table)


def run_all(jobs: JobList, gradients: Any, table: Table) -> list[dict[str, Tensor]]:
    gradients = backend.begin(jobs, gradients, table)
    return [backend.run(job, gradients, table) for job in jobs]


def _evaluate(lowered: Lowered, inputs: dict[str, list[Tensor]], table: Table) -> dict[str, Any]:
    return backend.evaluate(lowered, lowered.whole, inputs, table)


def add_up(results: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each result's sum over all weights."""
    arrays = backend.arrays
    sums: dict[str, Tensor] = {}
    for each in results:
        for name, vector in each.items():
            part = arrays.total(vector)
            sums[name] = (
                sums[name] + backend.arrays_beside(sums[name]).from_host(part)
                if name in sums
                else part
            )
    return sums


def _with_sums(table: Table, results: list[dict[str, Tensor]]) -> Table:
    return Table(table.settings, table.shared | add_up(results))


def _remember(cache: dict[Any, Any], key: Any, value: Any, most: int = 64) -> None:
    """A model that skips other weights on each step must not fill the memory with plans."""
    if len(cache) >= most:
        del cache[list(cache)[1]]
    cache[key] = value
