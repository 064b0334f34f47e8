"""One compiled model, which serves every run whose optimizer has the same signature."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

import keras_optim
from keras_optim.backends.active import backend
from keras_optim.interop import retuning
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.run.feeds import SPOT_CHECK, Chunk
from keras_optim.studies.run.loops.active import Loop
from keras_optim.studies.run.loops.base import BLOCK, Steps, to_numpy
from keras_optim.studies.run.models import Models, state_of

_UNOBSERVED = np.zeros(BLOCK, bool)


class Trainer:
    def __init__(self, models: Models, arm: Arm, seed: int = 0) -> None:
        self.models = models
        self.model = models.built(seed, arm.optimizer())
        self.loop = Loop(self.model, models.problem)
        self.is_ours = isinstance(self.loop.optimizer, keras_optim.Optimizer)
        self._state = state_of(self.model)
        self._fresh = models.snapshots.take(self.model.optimizer.variables)
        self._noise = [each for each in self._state if "seed_generator" in each.path]
        #: The time that the last steps took, each.
        self.pace = math.inf

    def reset(self, arm: Arm, seed: int) -> None:
        if self.is_ours:  # A callback may have left the average in the model.
            self.loop.optimizer.resume_training()
        variables = [*self._state, *self.model.optimizer.variables]
        self.models.snapshots.restore(variables, self.models.start(seed) + self._fresh)
        retuning.retune(self.loop.optimizer, arm.config)
        self.loop.reseed(seed)

    def train(self, chunk: Chunk, observed: np.ndarray, rates: np.ndarray) -> Steps:
        with backend.scalar_scope():
            on_device = keras.ops.convert_to_tensor(rates.astype(self.loop.rate.dtype))
        return chunk.train(self.loop, observed, on_device)

    def evaluate(self, what: str) -> tuple[dict[str, Any], int]:
        """The logs on "validation" or "test", under Keras' prefixes, and the number of rows."""
        logs, rows = self.models.feeds[what].evaluate(self.loop)
        return _named(logs, "val" if what == "validation" else what), rows

    def spot_check(self, what: str = "validation", mismatched: bool = False) -> dict[str, Any]:
        with self.same_noise():
            logs = self.models.feeds[what].spot_check(self.loop, mismatched)
        return {} if logs is None else _named(logs, "val")

    @contextlib.contextmanager
    def same_noise(self) -> Iterator[None]:
        """For a measurement that `fit` doesn't make, and that must not use up any of its noise."""
        before = [variable.numpy() for variable in self._noise]
        yield
        for variable, value in zip(self._noise, before, strict=True):
            variable.assign(value)

    def averaged(self) -> contextlib.AbstractContextManager[Any]:
        """The weights to evaluate with, for an optimizer that trains with others."""
        return self.loop.optimizer.averaged_weights() if self.is_ours else contextlib.nullcontext()

    def _first_steps(self, count: int, rate: float) -> list[float]:
        chunks = itertools.islice(self.models.feeds["train"].first_steps(), count)
        rates = np.full(BLOCK, rate)
        return [float(self.train(chunk, _UNOBSERVED, rates).results[0, 0]) for chunk in chunks]

    def probe(self, arm: Arm) -> list[float]:
        """A few losses of the untrained model, which no optimizer has a say in."""
        self.reset(arm, seed=0)
        return [float(self.spot_check()["val_loss"]), *self._first_steps(2, 0.0)]

    def rate_for(self, arm: Arm, step_size: float) -> float:
        """The power of ten at which the first updates move a weight by about `step_size` each."""
        rate, updates = 1e-3, SPOT_CHECK
        for _ in range(6):
            self.reset(arm, seed=0)
            self._first_steps(updates * self.loop.inspector.batches_per_update, rate)
            moved = self._distance_from_start() / updates
            factor = step_size / moved if 0 < moved < math.inf else 1e6 if moved == 0 else 1e-6
            rate *= factor
            if 0.2 < factor < 1000:  # The steps were neither unstable nor lost in rounding.
                return float(f"1e{round(math.log10(rate))}")
        return 1e-3

    def _distance_from_start(self) -> float:
        total, snapshots = 0.0, self.models.snapshots
        for weight, offset in zip(
            self.model.trainable_variables, self.models.start(0), strict=False
        ):
            now, start = (
                np.asarray(each, "float64")
                for each in (weight.numpy(), snapshots.read(weight, offset))
            )
            with np.errstate(all="ignore"):
                total += float(np.sum((now - start) ** 2))
        return math.sqrt(total / self.models.weight_count)


def _named(logs: dict[str, Any], prefix: str) -> dict[str, Any]:
    if "loss" not in logs:
        raise StudyError(f"The logs of `test_step` must hold 'loss', but hold {list(logs)}.")
    # A metric may give a dict of results.
    parts = (value if isinstance(value, dict) else {name: value} for name, value in logs.items())
    return {
        f"{prefix}_{name}": to_numpy(value)[()] for part in parts for name, value in part.items()
    }
