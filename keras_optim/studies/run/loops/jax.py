"""The study loop on JAX, over the model's stateless steps."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_optim.backends.base import Tensor, Variable
from keras_optim.studies.plan.data import map_arrays
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.run.loops.base import BaseLoop, Block, Steps, to_numpy

#: How many steps may wait for the device, each with its batch.
_STEPS_AHEAD = 4


def _rows(data: Any, rows: Tensor) -> Any:
    return map_arrays(lambda tensor: tensor[rows], data)


def _read(groups: list[list[Variable]]) -> tuple[list[Tensor], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def _write(groups: list[list[Variable]], state: Any) -> None:
    for group, values in zip(groups, state, strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)


class JaxLoop(BaseLoop):
    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        self._groups = [
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
        ]
        model.reset_metrics()
        self._fresh_metrics = [variable.numpy() for variable in model.metrics_variables]
        places = [id(variable) for variable in model.optimizer.variables]
        self._rate_place = places.index(id(self.rate))
        self._counter_place = places.index(id(self.counter))
        # Testing changes nothing but noise, so a frozen backbone need not be copied out of it.
        self._noise_places = [
            place
            for place, variable in enumerate(model.non_trainable_variables)
            if "int" in variable.dtype and len(variable.shape) < 2
        ]
        self._train_block = jax.jit(self._train_steps, donate_argnums=0)
        self._train_batch = jax.jit(self._train_step, donate_argnums=0)
        self._starts, self._observe = jax.jit(self._before), jax.jit(self._after)
        self._test_block, self._test_batch = jax.jit(self._test_steps), jax.jit(self._test_step)

    @staticmethod
    def convert(leaf: Any) -> Any:
        return leaf if isinstance(leaf, jax.Array) else to_numpy(leaf)

    def _scope(self, state: Any) -> keras.StatelessScope:
        variables, values = (itertools.chain(*groups) for groups in (self._groups, state))
        return keras.StatelessScope(list(zip(variables, values, strict=True)))

    def _before(self, state: Any) -> Any:
        with self._scope(state):
            return jax.tree.map(jnp.copy, self.inspector.starts())

    def _after(self, state: Any, starts: Any) -> Tensor:
        with self._scope(state):
            return self.inspector.read(starts, state[2][self._rate_place])

    def _train_step(self, state: Any, batch: Any, rates: Tensor) -> Any:
        trainable, fixed, optimizer = map(list, state)
        optimizer[self._rate_place] = rates[self.slot(optimizer[self._counter_place])]
        metrics = list(map(jnp.asarray, self._fresh_metrics))
        logs, after = self.model.train_step((trainable, fixed, optimizer, metrics), batch)
        parts = [jnp.mean(logs["loss"]), after[2][self._counter_place]]
        parts += after[3] if self.tallied else []
        result = jnp.concatenate([jnp.ravel(part).astype("float32") for part in parts])
        return tuple(map(list, after[:3])), result

    def _train_steps(self, state: Any, block: Block, observed: Tensor, rates: Tensor) -> Any:
        nothing = jnp.zeros(self.inspector.width, "float32")

        def step(index: Tensor, carried: Any) -> Any:
            state, table = carried
            starts = self._before(state)
            state, result = self._train_step(state, _rows(block.data, block.matrix[index]), rates)
            seen = jax.lax.cond(
                observed[index], lambda: self._after(state, starts), lambda: nothing
            )
            return state, table.at[index].set(jnp.concatenate([result, seen]))

        table = jnp.zeros((len(observed), self.width + len(nothing)), "float32")
        return jax.lax.fori_loop(0, block.steps, step, (state, table))

    def train_block(self, block: Block, observed: np.ndarray, rates: Tensor) -> Steps:
        state, table = self._train_block(_read(self._groups), block, observed, rates)
        _write(self._groups, state)
        return Steps(*np.hsplit(np.asarray(table)[: block.steps], [self.width]))

    def train_batches(self, batches: Iterable[Any], observed: np.ndarray, rates: Tensor) -> Steps:
        state, results, seen = _read(self._groups), list[Tensor](), {}
        try:
            for index, batch in enumerate(batches):
                starts = self._starts(state) if observed[index] else None
                state, result = self._train_batch(state, batch, rates)
                results.append(result)
                if observed[index]:
                    seen[index] = self._observe(state, starts)
                if index >= _STEPS_AHEAD:
                    results[index - _STEPS_AHEAD].block_until_ready()
        finally:
            _write(self._groups, state)
        return self.gathered(results, seen)

    def _test_step(self, weights: Any, carried: Any, batch: Any) -> Any:
        (trainable, fixed), (noise, metrics) = map(list, weights), carried
        for place, value in zip(self._noise_places, noise, strict=True):
            fixed[place] = value
        logs, (_, fixed, metrics) = self.model.test_step((trainable, fixed, metrics), batch)
        return ([fixed[place] for place in self._noise_places], list(metrics)), logs

    def _test_steps(self, weights: Any, carried: Any, block: Block) -> Any:
        one = jax.jit(self._test_step)  # So that it is traced once.

        def step(index: Tensor, both: Any) -> Any:
            return one(weights, both[0], _rows(block.data, block.matrix[index]))

        _, logs = jax.eval_shape(lambda: step(0, (carried, None)))
        blank = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), logs)
        return jax.lax.fori_loop(0, block.steps, step, (carried, blank))

    def _test(self, function: Any, items: Iterable[Any]) -> dict[str, Tensor]:
        weights, noise = _read(self._groups[:2]), [self._groups[1][p] for p in self._noise_places]
        carried, logs = (_read([noise])[0], self._fresh_metrics), dict[str, Tensor]()
        for item in items:
            earlier = logs
            carried, logs = function(weights, carried, item)
            jax.block_until_ready(earlier)
        _write([noise], carried[:1])
        return logs

    def test_blocks(self, blocks: Iterable[Block]) -> dict[str, Tensor]:
        return self._test(self._test_block, blocks)

    def test_batches(self, batches: Iterable[Any]) -> dict[str, Tensor]:
        return self._test(self._test_batch, batches)
