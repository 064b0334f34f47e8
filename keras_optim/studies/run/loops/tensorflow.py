"""The study loop on TensorFlow: graphs around the model's steps."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor
from keras_optim.studies.plan.data import map_arrays
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.run.loops.base import BaseLoop, Block, Steps, to_numpy


def _rows(data: Any, rows: Tensor) -> Any:
    return map_arrays(lambda tensor: tf.gather(tensor, rows), data)


class TensorFlowLoop(BaseLoop):
    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        self._train_step = tf.function(model.train_step, reduce_retracing=True)
        self._test_step = tf.function(model.test_step, reduce_retracing=True)
        options = {"autograph": False, "jit_compile": model.jit_compile, "reduce_retracing": True}
        self._train_block = tf.function(self._train_steps, **options)
        self._train_batch = tf.function(self._step, **options)
        self._test_block = tf.function(self._test_steps, **options)
        self._test_batch = tf.function(self._test_step, **options)
        self._starts = tf.function(self.inspector.starts, autograph=False)
        self._observe = tf.function(self._after, autograph=False)
        self._reset_metrics = tf.function(model.reset_metrics, autograph=False)

    @staticmethod
    def convert(leaf: Any) -> Any:
        return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(to_numpy(leaf))

    def _after(self, starts: Any) -> Tensor:
        return self.inspector.read(starts, self.rate.value.read_value())

    def _step(self, batch: Any, rates: Tensor) -> Tensor:
        self.rate.assign(tf.gather(rates, self.slot(self.counter.value)))
        self.model.reset_metrics()
        loss = tf.reduce_mean(self._train_step(batch)["loss"])
        parts = [loss, *(variable.value for variable in (self.counter, *self.tallied))]
        return tf.concat([tf.reshape(tf.cast(part, tf.float32), [-1]) for part in parts], 0)

    def _train_steps(self, block: Block, observed: Tensor, rates: Tensor) -> Tensor:
        def step(index: Tensor, table: Any) -> Any:
            starts = self.inspector.starts()
            result = self._step(_rows(block.data, tf.gather(block.matrix, index)), rates)
            nothing = tf.zeros(self.inspector.width)
            seen = backend.choose(
                tf.gather(observed, index), lambda: self._after(starts), lambda: nothing
            )
            return index + 1, table.write(index, tf.concat([result, seen], 0))

        width = self.width + self.inspector.width
        table = tf.TensorArray(tf.float32, tf.size(observed), element_shape=[width])
        _, table = tf.while_loop(
            lambda index, _: index < block.steps, step, (0, table), parallel_iterations=1
        )
        return table.stack()

    def train_block(self, block: Block, observed: np.ndarray, rates: Tensor) -> Steps:
        table = self._train_block(_as_tensors(block), tf.constant(observed), rates)
        return Steps(*np.hsplit(table.numpy()[: block.steps], [self.width]))

    def train_batches(self, batches: Iterable[Any], observed: np.ndarray, rates: Tensor) -> Steps:
        results, seen = [], {}
        for index, batch in enumerate(batches):
            starts = self._starts() if observed[index] else None
            results.append(self._train_batch(batch, rates))
            if observed[index]:
                seen[index] = self._observe(starts)
        return self.gathered(results, seen)

    def _test_steps(self, block: Block) -> dict[str, Tensor]:
        def logs(index: Tensor) -> dict[str, Tensor]:
            return self._test_step(_rows(block.data, tf.gather(block.matrix, index)))

        def step(index: Tensor) -> tuple[Tensor]:
            logs(index)
            return (index + 1,)

        # All batches but the last, whose logs are the result.
        [last] = tf.while_loop(
            lambda index: index < block.steps - 1, step, (0,), parallel_iterations=1
        )
        return logs(last)

    def _test(self, function: Any, items: Iterable[Any]) -> dict[str, Tensor]:
        self._reset_metrics()
        logs = {}
        for item in items:
            logs = function(item)
        return logs

    def test_blocks(self, blocks: Iterable[Block]) -> dict[str, Tensor]:
        return self._test(self._test_block, map(_as_tensors, blocks))

    def test_batches(self, batches: Iterable[Any]) -> dict[str, Tensor]:
        return self._test(self._test_batch, batches)


def _as_tensors(block: Block) -> Block:
    """A Python number would be traced anew for each value."""
    return Block(block.data, tf.constant(block.matrix), tf.constant(block.steps))
