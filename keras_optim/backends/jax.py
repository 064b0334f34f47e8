"""JAX: XLA fuses the rule, and sharding follows the weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import sparse

from keras_optim.backends.base import Backend, Job, Rows, Tensor, Variable


class Jax(Backend):
    def call(self, function: str, *arguments: Any) -> Tensor:
        return getattr(jnp, function)(*arguments)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        # A Python float would pass through float32 on its way to float64.
        return jnp.asarray(np.float64(tensor) if isinstance(tensor, float) else tensor, dtype)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        return jax.lax.optimization_barrier(tensor.astype(dtype))

    def squared_norms(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        return jnp.stack([jnp.sum(jnp.square(tensor.astype(dtype))) for tensor in tensors])

    def choose(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor:
        # Outside a trace, `cond` would compile its fresh closures on every call.
        if not isinstance(condition, jax.core.Tracer):
            return if_true() if condition else if_false()
        return jax.lax.cond(condition, if_true, if_false)

    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor:
        return variable.value.at[indices].get(mode="fill", fill_value=0)

    def write_rows(self, variable: Variable, rows: Rows) -> None:
        variable.assign(variable.value.at[rows.indices].set(rows.values, mode="drop"))

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: Iterable[Variable]
    ) -> None:
        before = [(variable, variable.value) for variable in variables]

        def act() -> list[Tensor]:
            with keras.StatelessScope(before) as scope:
                action()
            return [scope.get_current_value(variable) for variable, _ in before]

        after = self.choose(condition, act, lambda: [value for _, value in before])
        for (variable, _), value in zip(before, after, strict=True):
            variable.assign(value)

    def is_lent(self, variable: Variable) -> bool:
        return variable._value is None

    def is_tracing(self, counter: Variable) -> bool:
        return isinstance(counter.value, jax.core.Tracer)

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, sparse.JAXSparse)

    def standardize(self, gradients: list[Any], weights: list[Variable]) -> list[Tensor | Rows]:
        return [self._standardize(gradient) for gradient in gradients]

    def _standardize(self, gradient: Any) -> Tensor | Rows:
        if not self.is_sparse(gradient):
            return keras.ops.convert_to_tensor(gradient)
        gradient = gradient.astype(jnp.promote_types(gradient.dtype, jnp.float32))
        if isinstance(gradient, sparse.BCOO) and (gradient.n_batch, gradient.n_sparse) == (0, 1):
            # Shapes are static, so merged duplicates leave padding: zero rows past the end.
            indices, positions = jnp.unique(
                gradient.indices[:, 0],
                return_inverse=True,
                size=gradient.nse,
                fill_value=gradient.shape[0],
            )
            listed = gradient.indices[:, 0] < gradient.shape[0]
            positions = jnp.where(listed, positions, gradient.nse)
            return Rows(indices, jax.ops.segment_sum(gradient.data, positions, gradient.nse))
        return gradient.todense()

    def densify(self, rows: Rows, weight: Variable) -> Tensor:
        zeros = jnp.zeros(weight.shape, rows.values.dtype)
        return zeros.at[rows.indices].set(rows.values, mode="drop")

    def fuse(self, function: Callable[..., Any], cache: dict[str, Any]) -> Callable[..., Any]:
        # Serves eager steps too, and traces each shape once instead of each weight.
        if function.__name__ not in cache:
            cache[function.__name__] = jax.jit(function)
        return cache[function.__name__]

    def over_list(self, function: Callable[..., Any], cache: dict[str, Any]) -> Callable[..., Any]:
        # Taken one at a time, members of one shape share their compiled kernels.
        fused = self.fuse(function, cache)
        return lambda members, *shared: [fused([member], *shared)[0] for member in members]

    def update(self, job: Job) -> None:
        if not job.fused:
            super().update(job)
            return
        advance = self.fuse(job.recipe.advance, job.recipe.cache)
        for variables, gradient in zip(job.variables, job.gradients, strict=True):
            self.write_all(variables, advance(self.read_all(variables), gradient, job.scalars))

    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        @jax.jit
        def pure(values: list[Tensor], *arguments: Any) -> Tensor:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(*arguments)

        return lambda *arguments: pure([variable.value for variable in variables], *arguments)

    def watch(self, model: keras.Model, variables: Sequence[Variable]) -> Callable[[], list[float]]:
        # `state_sync` reassigns every variable of the model; this looks up just the ones wanted.
        groups = {
            "metrics_variables": model.metrics_variables,
            "optimizer_variables": model.optimizer.variables if model.optimizer else [],
        }
        places = {
            id(variable): (group, index)
            for group, members in groups.items()
            for index, variable in enumerate(members)
        }
        wanted = [places[id(variable)] for variable in variables]

        def read() -> list[float]:
            if model._jax_state_synced:
                return [float(variable.value) for variable in variables]
            return [np.asarray(model._jax_state[group][index]).item() for group, index in wanted]

        return read

    def is_chief(self, model: keras.Model) -> bool:
        return jax.process_index() == 0

    def device_name(self) -> str:
        return jax.local_devices()[0].device_kind


BACKEND = Jax()
