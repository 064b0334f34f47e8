"""Trains the runs of a study through one compiled step, reset in between."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from keras_optim.backends import base_loop
from keras_optim.backends.active import Loop, backend
from keras_optim.core import reuse, stock
from keras_optim.core.inspection import Inspector
from keras_optim.studies import data
from keras_optim.studies.arms import Arm
from keras_optim.studies.design import Trial
from keras_optim.studies.errors import StudyError, blaming, summarize
from keras_optim.studies.plan import Plan
from keras_optim.studies.records import Outcome
from keras_optim.tracking import description, diagnostics
from keras_optim.tracking.series import Series

#: How many times its first loss a run may have after any epoch, and after the last.
BLOW_UP, FINAL_BLOW_UP = 1e4, 10.0
_TRAINERS_KEPT = 4


class Runner:
    """Runs trials of one plan. Each process has its own."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.train = base_loop.to_device(plan.problem.train)
        self.validation = base_loop.to_device(plan.problem.validation)
        self._starts: dict[int, list[np.ndarray]] = {}
        self._trainers: dict[str, _Trainer] = {}
        self._is_repeatable: bool | None = None

    def check(self) -> None:
        """Take a few steps, so that a mistake in the problem shows before the sweep."""
        with blaming(f"A trial step on '{self.plan.problem.name}'"):
            trainer = self._trainer(next(iter(self.plan.arms.values())))
            first, second = (trainer.probe() for _ in range(2))
        if not np.isfinite(first[0]):
            raise StudyError(
                f"The loss of '{self.plan.problem.name}' is {first[0]} from the start."
            )
        # Randomness that is no variable of the model survives a reset.
        self._is_repeatable = bool(np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True))

    def start(self, seed: int) -> list[np.ndarray]:
        if seed not in self._starts:
            model = self.plan.problem.model_for(seed)
            self._starts[seed] = [variable.numpy() for variable in _state_of(model)]
        return self._starts[seed]

    def _trainer(self, arm: Arm) -> "_Trainer":
        inner = stock.unwrap(arm.optimizer())[0]
        key = repr((type(inner), reuse.signature(inner), arm.loss_scaling, arm.decay_exclusions))
        if key not in self._trainers:
            if len(self._trainers) == _TRAINERS_KEPT:
                del self._trainers[next(iter(self._trainers))]
            self._trainers[key] = _Trainer(self, arm, seed=0)
        return self._trainers[key]

    def run(self, trial: Trial) -> Outcome:
        arm, problem = self.plan.arms[trial.arm], self.plan.problem
        outcome = Outcome(trial, Series(), tags=description.environment())
        try:
            outcome.params = description.parameters(arm.optimizer(trial.learning_rate)) | arm.labels
            outcome.params |= {"batch_size": str(problem.batch_size)}
            if self._is_repeatable is None:
                self.check()
            if self._is_repeatable:
                trainer = self._trainer(arm)
                trainer.reset(arm, trial.seed)
            else:
                trainer = _Trainer(self, arm, trial.seed)
            outcome.diverged = trainer.fit(
                arm.shape * trial.learning_rate, trial.seed, outcome.series
            )
        except Exception as error:
            outcome.error = summarize(error)
        return outcome


def _state_of(model: keras.Model) -> list[Any]:
    return [*model.trainable_variables, *model.non_trainable_variables]


@dataclasses.dataclass
class _Progress:
    series: Series
    rates: np.ndarray
    rates_on_device: Any
    step: int = 0
    next_measured: int = 1


