"""What a worker does: examine the problem, find a starting rate, and train."""

import gc
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_optim.interop import keras_internals
from keras_optim.studies.errors import StudyError, blaming, summarize
from keras_optim.studies.plan import fingerprint, sources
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


class Runner:
    """Trains runs. Its methods are generators, so that a worker can report while it trains."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._arms: dict[str, Arm] = {}
        #: By the hash of the values that were tuned in the problem. The last is in use.
        self._variants = {fingerprint.of({}): _Variant(plan.problem, plan.design.first_seeds)}

    def close(self) -> None:
        if self._variants:
            self._variants.popitem()[1].models.give_back()
        self._variants.clear()

    def _prepare(self, name: str, values: dict[str, Any]) -> tuple["_Variant", Arm]:
        plan, changes = self._plan, self._plan.problem_values(name, values)
        if (key := fingerprint.of(changes)) != (last := next(reversed(self._variants), key)):
            self._variants[last].models.give_back()
            if self._variants[last].models.is_large:
                self._variants.clear()
                gc.collect()
        variant = self._variants.pop(key, None)
        self._variants = dict(list(self._variants.items())[1 - _KEPT :])
        variant = variant or _Variant(plan.problem.changed(changes), plan.design.first_seeds)
        self._variants[key] = variant
        if (key := fingerprint.of(name, values)) not in self._arms:
            self._arms[key] = plan.arm_with(name, values)
        variant.check(self._arms[key])
        return variant, self._arms[key]

    def examine(self) -> Iterator[tuple[str, list[float], dict[str, str | None]]]:
        """The model's hash, its first losses, and the mode of each metric that can be monitored."""
        plan, name = self._plan, next(iter(self._plan.arms))
        tuned = [plan.problem_values(arm, each) for arm in plan.arms for each in plan.extremes(arm)]
        for changes in {repr(x): x for x in tuned if x.keys() - {"batch_size"}}.values():
            plan.problem.changed(changes).new_model(0)  # So that a bad value shows at once.
        first = plan.design.arms[name].settings[0].given
        variant, _ = self._prepare(name, {k: v for k, v in first.items() if plan.arms[name].has(k)})
        trainer = next(reversed(variant.trainers.values()))
        with blaming(f"A trial step on '{plan.problem.name}'"):
            names = [key for key, value in trainer.spot_check().items() if np.ndim(value) == 0]
            trainer.spot_check(mismatched=True)
            if "test" in variant.models.feeds:
                trainer.spot_check("test")
        modes = {f"val_{k}": v for k, v in keras_internals.metric_modes(trainer.model).items()}
        metrics = {key: "min" if key.endswith("loss") else modes.get(key) for key in names}
        yield variant.models.description, variant.probe, metrics

    def find_start(self, name: str) -> Iterator[tuple[str, float]]:
        """The rate at which the search starts, judged by the size of the first updates."""
        if getattr(self._plan.arms[name].classes[-1], "default_learning_rate", None) == 1:
            yield name, 1.0  # It finds the size of its steps by itself, as Prodigy does.
            return
        variant, arm = self._prepare(name, self._plan.design.arms[name].settings[0].given)
        # Longer runs and larger models do best with smaller steps.
        step_size = 0.1 / math.sqrt(arm.updates * max(1, variant.models.weight_count / 20_000))
        with blaming(f"A trial step of '{name}'"):
            rate = variant.trainer(arm).rate_for(arm, step_size)
        yield name, rate

    def train(
        self, trial: Trial, values: dict[str, Any], judging: Judging, limits: list[float]
    ) -> Iterator[RunReport]:
        self._plan.design.judging, series = judging, Series()
        report, began = RunReport(trial, tags=description.environment()), time.monotonic()
        try:
            variant, arm = self._prepare(trial.arm, values)
            own = self._plan.problem_values(trial.arm, values)
            own |= {"learning_rate": trial.learning_rate, "batch_size": variant.problem.batch_size}
            report.params = arm.parameters | {name: str(value) for name, value in own.items()}
            trainer, initial = variant.start(arm, trial.seed)
            fit = TrialRun(trainer, self._plan.design, arm, trial)
            began = reported = time.monotonic()
            for _ in fit.run(series, initial, limits):
                if time.monotonic() - reported > REPORT_SECONDS:
                    yield report.with_points(series.drain(), time.monotonic() - began)
                    report = RunReport(trial, is_first=False, metrics=report.metrics)
                    reported = time.monotonic()
            report.state, report.scores = fit.state, fit.scores
        except Exception as error:
            report.state, report.error = "failed", summarize(error)
            for each in self._variants.values():
                each.trainers.clear()  # A step that failed may have freed its donated buffers.
        series.close_levels()
        yield report.with_points(series.drain(), time.monotonic() - began)


class _Variant:
    """The compiled models of one problem, with one batch size and one call of `build_model`."""

    def __init__(self, problem: Problem, seeds: int) -> None:
        self.problem, self.models = problem, Models(problem, seeds)
        self.trainers: dict[tuple[type, str], Trainer] = {}
        self.probe: list[float] = []
        self._initial: dict[int, dict[str, Any]] = {}
        self._is_repeatable = True

    def trainer(self, arm: Arm, seed: int = 0) -> Trainer:
        if arm.signature not in self.trainers or not self._is_repeatable:
            if self.models.is_large or not self._is_repeatable:
                self.trainers.clear()
            elif len(self.trainers) == _KEPT:
                del self.trainers[next(iter(self.trainers))]
            seed = 0 if self._is_repeatable else seed
            self.trainers[arm.signature] = Trainer(self.models, arm, seed)
        return self.trainers[arm.signature]

    def check(self, arm: Arm) -> None:
        """Take a few steps, so that a mistake shows before the sweep."""
        if self.probe:
            return
        with blaming(f"A trial step on '{self.problem.name}'"):
            first, second = (self.trainer(arm).probe(arm) for _ in range(2))
        if not math.isfinite(first[1]):
            raise StudyError(f"The loss of '{self.problem.name}' is {first[1]} from the start.")
        # If they differ, the model draws noise from outside its variables, so each run rebuilds it.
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
            sources.seed_torch(seed)
        return trainer, self._initial[seed]
