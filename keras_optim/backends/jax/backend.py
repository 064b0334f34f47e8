from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import sparse

from keras_optim.backends import cpu_kernels
from keras_optim.backends.base import Backend, SparseRows, Tensor, Variable
from keras_optim.backends.jax import primitive
from keras_optim.backends.jax.arrays import JaxArrays
from keras_optim.backends.job import Job, Table, Way
from keras_optim.lowering.arrays import Arrays
from keras_optim.lowering.lowered import Lowered, Stage


def _pure(action: Callable[[], None], variables: list[Variable]) -> Callable[[Any], list[Tensor]]:
    """The action as a pure function, from the variables' old values to their new ones."""

    def function(values: list[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            action()
        return [scope.get_current_value(variable) for variable in variables]

    return function


def _assign(variables: list[Variable], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class Jax(Backend):
    arrays = JaxArrays(jnp)

    def assign(self, variable: Variable, value: Tensor) -> None:
        # Copy the value, because a later step may be donated this buffer and overwrite it.
        variable.assign(
            value.copy() if isinstance(value, jax.Array) else np.array(value, variable.dtype)
        )

    def adopt(self, variable: Variable, array: np.ndarray) -> None:
        variable.assign(array)

    def is_lent(self, variable: Variable) -> bool:
        return variable._value is None

    def is_readable(self, variable: Variable) -> bool:
        return not (
            self.is_lent(variable) or self.is_tracing(variable) or variable.value.is_deleted()
        )

    def is_on_accelerator(self, weight: Variable) -> bool:
        return bool(jax.default_backend() != "cpu")

    def device_name(self) -> str:
        return str(jax.local_devices()[0].device_kind)

    def standardize_one(self, gradient: Any, weight: Variable) -> Tensor | SparseRows:
        if not isinstance(gradient, sparse.JAXSparse):
            return keras.ops.convert_to_tensor(gradient)
        gradient = gradient.astype(jnp.promote_types(gradient.dtype, jnp.float32))
        if isinstance(gradient, sparse.BCOO) and (gradient.n_batch, gradient.n_sparse) == (0, 1):
            return SparseRows(gradient.indices[:, 0], gradient.data)
        return gradient.todense()

    def merge(self, rows: SparseRows, weight: Variable) -> SparseRows:
        count, end = len(rows.indices), weight.shape[0]
        indices, positions = jnp.unique(
            rows.indices, return_inverse=True, size=count, fill_value=end
        )
        positions = jnp.where(rows.indices < end, positions, count)
        return SparseRows(indices, jax.ops.segment_sum(rows.values, positions, count))

    def densify(self, rows: SparseRows, weight: Variable) -> Tensor:
        return jax.ops.segment_sum(rows.values, rows.indices, weight.shape[0])

    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor:
        return variable.value.at[indices].get(mode="fill", fill_value=0)

    def write_rows(self, variable: Variable, rows: SparseRows) -> None:
        variable.assign(variable.value.at[rows.indices].set(rows.values, mode="drop"))

    def is_tracing(self, counter: Variable) -> bool:
        return isinstance(counter.value, jax.core.Tracer)

    def is_in_lockstep(self) -> bool:
        return bool(jax.process_count() > 1)

    def branch(
        self,
        condition: Tensor,
        if_true: Callable[[], None],
        if_false: Callable[[], None],
        variables: Iterable[Variable],
    ) -> None:
        if not isinstance(condition, jax.core.Tracer):
            self.choose(condition, if_true, if_false)
            return
        written = list(variables)
        before = [variable.value for variable in written]
        if_so, if_not = (_pure(action, written) for action in (if_true, if_false))
        _assign(written, jax.lax.cond(condition, if_so, if_not, before))

    def branch_in_place(
        self,
        condition: Tensor,
        if_true: Callable[[], None],
        if_false: Callable[[], None],
        variables: Iterable[Variable],
    ) -> None:
        if not isinstance(condition, jax.core.Tracer):
            self.choose(condition, if_true, if_false)
            return
        # XLA copies the variables that a `cond` writes, but updates them in place in a loop. So
        # each branch becomes a loop that runs once or not at all.
        written = list(variables)
        for is_due, action in ((condition, if_true), (~condition, if_false)):
            run, before = _pure(action, written), [variable.value for variable in written]
            _, after = jax.lax.while_loop(
                lambda both: both[0], lambda both, f=run: (False, f(both[1])), (is_due, before)
            )
            _assign(written, after)

    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        @jax.jit
        def pure(values: list[Tensor], *arguments: Any) -> Tensor:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(*arguments)

        return lambda *arguments: pure([variable.value for variable in variables], *arguments)

    def most_weights_in_a_job(self) -> int | None:
        # XLA's time to compile a call grows with the square of the tensors that it writes in place.
        return 50 if jax.default_backend() == "cpu" else None

    def way(self, job: Job) -> Way:
        if not job.lowered.is_fused:
            return Way("JAX's operations", "`fused=False` is set")
        if jax.default_backend() != "cpu":
            return Way("XLA's kernels")
        if jax.device_count() > 1:
            return Way("XLA's kernels", "a CPU kernel can't be split over devices")
        return cpu_kernels.way(cpu_kernels.why_not(job.lowered, primitive.HOOK), "XLA's kernels")

    def run(self, job: Job, gradients: Sequence[Any], table: Table) -> dict[str, Tensor]:
        lowered = job.lowered

        def launch(stage: Stage, temporaries: dict[str, Tensor]) -> dict[str, Tensor]:
            inputs = self.read_inputs(job, stage, gradients)
            inputs |= {name: temporaries[name] for name in stage.temporaries}
            inputs |= {name: table.shared[name] for name in stage.shared}
            outputs = primitive.call_for(lowered, stage, self.evaluate)(table.settings, inputs)
            for name in stage.writes:
                self.write_all(job.variables[name], outputs.pop(name))
            return outputs

        stages = lowered.stages if lowered.is_fused else [lowered.whole]
        has_kernels = self.way(job).name == cpu_kernels.NAME
        return self.run_stages(job, gradients, table, stages, launch if has_kernels else None)

    def compiled_body(
        self, lowered: Lowered, stage: Stage, arrays: Arrays
    ) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
        body = super().compiled_body(lowered, stage, arrays)
        # `jit` speeds up eager steps, and traces the body once per shape and not once per weight.
        return stage.cache.setdefault("jit", jax.jit(body)) if lowered.is_fused else body


BACKEND = Jax()
