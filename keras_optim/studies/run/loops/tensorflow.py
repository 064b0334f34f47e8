"""The study loop on TensorFlow: graphs around the model's steps."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_optim.backends.base import Tensor, Variable
from keras_optim.studies.plan import data
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.run.loops.base import BaseLoop


class TensorFlowLoop(BaseLoop):
    take = staticmethod(tf.gather)

    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        # The model's own code needs AutoGraph, and the loop around it does not.
        self.train_step = tf.function(model.train_step, reduce_retracing=True)
        self.test_step = tf.function(model.test_step, reduce_retracing=True)

    @staticmethod
    def convert(leaf: Any) -> Any:
        return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(data.to_numpy(leaf))

    def compile(self, function: Callable[..., Any], written: list[Variable]) -> Callable[..., Any]:
        uses_xla = self.model.jit_compile and bool(written)
        return tf.function(function, autograph=False, jit_compile=uses_xla, reduce_retracing=True)

    def repeat(self, count: Tensor, step: Callable[[Tensor, Any], Any], carried: Any) -> Any:
        def body(index: Tensor, table: Any) -> Any:
            result = step(index, table)
            return index + 1, table if carried is None else result

        # A loop can't carry a result of unknown structure, so then the last step runs outside it.
        end, start = (count - 1, 0) if carried is None else (count, carried)
        index, last = tf.while_loop(lambda i, _: i < end, body, (0, start), parallel_iterations=1)
        return step(index, None) if carried is None else last