class _Trainer:
    """One compiled model, which serves every arm with the same signature."""

    def __init__(self, runner: Runner, arm: Arm, seed: int) -> None:
        self._runner = runner
        self._problem = runner.plan.problem
        self._arm = arm
        self.model = self._problem.model_for(seed, arm.optimizer())
        [self._optimizer] = stock.unwrap(self.model.optimizer)
        self._fresh = [variable.numpy() for variable in self.model.optimizer.variables]
        self._inspector = Inspector.of(self._optimizer)
        control = base_loop.RateControl(
            stock.rate_source(self._optimizer),
            self._inspector.counter,
            self._inspector.batches_per_update,
        )
        self._loop = Loop(self.model, control)
        rows = np.arange(data.row_count(self._problem.validation), dtype="int32")
        self._validation_batches = data.cut(rows, self._problem.batch_size)

    def reset(self, arm: Arm, seed: int) -> None:
        variables = [*_state_of(self.model), *self.model.optimizer.variables]
        for variable, value in zip(variables, self._runner.start(seed) + self._fresh, strict=True):
            variable.assign(value.copy())  # JAX may adopt the array, and then write into it.
        reuse.retune(self._optimizer, arm.config)
        self._loop.reseed(seed)

    def _progress(self, series: Series, rates: np.ndarray) -> _Progress:
        variable = stock.rate_source(self._optimizer)
        with backend.scalar_scope():
            return _Progress(series, rates, keras.ops.convert_to_tensor(rates, variable.dtype))

    def probe(self) -> list[float]:
        self.reset(self._arm, seed=0)
        progress = self._progress(Series(), self._arm.shape * 1e-6)
        batches = self._batches(seed=0, epoch=0)[0]
        losses = [self._train(batches, range(1), progress)[0] for _ in range(2)]
        return [*losses, self._validate()["val_loss"]]

    def _batches(self, seed: int, epoch: int) -> list[np.ndarray]:
        order = data.shuffled(data.row_count(self._problem.train), seed, epoch)
        return data.cut(order, self._problem.batch_size)

    def _train(self, batches: np.ndarray, span: range, progress: _Progress) -> np.ndarray:
        return self._loop.train(self._runner.train, batches, span, progress.rates_on_device)

    def _validate(self) -> dict[str, Any]:
        logs = self._loop.evaluate(self._runner.validation, self._validation_batches)
        return {f"val_{name}": value for name, value in logs.items()}

    def fit(self, rates: np.ndarray, seed: int, series: Series) -> bool:
        """Train and log, and say whether the run diverged."""
        progress, epochs = self._progress(series, rates), self._runner.plan.design.epochs
        series.add("initial_val_loss", self._initial_validation_loss(), 0)
        first_loss = None
        for epoch in range(epochs):
            losses, sizes = [], []
            for batches in self._batches(seed, epoch):
                losses += self._train_and_log(batches, progress)
                sizes += [batches.shape[1]] * len(batches)
            if not np.isfinite(losses).all():
                return True
            logs = {"epoch_loss": np.average(losses, weights=sizes), **self._validate()}
            series.add_all(logs, progress.step)
            first_loss = losses[0] if first_loss is None else first_loss
            factor = FINAL_BLOW_UP if epoch == epochs - 1 else BLOW_UP
            limit = first_loss + (factor - 1) * max(abs(first_loss), 1.0)
            if not math.isfinite(logs["val_loss"]) or min(losses[-1], logs["val_loss"]) > limit:
                return True
        return False

    def _initial_validation_loss(self) -> float:
        """Measured without using up any of the noise that training would draw."""
        fixed = [(variable, variable.numpy()) for variable in self.model.non_trainable_variables]
        loss = self._validate()["val_loss"]
        for variable, value in fixed:
            variable.assign(value)
        return float(loss)

    def _train_and_log(self, batches: np.ndarray, progress: _Progress) -> list[float]:
        """Runs long stretches in one call, and stops only around the updates that are measured."""
        inspector, series, losses = self._inspector, progress.series, list[float]()
        per_update = inspector.batches_per_update
        while (done := len(losses)) < len(batches):
            remaining = progress.next_measured * per_update - progress.step
            snapshot = inspector.snapshot(self.model.trainable_weights) if remaining == 1 else None
            stretch = remaining if inspector.replays or remaining == 1 else remaining - 1
            span = range(done, min(len(batches), done + stretch))
            before = inspector.updates()
            for loss in self._train(batches, span, progress).tolist():
                progress.step += 1
                losses.append(loss)
                series.add("loss", loss, progress.step)
                if not math.isfinite(loss):
                    return losses
                if progress.step % per_update == 0:
                    rate = description.tidy(progress.rates[progress.step // per_update - 1])
                    series.add_level("learning_rate", rate, progress.step)
            if len(span) == remaining:
                if inspector.updates() != before:  # Loss scaling may have skipped it.
                    diagnostics.record(
                        series, [("", inspector.measure(snapshot, rate))], progress.step
                    )
                progress.next_measured = diagnostics.next_measured(progress.next_measured)
        return losses
