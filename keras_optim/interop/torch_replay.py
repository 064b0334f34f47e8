"""Replaying the PyTorch operations of a model's step, without the time that Keras adds to each."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from keras.src.backend.torch import random as keras_random
from torch.fx.experimental.proxy_tensor import make_fx

from keras_optim.interop import keras_internals

#: A step is recorded when this many batches of one shape have come, since recording takes a while.
RECORD_AFTER = 30
_MOST_SHAPES = 8
#: Code from these modules does the same operations on every batch of one shape.
_STATIC = ("keras.src.", "keras_optim.problems.", "torch.nn.modules.container")

StepFunction = Callable[[Any], Any]


def is_safe(model: keras.Model, compile_arguments: Any) -> bool:
    """Whether a step runs no Python of the user's, which a recording would run only once."""
    layers = keras_internals.all_layers(model)
    parts = [*layers, *keras.tree.flatten(compile_arguments), *model.metrics]
    parts += [each for layer in layers for each in getattr(layer, "operations", ())]
    parts += [weight.regularizer for weight in model.weights]
    # An activation or the function of a `Lambda` is an attribute.
    parts += [value for each in parts for value in getattr(each, "__dict__", {}).values()]
    modules = (str(getattr(each, "__module__", "")) for each in parts if callable(each))
    is_eager = not (model.jit_compile or model.run_eagerly)
    return is_eager and all(name.startswith(_STATIC) for name in modules)


def steps_of(model: keras.Model, is_replayed: bool) -> tuple[StepFunction, StepFunction]:
    """The model's training and test steps. The logs of a training step are for its batch alone.

    A replayed training step computes no metric but the loss.
    """
    model.make_train_function()
    model.make_test_function()

    def train(batch: Any) -> Any:
        model.reset_metrics()
        return model.train_function([batch])

    def test(batch: Any) -> Any:
        return model.test_function([batch])

    if not is_replayed:
        return train, test
    weights = model.trainable_weights

    @functools.partial(Replay, model)
    def loss_and_gradients(batch: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        loss = keras_internals.loss_of(model, x, y, sample_weight, training=True)
        scaled, tensors = model.optimizer.scale_loss(loss), [each.value for each in weights]
        return loss.detach(), torch.autograd.grad(scaled, tensors, allow_unused=True)

    def replayed_train(batch: Any) -> Any:
        loss, gradients = loss_and_gradients(batch)
        with torch.no_grad():
            model.optimizer.apply(list(gradients), weights)
        return {"loss": loss}

    return replayed_train, Replay(model, test)


class Replay:
    """Calls `step(batch)`, or a recording of it. The step may write any variable but a weight."""

    def __init__(self, model: keras.Model, step: StepFunction) -> None:
        self._model, self._step = model, step
        self._counts: collections.Counter[Any] = collections.Counter()
        self._recordings: dict[Any, Any] = {}

    def __call__(self, batch: Any) -> Any:
        leaves = batch if _is_flat(batch) else keras.tree.flatten(batch)
        key = tuple((getattr(each, "shape", None), getattr(each, "dtype", None)) for each in leaves)
        self._counts[key] += 1
        if self._counts[key] == RECORD_AFTER and len(self._recordings) < _MOST_SHAPES:
            self._recordings[key] = self._record(batch, leaves)
        if not (recording := self._recordings.get(key)):
            return self._step(batch)
        with torch.no_grad():
            return recording(*leaves)

    def _record(self, batch: Any, leaves: list[Any]) -> Any:
        """Trace the step with `make_fx`. None if it reads a tensor's value in Python."""
        model = self._model
        # Recording takes a real step, which must leave no trace.
        changing = [*model.non_trainable_variables, *model.metrics_variables]
        before = [(each, each.value.detach().clone()) for each in changing]
        devices = {each.value.device for each in model.weights} - {torch.device("cpu")}
        try:
            with torch.random.fork_rng(devices), _marked_seeds(changing):
                graph = make_fx(lambda *x: self._step(keras.tree.pack_sequence_as(batch, x)))(
                    *leaves
                )
        except RuntimeError:
            return None
        finally:
            for variable, value in before:
                variable.assign(value)
        _add_generators(graph.graph)
        _drop_idle_operations(graph.graph)
        graph.recompile()
        return graph.forward


# `make_fx` can't trace a generator on PyTorch 2.11, so this no-op marks where Keras seeds one.
torch.library.define("keras_optim::seed", "(Tensor seed) -> ()")
torch.library.impl("keras_optim::seed", "default", lambda seed: None)


@contextlib.contextmanager
def _marked_seeds(variables: list[keras.Variable]) -> Iterator[None]:
    def mark(seed: Any) -> None:
        if not any(getattr(seed, "state", None) is each for each in variables):
            raise RuntimeError("The seed is not part of the model.")
        torch.ops.keras_optim.seed(seed.next())

    original, keras_random.torch_seed_generator = keras_random.torch_seed_generator, mark
    try:
        yield
    finally:
        keras_random.torch_seed_generator = original


def _generator(seed: torch.Tensor) -> torch.Generator:
    """The generator that Keras makes from a seed."""
    return torch.Generator(seed.device).manual_seed(sum(seed.tolist()) & 0xFFFFFFFF)


def _add_generators(graph: torch.fx.Graph) -> None:
    """Turn each mark into a generator, and give that to the next random operation."""
    mark = None
    for node in graph.nodes:
        if node.target is torch.ops.keras_optim.seed.default:
            mark, node.target = node, _generator
        elif mark and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.target, node.kwargs = (
                node.target.overloadpacket,
                {**node.kwargs, "generator": mark},
            )
            mark = None


def _is_flat(batch: Any) -> bool:
    return type(batch) is tuple and all(map(torch.is_tensor, batch))


def _drop_idle_operations(graph: torch.fx.Graph) -> None:
    """Remove what computes nothing or is never used. Each operation costs microseconds."""
    aten = torch.ops.aten
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
