import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from keras_optim.backends.base import Backend, SparseRows, Tensor, Variable, path_of
from keras_optim.backends.job import Job, JobList, Table, Way
from keras_optim.backends.torch import foreach, memory
from keras_optim.backends.torch.arrays import TorchArrays
from keras_optim.backends.torch.launcher import BoundJob, Launcher, StepGradients
from keras_optim.lowering.arrays import NUMPY, Arrays
from keras_optim.lowering.lowered import Lowered, Stage
from keras_optim.lowering.program import Program


def _may_mutate() -> bool:
    return not (torch.compiler.is_compiling() or in_stateless_scope())


def _view_of(variable: Variable) -> np.ndarray:
    """A NumPy view of a CPU variable. It is cached, because making one is slow."""
    address, view = vars(variable).get("_keras_optim_view", (None, None))
    if address != variable._value.data_ptr():
        address, view = variable._value.data_ptr(), variable._value.detach().numpy()
        variable.__dict__["_keras_optim_view"] = address, view
    return view


class _NumPyFromTensors(Arrays):
    def from_host(self, x: Tensor, float_dtype: str | None = None) -> Tensor:
        return x if isinstance(x, np.ndarray) else x.numpy(force=True)


_FROM_TENSORS = _NumPyFromTensors(np)


class Torch(Backend):
    arrays = TorchArrays(torch.device("cpu"))

    @property
    def host(self) -> Arrays:
        return self.arrays if torch.compiler.is_compiling() else NUMPY

    def arrays_beside(self, like: Tensor) -> Arrays:
        return TorchArrays(like.device)

    def read(self, variable: Variable) -> Tensor:
        # `value` and `assign` would go through Keras' default device.
        return variable.value if in_stateless_scope() else variable._value

    def write(self, variable: Variable, value: Tensor) -> None:
        if in_stateless_scope():
            variable.assign(value)
        elif torch.is_tensor(value):
            variable._value.detach().copy_(value)
        else:
            _view_of(variable)[...] = value

    def write_all(self, variables: list[Variable], values: list[Tensor]) -> None:
        if _may_mutate():
            torch._foreach_copy_([variable._value for variable in variables], values)
        else:
            super().write_all(variables, values)

    def read_for_host(self, variable: Variable) -> Tensor:
        if torch.compiler.is_compiling():
            return self.read(variable)
        return (
            variable.value.numpy(force=True) if in_stateless_scope() else _view_of(variable).copy()
        )

    def for_bookkeeping(self, variable: Variable) -> tuple[Arrays, Tensor]:
        if _may_mutate() and variable._value.is_cpu:
            return _FROM_TENSORS, _view_of(variable)
        return super().for_bookkeeping(variable)

    def start_reading(self, scalar: Tensor) -> Callable[[], Tensor]:
        if torch.compiler.is_compiling():
            return scalar.cpu
        if not scalar.is_cuda:
            return lambda: scalar.numpy(force=True)
        on_host, arrived = scalar.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(scalar.device))
        return lambda: arrived.synchronize() or on_host.numpy()

    def assign(self, variable: Variable, value: Tensor) -> None:
        with self.beside(variable):
            variable.assign(value)

    def view(self, tensor: Tensor) -> np.ndarray:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return np.asarray(keras.ops.convert_to_numpy(tensor))
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy(force=True).view("bfloat16")
        return tensor.numpy(force=True)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def is_readable(self, variable: Variable) -> bool:
        return _may_mutate() and variable._value is not None and not variable._value.is_meta

    def beside(self, weight: Variable) -> contextlib.AbstractContextManager[Any]:
        return keras.device(self.device_of(weight))

    def scalar_scope(self) -> contextlib.AbstractContextManager[Any]:
        return keras.device("cpu")

    def device_of(self, weight: Variable) -> str:
        return str(weight._value.device)

    def is_on_accelerator(self, weight: Variable) -> bool:
        return not weight._value.is_cpu

    def device_name(self) -> str:
        device = keras.ops.zeros(()).device
        return str(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)

    def standardize(
        self, gradients: list[Any], weights: list[Variable], cache: dict[str, Any]
    ) -> tuple[list[Any], tuple[str | None, ...]]:
        if torch.compiler.is_compiling():
            return super().standardize(gradients, weights, cache)
        # With hundreds of small tensors, a Python loop over them costs more than their update.
        known, forms = cache.get("gradients", (None, ()))
        if known is not None and (checked := known.checked(gradients)):
            return checked, forms
        gradients, forms = super().standardize(gradients, weights, cache)
        dense = [index for index, each in enumerate(gradients) if memory.is_ordinary(each)]
        values = [weight._value for weight in weights]
        if dense and all(map(memory.is_ordinary, values)):
            packed = [gradients[index].contiguous() for index in dense]
            known = memory.GradientGuard(packed, values)
            for index, each in zip(dense, known.separated(packed), strict=True):
                gradients[index] = each
            if len(dense) == len(gradients):
                cache["gradients"] = known, forms
        return gradients, forms

    def standardize_one(self, gradient: Any, weight: Variable) -> Tensor | SparseRows:
        if not torch.is_tensor(gradient):
            gradient = keras.ops.convert_to_tensor(gradient)
            if gradient.shape != weight.shape:
                raise ValueError(f"The gradient of '{path_of(weight)}' has another shape than it.")
        gradient = gradient.to(self.read(weight).device)
        if gradient.layout == torch.strided:
            return gradient
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            merged = gradient.coalesce()
            return SparseRows(merged.indices()[0], merged.values())
        return gradient.to_dense()

    def merge(self, rows: SparseRows, weight: Variable) -> SparseRows:
        return rows

    def densify(self, rows: SparseRows, weight: Variable) -> Tensor:
        return rows.values.new_zeros(weight.shape).index_copy_(0, *rows)

    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor:
        return self.read(variable).index_select(0, indices)

    def write_rows(self, variable: Variable, rows: SparseRows) -> None:
        if _may_mutate():
            variable._value.index_copy_(0, *rows)
        else:
            self.write(variable, self.read(variable).index_copy(0, *rows))

    def entry_point(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return torch.no_grad()(method)

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch._disable_dynamo(function)

    def is_tracing(self, counter: Variable) -> bool:
        return False  # `torch.compile` guards on what it read, and compiles again.

    def branch(
        self,
        condition: Tensor,
        if_true: Callable[[], None],
        if_false: Callable[[], None],
        variables: Iterable[Variable],
    ) -> None:
        if not torch.compiler.is_compiling():
            self.choose(condition, if_true, if_false)
            return
        # An `if` would break the graph, so run both actions and select. The copies compile away.
        before = [(variable, self.read(variable).clone()) for variable in variables]
        if_false()
        otherwise = [self.read(variable).clone() for variable, _ in before]
        for variable, value in before:
            self.write(variable, value)
        if_true()
        for (variable, _), value in zip(before, otherwise, strict=True):
            is_true = self.arrays_beside(value).from_host(condition)
            self.write(variable, torch.where(is_true, self.read(variable), value))

    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        return torch.no_grad()(function)

    def prepare(self, lowered: Lowered, stage: Stage, table: Table) -> dict[str, Tensor]:
        if torch.compiler.is_compiling():
            return super().prepare(lowered, stage, table)
        with np.errstate(all="ignore"):
            precise = Table(table.settings.astype("float64"), table.shared)
            return super().prepare(lowered, stage, precise)

    def evaluate_settings(self, lowered: Lowered, table: Table) -> dict[str, Tensor]:
        if torch.compiler.is_compiling():
            return super().evaluate_settings(lowered, table)
        graph, cache = lowered.graph, lowered.whole.cache
        if "on numpy" not in cache:
            rows = {name: lowered.layout.names.index(name) for name in graph.inputs}
            cache["on numpy"] = Program(graph, "float64").on_numpy(), rows
        function, rows = cache["on numpy"]
        own = table.settings.take(lowered.columns, 1).astype("float64")
        results = np.empty((len(graph.outputs), own.shape[1]))
        with np.errstate(all="ignore"):
            for row, value in enumerate(function({name: own[row] for name, row in rows.items()})):
                results[row] = value
        return dict(zip(graph.outputs, results, strict=True))

    def way(self, job: Job) -> Way:
        return BoundJob(job).way

    def begin(self, jobs: JobList, gradients: Sequence[Any], table: Table) -> Sequence[Any]:
        if not (_may_mutate() and jobs):
            return gradients
        if "launcher" not in jobs.cache:
            jobs.cache["launcher"] = Launcher(jobs)
        return jobs.cache["launcher"].begin(gradients, table)

    def run(self, job: Job, gradients: Sequence[Any], table: Table) -> dict[str, Tensor]:
        if not _may_mutate():
            return super().run(job, gradients, table)
        step: Any = gradients
        if not (isinstance(step, StepGradients) and job in step.bound):
            step = self.begin(job.cache.setdefault("alone", JobList([job])), gradients, table)
        lowered, bound = job.lowered, step.bound[job]
        if not bound.is_batchable or (step.unusable and step.unusable.intersection(job.positions)):
            return super().run(job, gradients, table)
        if bound.launches and lowered.is_flat:
            return bound.launches[lowered.whole](step, table, {})
        if bound.launches:
            return self.run_stages(
                job, step, table, lowered.stages, lambda x, y: bound.launches[x](step, table, y)
            )
        if not lowered.is_flat:
            return super().run(job, gradients, table)
        stage, arrays = lowered.whole, TorchArrays(bound.device)
        tensors = self.read_inputs(job, stage, gradients)
        shared = {name: arrays.from_host(table.shared[name]) for name in stage.shared}
        return foreach.run(lowered, arrays, tensors, self.prepare(lowered, stage, table), shared)


BACKEND = Torch()
