"""Turns training steps into points, for `fit` and for hand-written loops."""

import collections
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.interop import keras_internals
from keras_optim.state.state import HISTORY_LENGTH
from keras_optim.tracking.callback import backends, description
from keras_optim.tracking.callback.backends import Later, Values
from keras_optim.tracking.callback.followed import Followed
from keras_optim.tracking.callback.structure import Candidate
from keras_optim.tracking.store.series import Series

#: An optimizer's history buffer is read once it has this many unread rows, or after these seconds.
_MOST_UNREAD, _LONGEST_WAIT = HISTORY_LENGTH * 5 // 8, 0.25


class StepReport(NamedTuple):
    #: Computes the losses, from the values that `variables` had after the step.
    losses: Callable[[list[float]], Mapping[str, float]]
    variables: Sequence[Variable] = ()
    #: Gives the number of batches that ran, from the largest rise in an optimizer's counter.
    batches: Callable[[int], int] = lambda counted: 1


class _Pending(NamedTuple):
    report: StepReport
    #: The optimizers whose counters come first in `numbers`, with those counters' names.
    counted: list[tuple[Followed, list[str]]]
    numbers: Later


class Recorder:
    """Collects each step's losses and optimizer metrics, and adds them to a `Series`.

    A point's step is the number of batches done, so the first batch is step 1. On JAX, a step's
    values are read only after the next step has started, so that the device never waits.
    """

    def __init__(self, series: Series, describe: Callable[[dict[str, str]], None]) -> None:
        self.step = 0
        #: Put before the names that Keras' logs use, if something else writes those to the run.
        self.prefix = ""
        #: Held while adding points, since the writer's thread also logs steps that are pending.
        self.lock = threading.Lock()
        self.followed: list[Followed] = []
        self._series = series
        self._describe = describe
        self._counted: list[tuple[Followed, list[str]]] = []
        self._variables: Sequence[Variable] = ()
        self._capture = backends.watch([])
        self._values = Values()
        self._pending: collections.deque[_Pending] = collections.deque()
        self._due: list[Followed] = []
        self._batches_ahead = 1
        self._read_at = time.monotonic()
        self._loss_names: set[str] = set()

    def follow(self, candidates: Sequence[Candidate]) -> None:
        """Start logging these optimizers. Ours compute their norms from now until `release`."""
        for candidate in candidates:
            inner = keras_internals.unwrap(candidate.optimizer)
            for optimizer, suffix in zip(inner, description.suffixes(inner), strict=True):
                each = Followed(
                    optimizer, candidate.suffix + suffix, candidate, self._series, self.prefix
                )
                self.followed.append(each)
                if each.engine:
                    each.engine.add_watcher()
                if candidate.is_certain:
                    self._describe(each.params)

    def release(self) -> None:
        self._values = Values()
        for each in self.followed:
            if each.engine:
                each.engine.remove_watcher()

    def recount(self, values: Values) -> None:
        """Correct the step counts, if a stateless loop's state differs from the variables'."""
        for each in self.followed:
            counts = {
                name: int(values.of(x)) for name, x in each.counters().items() if name != "rate"
            }
            if not 0 <= counts["batches"] - each.batches <= 1:
                each.batches, each.snapshot = counts["batches"] - 1, {}
            each.serial = max(each.serial, counts.get("serial", 0) - 1)

    @property
    def batches(self) -> int:
        """The most batches that one of the optimizers has counted in its life."""
        return max((each.batches for each in self.followed), default=0)

    @property
    def has_updated(self) -> bool:
        return any(each.updates for each in self.followed)

    def layer_names(self) -> list[str]:
        """The layers' names, as they appear in the metrics' names after the first slash."""
        active = (each for each in self.followed if each.updates)
        return [name + each.suffix for each in active for name in each.log.layers.names]

    def prepare(self, values: Values, weights: Callable[[], list[Variable]], batches: int) -> None:
        """Call this before a step of up to `batches` batches."""
        self._due, self._batches_ahead = [], batches
        if any(each.is_due(batches * (1 + len(self._pending))) for each in self.followed):
            self.settle()
            self._due = [each for each in self.followed if each.is_due(batches)]
        for each in self._due:
            if batches == 1 and not each.engine:
                with values.scope():
                    each.snapshot = each.inspector.snapshot(weights())

    def record(self, values: Values, report: StepReport) -> None:
        """Call this after a step."""
        # An optimizer may be built by its first update.
        if len(self._counted) < len(self.followed) or report.variables is not self._variables:
            self._watch(report.variables)
        self._values = values
        self._pending.append(_Pending(report, self._counted, self._capture(values)))
        self.settle(keep=int(backends.RUNS_AHEAD and not self._due))
        sampled = {}
        if due := [each for each in self._due if each.last_updates]:
            with values.scope():
                sampled = {each: each.measure(self.step) for each in due}
        for each in self._due:
            each.snapshot = {}
            each.idle_steps += not each.inspector.optimizer.built
        unread = max((len(each.unread) for each in self.followed), default=0)
        is_full = unread + self._batches_ahead * (1 + len(self._pending)) > _MOST_UNREAD
        if changes := [each for each in sampled.values() if each is not None]:
            self._read_histories(sum(changes))
        elif is_full or (unread and time.monotonic() > self._read_at + _LONGEST_WAIT):
            self._read_histories()

    def _watch(self, variables: Sequence[Variable]) -> None:
        built = [each for each in self.followed if each.inspector.optimizer.built]
        if len(built) != len(self._counted) or variables is not self._variables:
            counters = [each.counters() for each in built]
            self._counted = [(each, list(own)) for each, own in zip(built, counters, strict=True)]
            self._capture = backends.watch(
                [*(x for own in counters for x in own.values()), *variables]
            )
            self._variables = variables

    def record_losses(self, losses: Mapping[str, float]) -> None:
        """Log the losses of a step that did not go through the model's `train_function`."""
        self._pending.append(_Pending(StepReport(lambda _: losses), [], list))
        self.settle()

    def settle(self, keep: int = 0) -> None:
        """Read the pending steps' values from the device and log them, except the last `keep`."""
        waiting = list(self._pending)
        for pending in waiting[: len(waiting) - keep]:
            numbers = pending.numbers()  # This is where it waits, so the lock is free meanwhile.
            with self.lock:
                if self._pending and self._pending[0] is pending:
                    self._pending.popleft()
                    self._add(pending, numbers)

    def _add(self, pending: _Pending, numbers: list[float]) -> None:
        rest = iter(numbers)
        counts = [(each, dict(zip(names, rest, strict=False))) for each, names in pending.counted]
        most = max([int(own["batches"]) - each.batches for each, own in counts], default=0)
        ran = pending.report.batches(most)
        self.step += ran
        for each, own in counts:
            each.advance(own, self.step, ran)
            if each.last_updates and each.updates == each.last_updates:
                self._describe(each.params)
        for name, loss in pending.report.losses(list(rest)).items():
            self._loss_names.add(name)
            self._series.add(self.prefix + name, loss, self.step)

    def _read_histories(self, sampled_change: float | None = None) -> None:
        """Log the norms that wait in our optimizers' history buffers.

        `sampled_change` is the squared norm of what Keras' own optimizers changed in this step.
        """
        self.settle()
        self._read_at = time.monotonic()
        histories = {
            each: backend.view(self._values.of(each.engine.state.history))
            for each in self.followed
            if each.unread and each.engine and each.engine.state
        }
        with self.lock:
            gradients: dict[int, float] = collections.defaultdict(float)
            changes: dict[int, float] = collections.defaultdict(float)
            for each, rows in histories.items():
                for step, gradient, change in each.read_history(rows):
                    gradients[step] += gradient
                    changes[step] += change
            active = [each for each in self.followed if each.updates]
            if not all(each.engine for each in active):
                is_sampled, gradients = sampled_change is not None, {}
                changes = (
                    {self.step: changes[self.step] + (sampled_change or 0)} if is_sampled else {}
                )
            self._add_totals(gradients, changes, all(each.suffix for each in active))

    def _add_totals(
        self, gradients: dict[int, float], changes: dict[int, float], are_named: bool
    ) -> None:
        """Log the norms summed over all optimizers, unless one logs them without a suffix."""
        for step, change in sorted(changes.items()):
            self._series.add_peak("update_norm_peak", math.sqrt(change), step)
            if are_named:
                self._series.add("update_norm", math.sqrt(change), step)
        for step, gradient in sorted(gradients.items()) if are_named else ():
            self._series.add("gradient_norm", math.sqrt(gradient), step)

    def finish(self) -> None:
        """Log all that is still on the device."""
        self._read_histories()
        with self.lock:
            for each in self.followed:
                if each.updates:
                    each.log.finish()

    def check_weights(self) -> None:
        """Log a NaN if a weight isn't finite. Sampling a Keras optimizer may have missed that."""
        self.settle()
        for each in self.followed:
            if each.updates and not each.engine and each.measured_step < self.step:
                flags = [keras.ops.all(keras.ops.isfinite(x)) for x in each.inspector.weights]
                if not all(flags):
                    self._series.add("update_norm", math.nan, self.step)
                    return

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        self._read_histories()
        taken = {"loss", "learning_rate", *self._loss_names}
        named = {f"epoch_{k}" if k in taken else f"{self.prefix}{k}": v for k, v in logs.items()}
        self._series.add_all(named, self.step)
