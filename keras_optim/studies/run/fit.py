"""One run, from its first step to the figures that it is judged by."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_optim.studies.plan import pruning
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.design import Design, Trial
from keras_optim.studies.records.runs import JUDGED
from keras_optim.studies.run.hooks import RunCallbacks
from keras_optim.studies.run.loops.base import BLOCK, Chunk
from keras_optim.studies.run.models import size_of
from keras_optim.studies.run.trainer import Trainer
from keras_optim.tracking import sampling
from keras_optim.tracking.callback import description
from keras_optim.tracking.store.series import Series

#: A run has diverged above these multiples of its starting loss: in mid-run, and at the end.
BLOW_UP, FINAL_BLOW_UP = 1e4, 10.0
#: About how long the steps of one call may take.
CHUNK_SECONDS = 2.0


class TrialRun:
    def __init__(self, trainer: Trainer, design: Design, arm: Arm, trial: Trial) -> None:
        self._trainer, self._design, self._arm, self._trial = trainer, design, arm, trial
        self._inspector, problem = trainer.loop.inspector, trainer.models.problem
        callbacks, per_update = problem.new_callbacks(), self._inspector.batches_per_update
        self._hooks = RunCallbacks(callbacks, trainer.loop, design.epochs, problem.steps_per_epoch)
        self._observed = np.r_[sampling.measured_batches(arm.steps, per_update), [False] * BLOCK]
        brief = min(sampling.EARLY_UPDATES * per_update, arm.steps)
        self._last_step = brief if trial.is_brief else math.inf
        #: The peak rate, until a callback changes it.
        self._rate = trial.learning_rate
        self._step = self._updates = 0
        self._paces: list[float] = []
        self._best: dict[str, Any] = {}
        #: The monitor after each epoch, with the sign that makes lower better.
        self.scores: list[float] = []
        self.state = "finished"

    def run(self, series: Series, initial: dict[str, Any], limits: list[float]) -> Iterator[None]:
        """Yields whenever there is more in the series.

        `initial` holds the untrained model's validation logs, and `limits` those for pruning.
        """
        trainer, logs = self._trainer, dict[str, Any]()
        self._series, self._start_loss = series, float(initial["val_loss"])
        series.add_all({f"initial_{name}": value for name, value in initial.items()}, 0)
        self._call("on_train_begin")
        epochs = trainer.models.feeds["train"].epochs(self._trial.seed, self._chunk_length)
        for epoch, chunks in zip(range(self._design.epochs), epochs, strict=False):
            self._hooks.tally[:] = 0
            self._call("on_epoch_begin", epoch)
            batches: list[tuple[float, int]] = []
            for chunk in chunks:
                batches += self._train(chunk, batch=len(batches))
                if self.state == "diverged" or self._step >= self._last_step:
                    self._call("on_train_end")
                    return
                yield
                if trainer.model.stop_training:
                    break
            logs = self._end_epoch(epoch, *zip(*batches, strict=True))
            if self.state == "finished" and pruning.is_hopeless(self.scores, limits):
                self.state = "stopped"
            if self.state != "finished" or trainer.model.stop_training:
                break
            yield
        if not trainer.is_ours:  # Keras' own give their average only at the end.
            trainer.model.optimizer.finalize_variable_values(trainer.model.trainable_weights)
        with trainer.averaged():
            self._call("on_train_end", logs=logs)
            if self.state != "diverged":
                self._conclude()

    def _chunk_length(self) -> int:
        fitting = 1 if self._hooks.watch_batches else CHUNK_SECONDS / self._trainer.pace
        return max(1, int(min(fitting, BLOCK, self._last_step - self._step)))

    def _call(self, hook: str, *arguments: Any, logs: dict[str, Any] | None = None) -> None:
        """Call the callbacks' hook. If one sets the rate, the rest of the schedule is rescaled."""
        if self._hooks.callbacks:
            factor = float(self._arm.rate_factors.take(self._updates, mode="clip"))
            changed = self._hooks.call(hook, *arguments, logs=logs or {}, rate=self._rate * factor)
            if changed is not None and factor:
                self._rate = changed / factor

    def _train(self, chunk: Chunk, batch: int) -> list[tuple[float, int]]:
        """Takes and logs some steps. Returns each batch's loss and size."""
        if self._hooks.watch_batches:
            self._call("on_train_batch_begin", batch)
        coming, rates = self._updates + np.arange(BLOCK), np.empty(BLOCK)
        rates[coming % BLOCK] = self._rate * self._arm.rate_factors.take(coming, mode="clip")
        place = min(self._step, self._arm.steps)  # A stream's passes may differ in length.
        observed, began = self._observed[place : place + BLOCK], time.perf_counter()
        results, readings, sizes = self._trainer.train(chunk, observed, rates)
        self._trainer.pace = (time.perf_counter() - began) / len(results)
        self._paces += [self._trainer.pace] * len(results)

        for index, (loss, count) in enumerate(results[:, :2].tolist()):
            self._step += 1
            self._series.add("loss", loss, self._step)
            if not math.isfinite(loss):
                self.state = "diverged"
                return []
            # There is no update while accumulating, nor after an overflow.
            if count // self._inspector.batches_per_update > self._updates:
                rate = description.tidy(rates[self._updates % BLOCK])
                self._series.add_level("learning_rate", rate, self._step)
                self._updates += 1
                if observed[index]:
                    self._log_reading(readings[index])
        self._hooks.tally += results[:, 2:].sum(axis=0, dtype="float64")
        if self._hooks.watch_batches:
            self._call("on_train_batch_end", batch, logs=self._hooks.training_logs())
        return list(zip(results[:, 0].tolist(), sizes, strict=True))

    def _log_reading(self, reading: np.ndarray) -> None:
        self._series.add_all(self._inspector.moment_metrics(reading, self._updates), self._step)
        if (squares := self._inspector.squares(reading)) is not None:
            self._series.add("update_norm", norm := math.sqrt(squares[0].sum()), self._step)
            self._series.add_peak("update_norm_peak", norm, self._step)

    def _end_epoch(self, epoch: int, losses: Any, sizes: Any) -> dict[str, Any]:
        judging, epoch_loss = self._design.judging, np.average(losses, weights=sizes)
        training = {"loss": epoch_loss, **self._hooks.training_logs()}
        if epoch == 0:  # Take the higher starting loss, since either may be low by chance.
            self._start_loss = max(self._start_loss, losses[0])
        self._call("on_test_begin")
        with self._trainer.averaged():
            validation, self._rows = self._trainer.evaluate("validation")
            self._call("on_test_end", logs={k[len("val_") :]: v for k, v in validation.items()})
            self._series.add_all(logs := {"epoch_loss": epoch_loss, **validation}, self._step)
            score, loss = judging.sign * float(logs[judging.key]), float(logs["val_loss"])
            if judging.at == "best" and score < np.fmin.reduce([math.inf, *self.scores]):
                self._best = logs | self._closer_look()
            self.scores.append(score)
            factor = FINAL_BLOW_UP if epoch + 1 == self._design.epochs else BLOW_UP
            limit = self._start_loss + (factor - 1) * max(abs(self._start_loss), 1.0)
            if not math.isfinite(loss) or min(losses[-1], loss) > limit:
                self.state = "diverged"
            self._call("on_epoch_end", epoch, logs=training | validation)
        return training | validation

    def _closer_look(self) -> dict[str, Any]:
        """The test figures, and how much lower the loss is than with shuffled targets."""
        trainer, logs = self._trainer, {}
        if mismatched := trainer.spot_check(mismatched=True):
            logs["gain_over_chance"] = mismatched["val_loss"] - trainer.spot_check()["val_loss"]
        if self._design.judging.has_test:
            with trainer.same_noise():
                tested, rows = trainer.evaluate("test")
            logs |= tested | {"rows_in_test": rows}
        return logs

    def _conclude(self) -> None:
        trainer, logs = self._trainer, self._best
        if self._design.judging.at == "last":
            # An average has replaced the weights, or a callback may have restored earlier ones.
            has_average = trainer.loop.optimizer.use_ema and not trainer.is_ours
            is_stale = has_average or self._hooks.callbacks
            logs = (trainer.evaluate("validation")[0] if is_stale else {}) | self._closer_look()
        named = {JUDGED * name.startswith(("val_", "epoch_")) + name: v for name, v in logs.items()}
        state = [each for each in trainer.model.optimizer.variables if each.name != "history"]
        named |= {"rows_in_validation": self._rows, "seconds_per_step": np.median(self._paces)}
        self._series.add_all(named | {"state_bytes": size_of(state)}, self._step)
