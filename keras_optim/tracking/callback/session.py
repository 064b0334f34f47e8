"""Owns the recorder, writer and watchdog of one training run, and closes them however it ends."""

import contextlib
from collections.abc import Mapping
from types import FrameType
from typing import Any

import keras
import mlflow

from keras_optim.tracking.callback import description, packaging
from keras_optim.tracking.callback.activation import Activation
from keras_optim.tracking.callback.checkup import Checkup
from keras_optim.tracking.callback.recorder import Recorder
from keras_optim.tracking.callback.runs import Run
from keras_optim.tracking.callback.watchdog import Watchdog
from keras_optim.tracking.store import mlflow_internals
from keras_optim.tracking.store.writer import Writer

#: How long to keep sending after SIGTERM. A job scheduler follows that with SIGKILL soon after.
TERMINATION_SECONDS = 5.0


class Session:
    def __init__(self, run: Run, params: dict[str, str], fit: FrameType | None = None) -> None:
        self.run = run
        self.at_close = contextlib.ExitStack()
        self.was_terminated = self.is_over = False
        self._logged = set(params)
        self._writer = Writer(run.store, run.run_id)
        self._writer.series.peaks = run.peaks
        self.recorder = Recorder(self._writer.series, self.describe)
        self.recorder.step = run.steps
        self.recorder.prefix = "by_batch/" if run.is_shared else ""
        self._writer.gather = self._settle
        self._checkup = Checkup(run)
        self._writer.observe = self._checkup.take
        self.at_close.callback(self.recorder.release)
        run.fits += 1
        self._writer.write(run.name_params(params), description.environment() | run.tags())
        if run.is_own:
            self.at_close.callback(mlflow_internals.note_last_active, run.run_id)
            if not mlflow.active_run():
                self.at_close.enter_context(Activation(run.store, run.handle))
        self._watchdog = Watchdog(self, fit)

    def describe(self, params: dict[str, str]) -> None:
        if new := {name: value for name, value in params.items() if name not in self._logged}:
            self._logged |= new.keys()
            self._writer.write(self.run.name_params(new))

    def _settle(self) -> None:
        with contextlib.suppress(Exception):  # A step that failed on the device has no results.
            self.recorder.settle()

    def choose_first_step(self, is_resumed: bool) -> None:
        """A resumed fit logs on from its optimizer's step count, a new one from the run's end."""
        run, recorder = self.run, self.recorder
        if is_resumed and (run.offset is not None or not run.steps):
            recorder.step = max(recorder.batches + (run.offset or 0), 0)
            self._writer.series.stored = dict(run.last_steps)
        elif run.steps:
            run.fit_starts += f"{run.steps},"
        self._note_offset()

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        self.recorder.end_epoch(logs)
        self._note_offset()  # It drifts if updates are skipped, or a step takes several.

    def _note_offset(self) -> None:
        with self.recorder.lock:
            offset = self.recorder.step - self.recorder.batches
            if offset != self.run.offset and self.recorder.followed:
                self.run.offset = offset
                self._writer.write(tags=self.run.tags())

    def log_model(self, model: keras.Model) -> str | None:
        self._settle()
        self._writer.write()
        if not self._writer.wait():
            return packaging.give_up(f"{self.run.store.address} is not answering.")
        with Activation(self.run.store, self.run.handle):
            return packaging.log(model, self.run.store)

    def _write_the_end(self, status: str | None, diagnoses: bool = False) -> None:
        with contextlib.suppress(Exception):  # A step that failed may have used up the state.
            self.recorder.finish()
        self._writer.series.close_levels()
        self.run.steps = max(self.run.steps, self.recorder.step)
        tags = self.run.tags()
        if diagnoses:
            self._writer.write()
            tags |= self._checkup.conclude(self.recorder.layer_names())
        self._writer.write(tags=tags, status=status)

    def before_termination(self, is_fatal: bool) -> bool:
        """Store all points. Returns False, for a retry, if the signal interrupted adding one."""
        if not self.recorder.lock.acquire(timeout=0.2):
            return False
        self.recorder.lock.release()
        self.was_terminated = True
        if not self.is_over:
            self._write_the_end("KILLED" if self.run.is_own or is_fatal else None)
        self._writer.flush(TERMINATION_SECONDS)
        return True

    def after_survival(self, was_fatal: bool) -> None:
        if (self.run.is_own or was_fatal) and not self.is_over:
            self._writer.write(status="RUNNING")

    def close(self, status: str) -> None:
        if self.is_over:
            return
        if status == "FINISHED":
            self.run.offset = None
        try:
            self._write_the_end(status if self.run.is_own else None, diagnoses=True)
            self.is_over = True
            self.run.last_steps |= self._writer.series.drained
            is_up = self._writer.close(TERMINATION_SECONDS if self.was_terminated else None)
            if is_up and not self.was_terminated:
                self._checkup.upload()
            if self.run.is_own:
                mlflow_internals.stop_system_metrics(self.run.run_id, wait=is_up)
        finally:
            self.is_over = True
            self.at_close.close()
            self._watchdog.dismiss()
