"""What each backend must implement, and the fallback that runs a graph in its own operations."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.job import Job, JobList, Table, Way
from keras_optim.lowering.arrays import Arrays
from keras_optim.lowering.lowered import GRADIENT, Lowered, Stage

Tensor = Any
Variable = Any
#: Maps a name, such as a slot's, to a list with one tensor for each weight.
TensorLists = dict[str, list[Tensor]]


class SparseRows(NamedTuple):
    """A sparse gradient: indices along the first axis, and a slice for each."""

    indices: Tensor
    values: Tensor


def path_of(weight: Variable) -> str:
    return str(getattr(weight, "path", None) or weight.name)


class Backend(ABC):
    arrays: Arrays

    @property
    def host(self) -> Arrays:
        """The array library that computes counters and settings, on the CPU where possible."""
        return self.arrays

    def arrays_beside(self, like: Tensor) -> Arrays:
        """An array library that creates its tensors on the same device as this tensor."""
        return self.arrays

    # Variables

    def dtype_of(self, tensor: Tensor) -> str:
        return str(keras.backend.standardize_dtype(tensor.dtype))

    def check_weight(self, weight: Any) -> None:
        if not isinstance(weight, keras.Variable):
            raise ValueError(
                f"An optimizer trains Keras variables, but got a {type(weight).__name__}. Pass "
                "`model.trainable_weights`, or wrap it as `keras.Variable(...)`."
            )

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> None:
        """Write a variable from inside a step, on the current replica only."""
        variable.assign(value)

    def read_for_host(self, variable: Variable) -> Tensor:
        return self.read(variable)

    def for_bookkeeping(self, variable: Variable) -> tuple[Arrays, Tensor]:
        """The fastest array library for small tensors like this variable, and its value there."""
        value = self.read(variable)
        return self.arrays_beside(value), value

    def start_reading(self, scalar: Tensor) -> Callable[[], Tensor]:
        """Start copying a scalar to the host. Returns a function that waits only for that copy."""
        return lambda: scalar

    def assign(self, variable: Variable, value: Tensor) -> None:
        """Write a variable from outside a step. It gets its own copy of `value`."""
        variable.assign(value)

    def adopt(self, variable: Variable, array: np.ndarray) -> None:
        """Like `assign`, but the variable may take over the array's memory without a copy."""
        self.assign(variable, array)

    def view(self, tensor: Tensor) -> np.ndarray:
        """The tensor as a NumPy array, without a copy if the backend allows that."""
        return np.asarray(tensor)

    def copy(self, tensor: Tensor) -> Tensor:
        """A tensor that later steps neither change nor free."""
        return keras.ops.copy(tensor)

    @abstractmethod
    def is_readable(self, variable: Variable) -> bool:
        """Whether its value can be read now: not in a trace, not unset, and not held by `fit`."""

    def is_lent(self, variable: Variable) -> bool:
        """Whether a running `fit` has taken the value out of the variable, as it does on JAX."""
        return False

    def beside(self, weight: Variable) -> contextlib.AbstractContextManager[Any]:
        """A scope that creates variables on the device of `weight`."""
        return contextlib.nullcontext()

    def scalar_scope(self) -> contextlib.AbstractContextManager[Any]:
        """The scope for counters, hyperparameters and schedules, which may keep them on the CPU."""
        return contextlib.nullcontext()

    def scope_of(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """The scope in which the model's optimizer must make its variables."""
        return contextlib.nullcontext()

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """A scope that steps out of any trace."""
        return contextlib.nullcontext()

    def device_of(self, weight: Variable) -> str:
        """A label shared by weights that one job may update together."""
        return ""

    @abstractmethod
    def is_on_accelerator(self, weight: Variable) -> bool: ...

    @abstractmethod
    def device_name(self) -> str: ...

    # Gradients

    def standardize(
        self, gradients: list[Any], weights: list[Variable], cache: dict[str, Any]
    ) -> tuple[list[Any], tuple[str | None, ...]]:
        """Each gradient as a tensor, `SparseRows` or None, and a label such as "rows float32"."""
        standard, forms = [], []
        for gradient, weight in zip(gradients, weights, strict=True):
            form = None
            if gradient is not None:
                _check_shape(gradient, weight)
                gradient = self.standardize_one(gradient, weight)
                is_sparse = isinstance(gradient, SparseRows)
                form = self.dtype_of(gradient.values if is_sparse else gradient)
                form = f"rows {form}" if is_sparse else form
            standard.append(gradient)
            forms.append(form)
        return standard, tuple(forms)

    @abstractmethod
    def standardize_one(self, gradient: Any, weight: Variable) -> Tensor | SparseRows:
        """Sparse values come in at least 32 bits, so that adding them up loses nothing."""

    @abstractmethod
    def merge(self, rows: SparseRows, weight: Variable) -> SparseRows:
        """Add up the slices that share an index. Any padding is zeros at indices past the end."""

    @abstractmethod
    def densify(self, rows: SparseRows, weight: Variable) -> Tensor: ...

    @abstractmethod
    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def write_rows(self, variable: Variable, rows: SparseRows) -> None: ...

    # Control

    def entry_point(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator for the functions that start a step, such as `Optimizer.apply`."""
        return method

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate a function that `torch.compile` must call as it is, without tracing into it."""
        return function

    @abstractmethod
    def is_tracing(self, counter: Variable) -> bool:
        """Whether the step is being traced, so that later changes in Python won't affect it."""

    def is_in_lockstep(self) -> bool:
        """Whether other processes must compile the very same program as this one."""
        return False

    def choose(
        self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        return self.arrays.choose(condition, if_true, if_false)

    def branch(
        self,
        condition: Tensor,
        if_true: Callable[[], None],
        if_false: Callable[[], None],
        variables: Iterable[Variable],
    ) -> None:
        """Run one of two functions, depending on `condition`. They may write only `variables`."""
        self.choose(condition, if_true, if_false)

    def branch_in_place(
        self,
        condition: Tensor,
        if_true: Callable[[], None],
        if_false: Callable[[], None],
        variables: Iterable[Variable],
    ) -> None:
        """Like `branch`, but never copies the variables. A copy would dominate a sparse update."""
        self.branch(condition, if_true, if_false, variables)

    def on_replicas(
        self,
        step: Callable[[list[Any]], None],
        gradients: list[Any],
        weights: list[Variable],
        counter: Variable,
        skip_overflow: bool,
    ) -> None:
        """Sum the gradients over replicas, then call `step` once for each copy of the state."""
        step(gradients)

    @abstractmethod
    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        """Make a function that reads `variables`, and writes none, cheap to call many times."""

    # Running a graph

    def most_weights_in_a_job(self) -> int | None:
        return None

    @abstractmethod
    def way(self, job: Job) -> Way:
        """How `run` would run this job now. It compiles and checks the job's kernels."""

    def begin(self, jobs: JobList, gradients: Sequence[Any], table: Table) -> Sequence[Any]:
        """Do the set-up that all these jobs share. Returns the gradients to pass to `run`."""
        return gradients

    def run(self, job: Job, gradients: Sequence[Any], table: Table) -> dict[str, Tensor]:
        """Write the job's variables, and return each result as a vector over its weights."""
        return self.run_stages(job, gradients, table, [job.lowered.whole])

    def run_stages(
        self,
        job: Job,
        gradients: Sequence[Any],
        table: Table,
        stages: Sequence[Stage],
        launch: Callable[[Stage, dict[str, Tensor]], dict[str, Tensor]] | None = None,
    ) -> dict[str, Tensor]:
        """Run the stages in order, write the job's variables, and return its results.

        If given, `launch` runs each elementwise stage as a kernel. It gets the temporaries so far.
        """
        values: dict[str, Tensor] = {}
        for stage in stages:
            if stage.is_elementwise and launch:
                values.update(launch(stage, values))
                continue
            inputs = self.read_inputs(job, stage, gradients)
            inputs.update({name: values[name] for name in stage.temporaries})
            if not stage.is_elementwise:
                values.update(self._evaluate_stacked(job.lowered, stage, inputs, table))
                continue
            kept: TensorLists = {
                name: [] for name in stage.body.outputs if name not in stage.writes
            }
            for index, outputs in enumerate(self._each_weight(job.lowered, stage, inputs, table)):
                # Write it now, because the next weight may be a tied one with the same memory.
                for name in stage.writes:
                    self.write(job.variables[name][index], outputs[name])
                for name, tensors in kept.items():
                    tensors.append(outputs[name])
            values.update({name: self._stack(tensors) for name, tensors in kept.items()})
        # Write the other stages' outputs last, so that every stage reads the old values.
        for name, variables in job.variables.items():
            if name in values:
                self.write_all(variables, self.arrays.unstack(values[name]))
        return {name: values[name] for name in job.lowered.results}

    def write_all(self, variables: list[Variable], values: list[Tensor]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.write(variable, value)

    def read_inputs(self, job: Job, stage: Stage, gradients: Sequence[Any]) -> dict[str, Any]:
        return {
            name: [gradients[position] for position in job.positions]
            if name == GRADIENT
            else [self.read(variable) for variable in job.variables[name]]
            for name in stage.tensors
        }

    def evaluate(
        self, lowered: Lowered, stage: Stage, inputs: Mapping[str, Any], table: Table
    ) -> TensorLists:
        """A stage's outputs for each weight, in the backend's operations, without writing any."""
        if not stage.is_elementwise:
            stacked = self._evaluate_stacked(lowered, stage, inputs, table)
            return {name: self.arrays.unstack(each) for name, each in stacked.items()}
        outputs: TensorLists = {name: [] for name in stage.body.outputs}
        for own in self._each_weight(lowered, stage, inputs, table):
            for name, tensors in outputs.items():
                tensors.append(own[name])
        return outputs

    def evaluate_settings(self, lowered: Lowered, table: Table) -> dict[str, Tensor]:
        """The results of a graph that reads only settings, as vectors on the host."""
        stage = lowered.whole
        scalars = stage.scalars_program.run(self.host, self.prepare(lowered, stage, table))
        return stage.body.run(self.host, scalars)

    def prepare(self, lowered: Lowered, stage: Stage, table: Table) -> dict[str, Tensor]:
        """The scalars that follow from the settings, as vectors over the weights, on the host."""
        host = self.host
        if not stage.settings_program.outputs:
            return {}
        own = host.pick(table.settings, lowered.columns)
        rows = {name: own[row] for name, row in stage.setting_rows.items()}
        shape = (len(lowered.columns),)
        prepared = stage.settings_program.run(host, rows)
        return {name: host.apply("broadcast_to", each, shape) for name, each in prepared.items()}

    def _scalars(
        self, lowered: Lowered, stage: Stage, inputs: Mapping[str, Any], table: Table
    ) -> tuple[Arrays, dict[str, Tensor]]:
        """The array library for the stage's device, and the scalars that the stage's body needs.

        Each is a vector with one element per weight, or a single value if all weights share it.
        """
        given = [inputs[name][0] for name in stage.tensors]
        given += [inputs[name] for name in stage.temporaries]
        arrays = self.arrays_beside([*given, *table.shared.values()][0])
        known = {name: inputs[name] for name in stage.temporaries}
        known.update({name: arrays.from_host(table.shared[name]) for name in stage.shared})
        for name, vector in self.prepare(lowered, stage, table).items():
            if name not in stage.host_settings:
                vector = arrays.from_host(vector, lowered.layout.dtype)
            known[name] = vector[0] if name in stage.uniform_settings else vector
        return arrays, stage.scalars_program.run(arrays, known)

    def _each_weight(
        self, lowered: Lowered, stage: Stage, inputs: Mapping[str, Any], table: Table
    ) -> Iterator[dict[str, Tensor]]:
        arrays, scalars = self._scalars(lowered, stage, inputs, table)
        scalars = arrays.barrier(scalars) if scalars else {}
        shared = {name: each for name, each in scalars.items() if not len(each.shape)}
        lists = arrays.scatter_scalars({k: v for k, v in scalars.items() if k not in shared})
        for name in stage.reads:
            lists[name] = (
                arrays.unstack(inputs[name]) if name in stage.temporaries else inputs[name]
            )
        body = self.compiled_body(lowered, stage, arrays)
        for index in range(len(lowered.columns)):
            yield body({**shared, **{name: tensors[index] for name, tensors in lists.items()}})

    def _evaluate_stacked(
        self, lowered: Lowered, stage: Stage, inputs: Mapping[str, Any], table: Table
    ) -> dict[str, Tensor]:
        arrays, known = self._scalars(lowered, stage, inputs, table)
        for name in stage.reads:
            known[name] = inputs[name] if name in stage.temporaries else self._stack(inputs[name])
        outputs = self.compiled_body(lowered, stage, arrays)(known)
        shape = (len(lowered.columns),)
        return {
            name: arrays.apply("broadcast_to", value, shape) if name in stage.results else value
            for name, value in outputs.items()
        }

    def _stack(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0][None] if len(tensors) == 1 else self.arrays.apply("stack", tensors)

    def compiled_body(
        self, lowered: Lowered, stage: Stage, arrays: Arrays
    ) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
        """The stage's body as a function, for one weight or one stack."""
        return lambda inputs: stage.body.run(arrays, inputs)


def _check_shape(gradient: Any, weight: Variable) -> None:
    """Raise if the gradient's shape is not the weight's. Unknown sizes are checked at run time."""
    shape = getattr(gradient, "shape", None)
    if shape is None or getattr(shape, "rank", 0) is None:
        return
    wanted = tuple(weight.shape)
    if len(shape) != len(wanted) or any(
        a not in (None, b) for a, b in zip(shape, wanted, strict=True)
    ):
        raise ValueError(
            f"The gradient of '{path_of(weight)}' has shape {tuple(shape)}, but the weight has "
            f"shape {wanted}."
        )
