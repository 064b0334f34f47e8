"""What a process that trains can be asked to do."""

import functools
import gc
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_optim.interop import keras_internals, retuning
from keras_optim.studies.errors import StudyError, blaming, summarize
from keras_optim.studies.plan import fingerprint
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.design import Judging, Trial
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.records.runs import Piece
from keras_optim.studies.run.fit import Fit
from keras_optim.studies.run.models import Models
from keras_optim.studies.run.trainer import Trainer
from keras_optim.tracking.callback import description
from keras_optim.tracking.store.series import Series

#: How often a long run reports.
PIECE_SECONDS = 3.0
#: How many compiled models, and how many variants of the problem, stay in memory.
_KEPT = 8


class Examination(NamedTuple):
    #: A digest of the model, and its first losses on the validation and the training data.
    description: str
    probe: list[float]
    #: The validation metrics that are single numbers, each with its mode if it is known.
    metrics: dict[str, str | None]


class Runner:
    """Its methods are generators, so that a worker can hand back each piece as it comes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._arms: dict[str, Arm] = {}
        #: By the values that were tuned in the problem, the one that was used last at the end.
        self._benches = {fingerprint.of({}): _Bench(plan.problem, plan.design.first_seeds)}

    def close(self) -> None:
        self._give_back()
        self._benches.clear()

    def _give_back(self) -> None:
        if self._benches:
            next(reversed(self._benches.values())).models.give_back()

    def _bench(self, changes: dict[str, Any]) -> "_Bench":
        key, last = fingerprint.of(changes), next(reversed(self._benches), None)
        if key != last:
            self._give_back()
            if last and self._benches[last].models.is_large:
                self._benches.clear()
                gc.collect()
            bench = self._benches.pop(key, None)
            self._benches = dict(list(self._benches.items())[1 - _KEPT :])
            seeds = self._plan.design.first_seeds
            self._benches[key] = bench or _Bench(self._plan.problem.changed(changes), seeds)
        return self._benches[key]

    def _prepare(self, name: str, values: dict[str, Any]) -> tuple["_Bench", Arm]:
        if (key := fingerprint.of(name, values)) not in self._arms:
            self._arms[key] = self._plan.arm_with(name, values)
        bench = self._bench(self._plan.problem_values(name, values))
        bench.check(self._arms[key])
        return bench, self._arms[key]

    def examine(self) -> Iterator[Examination]:
        plan = self._plan
        tuned = [plan.problem_values(arm, each) for arm in plan.arms for each in plan.extremes(arm)]
        for changes in {
            repr(each): each for each in tuned if each.keys() - {"batch_size"}
        }.values():
            plan.problem.changed(changes).new_model(0)  # So that a bad value shows at once.
        name = next(iter(plan.arms))
        options = {k: v for k, v in plan.values[name][0].items() if plan.arms[name].has(k)}
        bench, _ = self._prepare(name, options)
        trainer = next(reversed(bench.trainers.values()))
        with blaming(f"A trial step on '{plan.problem.name}'"):
            logs = trainer.glance()
            trainer.glance(mismatched=True)
            if "test" in bench.models.feeds:
                trainer.glance("test")
        modes = keras_internals.metric_modes(trainer.model)
        metrics = {
            key: "min" if key.endswith("loss") else modes.get(key.removeprefix("val_"))
            for key, value in logs.items()
            if np.ndim(value) == 0
        }
        yield Examination(bench.models.description, bench.probe, metrics)

    def find_start(self, name: str) -> Iterator[tuple[str, float]]:
        """A rate of the right size in the optimizer's own units, whatever the loss's scale."""
        if getattr(self._plan.arms[name].classes[-1], "default_learning_rate", None) == 1:
            yield name, 1.0  # It finds the size of its steps by itself, as Prodigy does.
            return
        bench, arm = self._prepare(name, self._plan.values[name][0])
        # Longer runs and larger models do best with smaller steps.
        step_size = 0.1 / math.sqrt(arm.updates) / max(1, bench.models.weight_count / 20_000) ** 0.5
        with blaming(f"A trial step of '{name}'"):
            rate = bench.trainer(arm).rate_for(arm, step_size)
        yield name, rate

    def train(
        self, trial: Trial, values: dict[str, Any], judging: Judging, bars: list[float]
    ) -> Iterator[Piece]:
        design = self._plan.design
        design.judging = judging
        series, metrics = Series(), dict[str, float]()
        piece, began = Piece(trial, tags=description.environment()), time.monotonic()
        try:
            bench, arm = self._prepare(trial.arm, values)
            changes = self._plan.problem_values(trial.arm, values)
            changes |= {"batch_size": bench.models.problem.batch_size}
            piece.params = _parameters(arm) | {"learning_rate": str(trial.learning_rate)}
            piece.params |= {name: str(value) for name, value in changes.items()}
            trainer, initial = bench.start(arm, trial.seed)
            fit = Fit(trainer, design, arm, trial, initial, series, bars)
            began = reported = time.monotonic()
            for _ in fit.run():
                if time.monotonic() - reported > PIECE_SECONDS:
                    piece.points, piece.seconds = series.drain(), time.monotonic() - began
                    metrics |= {point.key: point.value for point in piece.points}
                    yield piece
                    piece, reported = Piece(trial, is_first=False), time.monotonic()
            ending = "stopped" if fit.is_stopped else "finished"
            piece.state, piece.scores = "diverged" if fit.has_diverged else ending, fit.scores
        except Exception as error:
            piece.state, piece.error = "failed", summarize(error)
            for each in self._benches.values():
                each.trainers.clear()  # A step that was cut off may have lost its buffers.
        series.close_levels()
        piece.points, piece.seconds = series.drain(), time.monotonic() - began
        piece.metrics = metrics | {point.key: point.value for point in piece.points}
        yield piece


@functools.lru_cache(_KEPT)
def _parameters(arm: Arm) -> dict[str, str]:
    return description.parameters(arm.optimizer()) | arm.labels


@functools.lru_cache(_KEPT)
def _signature(arm: Arm) -> tuple[type, str]:
    parts = retuning.signature(arm.inner()), arm.loss_scaling, arm.decay_exclusions
    return arm.optimizer_class, repr(parts)


class _Bench:
    """The compiled models of one problem, with one batch size and one call of `build_model`."""

    def __init__(self, problem: Problem, seeds: int) -> None:
        self.models = Models(problem, seeds)
        self.trainers: dict[tuple[type, str], Trainer] = {}
        self.probe: list[float] = []
        self._initial: dict[int, dict[str, Any]] = {}
        self._is_repeatable = True

    def trainer(self, arm: Arm, seed: int = 0) -> Trainer:
        if (key := _signature(arm)) not in self.trainers or not self._is_repeatable:
            if self.models.is_large or not self._is_repeatable:
                self.trainers.clear()
            elif len(self.trainers) == _KEPT:
                del self.trainers[next(iter(self.trainers))]
            self.trainers[key] = Trainer(self.models, arm, 0 if self._is_repeatable else seed)
        return self.trainers[key]

    def check(self, arm: Arm) -> None:
        """Take a few steps, so that a mistake shows before the sweep."""
        if self.probe:
            return
        name = self.models.problem.name
        with blaming(f"A trial step on '{name}'"):
            first, second = (self.trainer(arm).probe(arm) for _ in range(2))
        if not math.isfinite(first[1]):
            raise StudyError(f"The loss of '{name}' is {first[1]} from the start.")
        # Randomness that is no variable of the model survives a reset.
        self._is_repeatable = bool(np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True))
        self.probe = first[:2]

    def start(self, arm: Arm, seed: int) -> tuple[Trainer, dict[str, Any]]:
        """A trainer at the start of a run, and the untrained model's validation logs."""
        self.models.start(seed)
        trainer = self.trainer(arm, seed)
        trainer.reset(arm, seed)
        if seed not in self._initial or not self._is_repeatable:
            with trainer.same_noise():
                self._initial[seed] = trainer.evaluate("validation")[0]
            trainer.loop.reseed(seed)
        return trainer, self._initial[seed]
