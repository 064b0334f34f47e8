"""A problem's models, each seed's starting weights, and the feeds that suit the model."""

import gc
import weakref

import keras
import numpy as np

from keras_optim.interop import keras_internals
from keras_optim.studies.errors import StudyError, blaming
from keras_optim.studies.plan import fingerprint
from keras_optim.studies.plan.problem import Problem, preprocess_of
from keras_optim.studies.run import feeds
from keras_optim.studies.run.snapshots import Snapshot, Snapshots

#: Of a model with more bytes than this, no two are alive at once.
LARGE = 32 * 2**20


def state_of(model: keras.Model) -> list[keras.Variable]:
    return [*model.trainable_variables, *model.non_trainable_variables]


def size_of(variables: list[keras.Variable]) -> int:
    return sum(int(np.prod(each.shape)) * np.dtype(each.dtype).itemsize for each in variables)


class Models:
    def __init__(self, problem: Problem, seeds: int) -> None:
        self.problem, self.snapshots = problem, Snapshots()
        self._starts: dict[int, Snapshot] = {}
        self._last: weakref.ref[keras.Model] | None = None

        model = problem.new_model(0)
        if model.compiled:  # Build again, to refuse a `build_model` that always returns one model.
            self._last, model = weakref.ref(model), None
            gc.collect()
            model = self._new(0)
        arguments = problem.compile_arguments(model)
        self.feeds = {
            what: feeds.of(source, preprocess_of(model), {"train": problem.class_weight}.get(what))
            for what, source in problem.sources.items()
        }
        self._build(model, 0, None)
        self._given = [weakref.ref(variable) for variable in state_of(model)]
        self.description = fingerprint.of_model(model, arguments)
        self.is_large = size_of(state_of(model)) > LARGE
        self.weight_count = sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)
        del model
        for seed in range(seeds if self.is_large else 0):
            self.start(seed)

    def _new(self, seed: int) -> keras.Model:
        model = self.problem.new_model(seed)
        if self._last is not None and self._last() is model:
            raise StudyError("`build_model` must return a new model on every call.")
        return model

    def _build(self, model: keras.Model, seed: int, optimizer: keras.Optimizer | None) -> None:
        name, self._last = self.problem.name, weakref.ref(model)
        with blaming(f"Building '{name}' for its data and loss"):
            model.compile(optimizer=optimizer, **self.problem.compile_arguments(model))
            keras_internals.build_for(model, self.feeds["train"].first_batch())
        if not model.trainable_weights:
            raise StudyError(f"The model of '{name}' has no trainable weights.")
        if seed not in self._starts:
            self._starts[seed] = self.snapshots.take(state_of(model))

    def built(self, seed: int, optimizer: keras.Optimizer | None = None) -> keras.Model:
        if self.is_large:
            gc.collect()  # A model is full of reference cycles.
        self.give_back()
        self._build(model := self._new(seed), seed, optimizer)
        return model

    def start(self, seed: int) -> Snapshot:
        if seed not in self._starts:
            self.built(seed)
        return self._starts[seed]

    def give_back(self) -> None:
        """Undo all training of the layers that `build_model` shares, such as a backbone."""
        self.snapshots.restore([each() for each in self._given], self._starts[0])
