"""The study loop on JAX, where a compiled function takes and returns the variables' values."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import keras

from keras_optim.backends.base import Tensor, Variable
from keras_optim.interop import keras_internals
from keras_optim.studies.plan import data
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.run.loops.base import BaseLoop

#: How many calls may wait for the device. Each holds its batch in memory.
_CALLS_AHEAD = 4


def _values(variables: list[Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def _stateless(function: Callable[..., Any], written: list[Variable], read: list[Variable]) -> Any:
    def pure(values: list[Tensor], constants: list[Tensor], *arguments: Any) -> Any:
        with keras.StatelessScope(list(zip(written + read, values + constants, strict=True))):
            result = function(*arguments)
            return _values(written), result

    return pure


def _call_step(step: Any, groups: list[list[Variable]], batch: Any) -> dict[str, Tensor]:
    logs, state = step(tuple(map(_values, groups)), batch)
    for variables, values in zip(groups, state, strict=True):
        keras_internals.assign_all(variables, values)
    return logs


class JaxLoop(BaseLoop):
    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        self.train_step = functools.partial(_call_step, model.train_step, self.groups)
        # `repeat` calls this step twice. Under `jit` it is traced only once.
        without_optimizer = [*self.groups[:2], self.groups[3]]
        self.test_step = functools.partial(_call_step, jax.jit(model.test_step), without_optimizer)

    @staticmethod
    def convert(leaf: Any) -> Any:
        return leaf if isinstance(leaf, jax.Array) else data.to_numpy(leaf)

    def compile(self, function: Callable[..., Any], written: list[Variable]) -> Callable[..., Any]:
        ids, queued = set(map(id, written)), collections.deque[Any]()
        written = [variable for variable in self.variables if id(variable) in ids]  # No repeats.
        read = [variable for variable in self.variables if id(variable) not in ids]
        pure = jax.jit(_stateless(function, written, read), donate_argnums=0)

        def call(*arguments: Any) -> Any:
            values, result = pure(_values(written), _values(read), *arguments)
            keras_internals.assign_all(written, values)
            queued.extend([result] if written else [])
            if len(queued) > _CALLS_AHEAD:
                jax.block_until_ready(queued.popleft())
            return result

        return call

    def repeat(self, count: Tensor, step: Callable[[Tensor, Any], Any], carried: Any) -> Any:
        pure, values = _stateless(step, self.variables, []), _values(self.variables)
        if carried is None:
            shapes = jax.eval_shape(pure, values, [], count, None)[1]
            carried = jax.tree.map(jax.numpy.zeros_like, shapes)
        values, carried = jax.lax.fori_loop(
            0, count, lambda index, both: pure(both[0], [], index, both[1]), (values, carried)
        )
        keras_internals.assign_all(self.variables, values)
        return carried
