"""The study loop on JAX: `fori_loop` over the model's stateless steps."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_optim.backends.base import Tensor, Variable
from keras_optim.backends.base_loop import BaseLoop, RateControl, take


def _rows(data: Any, rows: Tensor) -> Any:
    return take(data, rows, lambda tensor, rows: tensor[rows])


def _read(groups: list[list[Variable]]) -> tuple[list[Tensor], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def _write(groups: list[list[Variable]], state: Any) -> None:
    for group, values in zip(groups, state, strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)


class Loop(BaseLoop):
    def __init__(self, model: keras.Model, control: RateControl) -> None:
        super().__init__(model, control)
        weights = [model.trainable_variables, model.non_trainable_variables]
        self._trained = [*weights, model.optimizer.variables]
        self._tested = [*weights, model.metrics_variables]
        model.reset_metrics()
        self._fresh_metrics = [variable.numpy() for variable in model.metrics_variables]
        places = [id(variable) for variable in model.optimizer.variables]
        self._rate_place = places.index(id(control.variable))
        self._counter_place = places.index(id(control.counter))
        self._train = jax.jit(self._train_steps, donate_argnums=0)
        self._test = jax.jit(self._test_steps)

    def _train_steps(
        self, state: Any, data: Any, batches: Tensor, span: Tensor, rates: Tensor
    ) -> Any:
        def step(index: Tensor, carry: Any) -> Any:
            (trainable, fixed, slots), losses = carry
            update = slots[self._counter_place] // self.control.batches_per_update
            slots[self._rate_place] = rates[update]
            metrics = list(map(jnp.asarray, self._fresh_metrics))
            batch = _rows(data, batches[index])
            logs, after = self.model.train_step((trainable, fixed, slots, metrics), batch)
            loss = jnp.mean(logs["loss"]).astype(losses.dtype)
            return tuple(map(list, after[:3])), losses.at[index].set(loss)

        return jax.lax.fori_loop(span[0], span[1], step, (state, jnp.zeros(len(batches))))

    def _test_steps(self, state: Any, data: Any, batches: Tensor) -> Any:
        def step(state: Any, rows: Tensor) -> Any:
            logs, after = self.model.test_step(state, _rows(data, rows))
            return tuple(map(list, after)), logs

        state, logs = jax.lax.scan(step, state, batches)
        return state[1:], jax.tree.map(lambda values: values[-1], logs)

    def train(self, data: Any, batches: np.ndarray, span: range, rates: Tensor) -> np.ndarray:
        bounds = np.array([span.start, span.stop], "int32")
        state, losses = self._train(_read(self._trained), data, batches, bounds, rates)
        _write(self._trained, state)
        return np.asarray(losses)[span.start : span.stop]

    def test(self, data: Any, batches: np.ndarray) -> dict[str, Any]:
        state, logs = self._test(_read(self._tested), data, batches)
        _write(self._tested[1:], state)
        return logs
