"""The logger's bookkeeping for one optimizer, including the updates that are not yet logged."""

import functools
import warnings
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_optim.backends.base import Variable
from keras_optim.interop.inspection import Inspector, Snapshot
from keras_optim.step import history
from keras_optim.tracking import sampling
from keras_optim.tracking.callback import description
from keras_optim.tracking.callback.structure import Candidate
from keras_optim.tracking.callback.updates import UpdateLog
from keras_optim.tracking.store.series import Series

#: If an optimizer makes no update for this many steps, stop copying weights to measure its updates.
_MOST_IDLE_STEPS = 100


class Followed:
    """One optimizer that is logged. Its counts are those after the last step that was read.

    Args:
        suffix: Is appended to its metrics' names, to tell several optimizers apart.
        prefix: Is prepended to `learning_rate`, if MLflow's own callback logs that name too.
    """

    def __init__(
        self,
        optimizer: keras.Optimizer,
        suffix: str,
        candidate: Candidate,
        series: Series,
        prefix: str,
    ) -> None:
        self.inspector = Inspector.of(optimizer)
        self.engine = self.inspector.engine
        self.suffix = suffix
        self.params = description.parameters(candidate.optimizer, suffix=candidate.suffix)
        self._series = series
        self._rate_name: Callable[[str], str] = lambda group: (
            f"{prefix}learning_rate{group}{suffix}"
        )
        self.batches = int(self.inspector.counter.numpy())
        state = self.engine and self.engine.state
        self.serial = int(state.measured_updates.numpy()) if state else 0
        self.idle_steps = 0 if candidate.is_certain else _MOST_IDLE_STEPS - 1
        self.updates = self.last_updates = self.measured_step = 0
        self.snapshot: Snapshot = {}
        self._next_measured = 1
        self._rate = self._peak = 0.0
        #: For each update whose measurements are still on the device: its serial number, its step,
        #: and how many updates had finished before it.
        self.unread: list[tuple[int, int, int]] = []

    @functools.cached_property
    def log(self) -> UpdateLog:
        return UpdateLog(self.inspector, self._series, self.suffix, self._rate_name)

    def counters(self) -> dict[str, Variable]:
        """The variables whose values `advance` needs after each step."""
        engine, named = self.engine, {"batches": self.inspector.counter}
        if engine:
            named["serial"] = engine.built_stepper().state.measured_updates
        is_measured = engine and not engine.has_unwatched_trace
        if not is_measured and (rate := self.inspector.rate_variable()) is not None:
            named["rate"] = rate
        return named

    def updates_after(self, more_batches: int) -> int:
        per_update = self.inspector.batches_per_update
        return (self.batches + more_batches) // per_update - self.batches // per_update

    def is_due(self, batches: int) -> bool:
        """Whether an update whose moments are measured may come within this many batches."""
        if self.updates + batches < self._next_measured:
            return False
        coming = self.updates_after(batches)
        is_at_work = coming > 0 and self.idle_steps < _MOST_IDLE_STEPS
        return is_at_work and self.updates + coming >= self._next_measured

    def advance(self, values: dict[str, float], step: int, ran: int) -> None:
        """Count the updates in the `ran` batches that ended at `step`.

        `values` holds what the variables from `counters` were after those batches.
        """
        batches, per_update = (
            int(values["batches"]) - self.batches,
            self.inspector.batches_per_update,
        )
        self.last_updates = max(self.updates_after(batches), 0)
        self.batches += batches
        self.updates += self.last_updates
        self.idle_steps = 0 if batches else self.idle_steps + 1
        serial = int(values.get("serial", 0))
        if (measured := serial - self.serial) > 0:
            # Several updates within one batch share its step.
            spacing = per_update if measured * per_update < ran + per_update else 0
            last = step - self.batches % per_update * (ran > 1)
            finished = self.batches // per_update - 1
            self.unread += [
                ((serial - back) % history.SERIALS, last - back * spacing, max(finished - back, 0))
                for back in reversed(range(min(measured, 10_000)))
            ]
        elif self.last_updates and not measured and ("rate" in values or not self.engine):
            self._rate = (
                values["rate"] if "rate" in values else self.inspector.scheduled_rate(self.batches)
            )
            self._series.add_level(self._rate_name(""), description.tidy(self._rate), step)
            if self.engine and self.updates == self.last_updates:
                warnings.warn(
                    "The training step was compiled before the logger watched it, so its norms "
                    "can't be logged. Call it for the first time within `track`, or within `fit`.",
                    stacklevel=2,
                )
        self.serial = serial

    def read_history(self, rows: np.ndarray) -> Iterator[tuple[int, float, float]]:
        """Log the unread updates. Yields the step, and the squared norms of gradient and change."""
        assert self.engine is not None
        by_serial = history.measurements(self.engine.built_stepper().tracer, rows)
        unread, self.unread, has_gap = self.unread, [], False
        for index, (serial, step, finished) in enumerate(unread):
            update = by_serial.get(serial)
            if update is None or (index + 1 < len(unread) and unread[index + 1][1] == step):
                has_gap = True
                continue
            self.log.add(update, step, finished)
            if has_gap and update.peak > self._peak:
                self._series.add_peak("update_norm_peak", update.peak**0.5, step)
            self._peak, has_gap = update.peak, False
            yield step, update.totals[0], update.totals[1] if update.is_accepted else 0.0

    def measure(self, step: int) -> float | None:
        """Log the sampled metrics. For a Keras optimizer, returns the update's squared L2 norm."""
        self._next_measured = sampling.next_measured(self.updates)
        before = self.snapshot if self.last_updates == 1 else {}
        reading = np.asarray(
            keras.ops.convert_to_numpy(self.inspector.read_compiled(before, self._rate))
        )
        updates = self.batches // self.inspector.batches_per_update
        for name, value in self.inspector.moment_metrics(reading, updates).items():
            self._series.add(name + self.suffix, value, step)
        if self.engine or (squares := self.inspector.squares(reading)) is None:
            return None
        self.measured_step = step
        self.log.add_sample(squares, step, self.updates)
        return float(squares[0].sum())
