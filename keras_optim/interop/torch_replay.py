"""Replaying the PyTorch operations of a model's step, without the time that Keras adds to each."""

import collections
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from keras_optim.interop import keras_internals

#: A step is recorded when this many batches of one shape have come, since recording takes a while.
RECORD_AFTER = 30
_MOST_SHAPES = 8


def is_all_keras(model: keras.Model, compile_arguments: Any) -> bool:
    """Whether a step runs no Python of the user's, which a recording would run only once."""
    layers = keras_internals.all_layers(model)
    parts = [*layers, *keras.tree.flatten(compile_arguments), *model.metrics]
    parts += [each for layer in layers for each in getattr(layer, "operations", ())]
    parts += [weight.regularizer for weight in model.weights]
    # An activation or the function of a `Lambda` is an attribute.
    parts += [value for each in parts for value in getattr(each, "__dict__", {}).values()]
    modules = (str(getattr(each, "__module__", "")) for each in parts if callable(each))
    is_eager = not (model.jit_compile or model.run_eagerly)
    return is_eager and all(
        name.startswith(("keras.src.", "torch.nn.modules.container")) for name in modules
    )


class Replay:
    """Calls `step(batch)`, which is a model's `train_step` or `test_step`, or a recording of it.

    The optimizer is no part of the recording. It gets the gradients afterwards, as in `train_step`.
    """

    def __init__(self, model: keras.Model, step: Callable[[Any], dict[str, Any]]) -> None:
        self._model, self._step = model, step
        self._weights = model.trainable_weights
        self._counts: collections.Counter[Any] = collections.Counter()
        self._recordings: dict[Any, Any] = {}

    def __call__(self, batch: Any) -> dict[str, Any]:
        leaves = keras.tree.flatten(batch)
        key = tuple((getattr(each, "shape", None), getattr(each, "dtype", None)) for each in leaves)
        self._counts[key] += 1
        if self._counts[key] == RECORD_AFTER and len(self._recordings) < _MOST_SHAPES:
            self._recordings[key] = self._record(batch, leaves)
        if not (recording := self._recordings.get(key)):
            return self._step(batch)
        with torch.no_grad():
            logs, gradients = recording(*leaves)
            if gradients:
                self._model.optimizer.apply(list(gradients), self._weights)
        return logs

    def _record(self, batch: Any, leaves: list[Any]) -> Any:
        """None for a step that reads a value in Python, as Keras' seeded noise does."""
        model = self._model

        def step(*leaves: Any) -> Any:
            gradients: list[Any] = []
            with mock.patch.object(
                type(model.optimizer), "apply", lambda _, g, w: gradients.extend(g)
            ):
                return self._step(keras.tree.pack_sequence_as(batch, leaves)), gradients

        # Recording takes a real step, which must leave no trace.
        changing = [*model.non_trainable_variables, *model.metrics_variables]
        before = [(each, each.value.detach().clone()) for each in changing]
        devices = {each.value.device for each in self._weights} - {torch.device("cpu")}
        try:
            with torch.random.fork_rng(devices):
                graph = make_fx(step)(*leaves)
        except RuntimeError:
            return None
        finally:
            for variable, value in before:
                variable.assign(value)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph.forward
