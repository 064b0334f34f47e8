"""The study loop on TensorFlow: a `while_loop` over the model's steps."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_optim.backends.base import Tensor
from keras_optim.backends.base_loop import BaseLoop, RateControl, take


class Loop(BaseLoop):
    def __init__(self, model: keras.Model, control: RateControl) -> None:
        super().__init__(model, control)
        self._train_step = tf.function(model.train_step, reduce_retracing=True)
        self._test_step = tf.function(model.test_step, reduce_retracing=True)
        options = {"autograph": False, "jit_compile": model.jit_compile}
        self._train = tf.function(self._train_steps, **options)
        self._test = tf.function(self._test_steps, **options)

    def _train_steps(self, data: Any, batches: Tensor, span: Tensor, rates: Tensor) -> Tensor:
        variable, counter, batches_per_update = self.control

        def step(index: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
            variable.assign(tf.gather(rates, counter.value // batches_per_update))
            self.model.reset_metrics()
            logs = self._train_step(take(data, batches[index], tf.gather))
            loss = tf.cast(tf.reduce_mean(logs["loss"]), losses.dtype)
            return index + 1, tf.tensor_scatter_nd_update(losses, [[index]], [loss])

        start = (span[0], tf.zeros(batches.shape[0]))
        return tf.while_loop(lambda i, _: i < span[1], step, start, parallel_iterations=1)[1]

    def _test_steps(self, data: Any, batches: Tensor) -> dict[str, Any]:
        def step(index: Tensor) -> tuple[Tensor]:
            self._test_step(take(data, batches[index], tf.gather))
            return (index + 1,)

        if (last := batches.shape[0] - 1) > 0:
            tf.while_loop(lambda i: i < last, step, (0,), parallel_iterations=1)
        return self._test_step(take(data, batches[last], tf.gather))

    def train(self, data: Any, batches: np.ndarray, span: range, rates: Tensor) -> np.ndarray:
        bounds = np.array([span.start, span.stop], "int32")
        return self._train(data, batches, bounds, rates).numpy()[span.start : span.stop]

    def test(self, data: Any, batches: np.ndarray) -> dict[str, Any]:
        return self._test(data, batches)
