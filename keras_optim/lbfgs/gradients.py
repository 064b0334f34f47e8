"""A model's loss and gradient on one batch, as functions of one vector of all its weights."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor
from keras_optim.interop import keras_internals

#: Takes the vector of weights, `x`, `y` and `sample_weight`. Returns the loss and its gradient.
LossAndGradient = Callable[[np.ndarray, Any, Any, Any], tuple[Tensor, Tensor]]


class FlatWeights:
    """Converts between a model's trainable weights and the single vector that SciPy works on."""

    def __init__(self, model: keras.Model) -> None:
        self.weights = list(model.trainable_variables)
        self.dtype = "float64" if any(x.dtype == "float64" for x in self.weights) else "float32"
        ends = list(itertools.accumulate(math.prod(each.shape) for each in self.weights))
        self.size = ends[-1]
        self.slices = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    def read(self) -> np.ndarray:
        return np.concatenate([each.numpy().ravel() for each in self.weights], dtype="float64")

    def split(self, vector: Tensor) -> list[Tensor]:
        pairs = zip(self.weights, self.slices, strict=True)
        return [keras.ops.cast(keras.ops.reshape(vector[s], w.shape), w.dtype) for w, s in pairs]

    def write(self, vector: np.ndarray) -> None:
        for weight, part in zip(self.weights, self.slices, strict=True):
            backend.assign(weight, vector[part].reshape(weight.shape).astype(weight.dtype))


def of_model(model: keras.Model, flat: FlatWeights) -> LossAndGradient:
    """The loss-and-gradient function, in inference mode. Calling it may overwrite the weights."""
    make = {"jax": _on_jax, "tensorflow": _on_tensorflow, "torch": _on_torch}
    return make[keras.config.backend()](model, flat)


def _on_jax(model: keras.Model, flat: FlatWeights) -> LossAndGradient:
    import jax

    def loss(weights: list[Tensor], others: Any, batch: Any) -> Any:
        value, (_, _, fixed, _) = model.compute_loss_and_updates(weights, *others, *batch)
        return value, fixed

    def both(vector: Tensor, others: Any, batch: Any) -> Any:
        (value, fixed), parts = jax.value_and_grad(loss, has_aux=True)(
            flat.split(vector), others, batch
        )
        changed = {
            i: new
            for i, (new, old) in enumerate(zip(fixed, others[0], strict=True))
            if "int" in old.dtype.name
        }
        return value, jax.numpy.concatenate([each.ravel() for each in parts]), changed

    compiled = both if model.run_eagerly else jax.jit(both)
    fixed, metrics = model.non_trainable_variables, model.metrics_variables

    def evaluate(vector: np.ndarray, *batch: Any) -> tuple[Tensor, Tensor]:
        others = [[each.value for each in group] for group in (fixed, metrics)]
        value, gradient, seeds = compiled(vector, others, batch)
        for index, seed in seeds.items():  # So that noise is drawn anew, as on other backends.
            fixed[index].assign(seed)
        return value, gradient

    return evaluate


def _on_tensorflow(model: keras.Model, flat: FlatWeights) -> LossAndGradient:
    import tensorflow as tf

    def both(vector: Tensor, *batch: Any) -> tuple[Tensor, Tensor]:
        for weight, value in zip(flat.weights, flat.split(vector), strict=True):
            weight.assign(value)
        with tf.GradientTape() as tape:
            loss = keras_internals.loss_of(model, *batch)
        parts = tape.gradient(loss, [w.value for w in flat.weights], unconnected_gradients="zero")
        return loss, tf.concat([tf.cast(tf.reshape(x, [-1]), flat.dtype) for x in parts], 0)

    if model.run_eagerly:
        return both
    return tf.function(both, jit_compile=model.jit_compile, reduce_retracing=True)


def _on_torch(model: keras.Model, flat: FlatWeights) -> LossAndGradient:
    import torch

    parameters = [weight.value for weight in flat.weights]

    def both(vector: np.ndarray, *batch: Any) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            values = torch.from_numpy(vector).to(parameters[0].device)
            parts = [values[s].view(x.shape) for x, s in zip(parameters, flat.slices, strict=True)]
            torch._foreach_copy_(parameters, parts)
        model.eval()
        with torch.enable_grad():
            loss = keras_internals.loss_of(model, *batch)
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        return loss.detach(), torch.cat([each.to_dense().reshape(-1) for each in gradients])

    return both
