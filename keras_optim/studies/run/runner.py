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
from keras_optim.studies.records.runs import RunReport
from keras_optim.studies.run.fit import TrialRun
from keras_optim.studies.run.models import Models
from keras_optim.studies.run.trainer import Trainer
from keras_optim.tracking.callback import description
from keras_optim.tracking.store.series import Series

#: How often a long run reports.
REPORT_SECONDS = 3.0
#: How many compiled models, and how many variants of the problem, stay in memory.
_KEPT = 8


class Examination(NamedTuple):
    #: A hash of the model, and its first losses on the validation and the training data.
    description: str
    probe: list[float]
    #: The validation metrics that are single numbers, each with its mode if it is known.
    metrics: dict[str, str | None]


class Runner:
    """Trains runs. Its methods are generators, so that a worker can report while it trains."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._arms: dict[str, Arm] = {}
        #: By the values that were tuned in the problem, the one that was used last at the end.
        self._variants = {fingerprint.of({}): _Variant(plan.problem, plan.design.first_seeds)}

    def close(self) -> None:
        self._give_back()
        self._variants.clear()

    def _give_back(self) -> None:
        if self._variants:
            next(reversed(self._variants.values())).models.give_back()

    def _variant(self, changes: dict[str, Any]) -> "_Variant":
        key, last = fingerprint.of(changes), next(reversed(self._variants), None)
        if key != last:
            self._give_back()
            if last and self._variants[last].models.is_large:
                self._variants.clear()
                gc.collect()
            variant = self._variants.pop(key, None)
            self._variants = dict(list(self._variants.items())[1 - _KEPT :])
            seeds = self._plan.design.first_seeds
            self._variants[key] = variant or _Variant(self._plan.problem.changed(changes), seeds)
        return self._variants[key]

    def _prepare(self, name: str, values: dict[str, Any]) -> tuple["_Variant", Arm]:
        if (key := fingerprint.of(name, values)) not in self._arms:
            self._arms[key] = self._plan.arm_with(name, values)
        variant = self._variant(self._plan.problem_values(name, values))
        variant.check(self._arms[key])
        return variant, self._arms[key]

    def examine(self) -> Iterator[Examination]:
        plan = self._plan
        tuned = [plan.problem_values(arm, each) for arm in plan.arms for each in plan.extremes(arm)]
        for changes in {
            repr(each): each for each in tuned if each.keys() - {"batch_size"}
        }.values():
            plan.problem.changed(changes).new_model(0)  # So that a bad value shows at once.
        name = next(iter(plan.arms))
        options = {k: v for k, v in plan.values[name][0].items() if plan.arms[name].has(k)}
        variant, _ = self._prepare(name, options)
        trainer = next(reversed(variant.trainers.values()))
        with blaming(f"A trial step on '{plan.problem.name}'"):
            logs = trainer.spot_check()
            trainer.spot_check(mismatched=True)
            if "test" in variant.models.feeds:
                trainer.spot_check("test")
        modes = keras_internals.metric_modes(trainer.model)
        metrics = {
            key: "min" if key.endswith("loss") else modes.get(key.removeprefix("val_"))
            for key, value in logs.items()
            if np.ndim(value) == 0
        }
        yield Examination(variant.models.description, variant.probe, metrics)

    def find_start(self, name: str) -> Iterator[tuple[str, float]]:
        """A rate of the right size in the optimizer's own units, whatever the loss's scale."""
        if getattr(self._plan.arms[name].classes[-1], "default_learning_rate", None) == 1:
            yield name, 1.0  # It finds the size of its steps by itself, as Prodigy does.
            return
        variant, arm = self._prepare(name, self._plan.values[name][0])
        # Longer runs and larger models do best with smaller steps.
        step_size = (
            0.1 / math.sqrt(arm.updates) / max(1, variant.models.weight_count / 20_000) ** 0.5
        )
        with blaming(f"A trial step of '{name}'"):
            rate = variant.trainer(arm).rate_for(arm, step_size)
        yield name, rate

    def train(
        self, trial: Trial, values: dict[str, Any], judging: Judging, thresholds: list[float]
    ) -> Iterator[RunReport]:
        design = self._plan.design
        design.judging = judging
        series, metrics = Series(), dict[str, float]()
        report, began = RunReport(trial, tags=description.environment()), time.monotonic()
        try:
            variant, arm = self._prepare(trial.arm, values)
            changes = self._plan.problem_values(trial.arm, values)
            changes |= {"batch_size": variant.models.problem.batch_size}
            report.params = _parameters(arm) | {"learning_rate": str(trial.learning_rate)}
            report.params |= {name: str(value) for name, value in changes.items()}
            trainer, initial = variant.start(arm, trial.seed)
            fit = TrialRun(trainer, design, arm, trial, initial, series, thresholds)
            began = reported = time.monotonic()
            for _ in fit.run():
                if time.monotonic() - reported > REPORT_SECONDS:
                    report.points, report.seconds = series.drain(), time.monotonic() - began
                    metrics |= {point.key: point.value for point in report.points}
                    yield report
                    report, reported = RunReport(trial, is_first=False), time.monotonic()
            ending = "stopped" if fit.is_stopped else "finished"
            report.state, report.scores = "diverged" if fit.has_diverged else ending, fit.scores
        except Exception as error:
            report.state, report.error = "failed", summarize(error)
            for each in self._variants.values():
                each.trainers.clear()  # A step that was cut off may have lost its buffers.
        series.close_levels()
        report.points, report.seconds = series.drain(), time.monotonic() - began
        report.metrics = metrics | {point.key: point.value for point in report.points}
        yield report


@functools.lru_cache(_KEPT)
def _parameters(arm: Arm) -> dict[str, str]:
    return description.parameters(arm.optimizer()) | arm.labels


@functools.lru_cache(_KEPT)
def _signature(arm: Arm) -> tuple[type, str]:
    parts = retuning.signature(arm.inner()), arm.loss_scaling, arm.decay_exclusions
    return arm.optimizer_class, repr(parts)


class _Variant:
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
