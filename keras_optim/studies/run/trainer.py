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
from keras_optim.studies.plan import data, sources
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.run.feeds import SPOT_CHECK
from keras_optim.studies.run.loops.active import Loop
from keras_optim.studies.run.loops.base import BLOCK, Chunk, Steps
from keras_optim.studies.run.models import Models, state_of


class Trainer:
    def __init__(self, models: Models, arm: Arm, seed: int = 0) -> None:
        self.models, self.model = models, models.built(seed, arm.optimizer())
        self.loop = Loop(self.model, models.problem)
        self.is_ours = isinstance(self.loop.optimizer, keras_optim.Optimizer)
        self._state = state_of(self.model)
        self._fresh = models.snapshots.take(self.model.optimizer.variables)
        #: The seconds that each of the latest steps took.
        self.pace = math.inf

    def reset(self, arm: Arm, seed: int) -> None:
        if self.is_ours:  # A callback may have left the average in the model.
            self.loop.optimizer.resume_training()
        variables = [*self._state, *self.model.optimizer.variables]
        self.models.snapshots.restore(variables, self.models.start(seed) + self._fresh)
        retuning.retune(self.loop.optimizer, arm.config)
        sources.seed_torch(seed)

    def train(self, chunk: Chunk, observed: np.ndarray, rates: np.ndarray) -> Steps:
        with backend.scalar_scope():
            on_device = keras.ops.convert_to_tensor(rates.astype(self.loop.rate.dtype))
        return self.loop.train(chunk, observed, on_device)

    def evaluate(self, what: str) -> tuple[dict[str, Any], int]:
        """The logs on "validation" or "test", under Keras' prefixes, and the number of rows."""
        logs, rows = self.loop.test(self.models.feeds[what].everything())
        return _named(logs, "val" if what == "validation" else what), rows

    def spot_check(self, what: str = "validation", mismatched: bool = False) -> dict[str, Any]:
        """The logs on a few batches. `mismatched` gives each row another's target, if any."""
        with self.same_noise():
            batches = self.models.feeds[what].sample(mismatched)
            return _named(self.loop.test(batches)[0], "val") if batches else {}

    @contextlib.contextmanager
    def same_noise(self) -> Iterator[None]:
        """Restores the random seeds after a measurement that `fit` would not have made."""
        before = [(each, each.numpy()) for each in self._state if "seed_generator" in each.path]
        yield
        for variable, value in before:
            variable.assign(value)

    def averaged(self) -> contextlib.AbstractContextManager[Any]:
        """Swaps in the weights to evaluate with, if the optimizer trains with others."""
        return self.loop.optimizer.averaged_weights() if self.is_ours else contextlib.nullcontext()

    def _first_steps(self, count: int, rate: float) -> list[float]:
        chunks = itertools.islice(self.models.feeds["train"].first_steps(), count)
        unobserved, rates = np.zeros(BLOCK, bool), np.full(BLOCK, rate)
        return [float(self.train(chunk, unobserved, rates).results[0, 0]) for chunk in chunks]

    def probe(self, arm: Arm) -> list[float]:
        """A few losses of the untrained model. They don't depend on the optimizer."""
        self.reset(arm, seed=0)
        return [float(self.spot_check()["val_loss"]), *self._first_steps(2, 0.0)]

    def rate_for(self, arm: Arm, step_size: float) -> float:
        """The power of ten at which the first updates move a weight by about `step_size` each."""
        rate, models = 1e-3, self.models
        for _ in range(6):
            self.reset(arm, seed=0)
            self._first_steps(SPOT_CHECK * self.loop.inspector.batches_per_update, rate)
            squares = models.snapshots.distance(self.model.trainable_variables, models.start(0))
            moved = math.sqrt(squares / models.weight_count) / SPOT_CHECK
            factor = step_size / moved if 0 < moved < math.inf else 1e6 if moved == 0 else 1e-6
            rate *= factor
            if 0.2 < factor < 1000:  # The steps were neither unstable nor lost in rounding.
                return float(f"1e{round(math.log10(rate))}")
        return 1e-3


def _named(logs: dict[str, Any], prefix: str) -> dict[str, Any]:
    if "loss" not in logs:
        raise StudyError(f"The logs of `test_step` must hold 'loss', but hold {list(logs)}.")
    # A metric may give a dict of results.
    parts = (value if isinstance(value, dict) else {name: value} for name, value in logs.items())
    return {f"{prefix}_{k}": data.to_numpy(v)[()] for part in parts for k, v in part.items()}
