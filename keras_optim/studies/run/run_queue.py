"""Gets the runs that a search asks for: from the store if it has them, and else by training."""

import collections
import concurrent.futures
import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from keras_optim.studies.plan import pruning
from keras_optim.studies.plan.design import Trial
from keras_optim.studies.records.runs import Record, Records
from keras_optim.studies.run.pool import Executor, WorkerRequest
from keras_optim.tracking.store.uri import TrackingError

#: The runs to train. Each has, for every epoch, the score beyond which it is stopped.
WantedRuns = dict[Trial, list[float]]
#: Called with the number of runs that are done and the number expected.
Progress = Callable[[int, int], None]

WRITES_AHEAD = 8
_SAVE_SECONDS = 30


class OutOfTimeError(Exception):
    pass


class RunQueue:
    def __init__(self, records: Records, execute: Executor, end: float, progress: Progress) -> None:
        self.records, self._design, self.execute = records, records.design, execute
        self._deadline, self._progress = end, progress
        self.done: dict[Trial, Record] = {}
        self._seconds_of_runs: list[float] = []
        self._saved = -math.inf
        # Writes go on beside the next run's training. Ctrl-C lets those that are queued finish.
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._writes: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def close(self) -> None:
        self._writer.shutdown()
        # An error from the store must not hide an exception that is already being raised.
        with contextlib.suppress(*() if self._design.is_complete else (TrackingError,)):
            self.records.abandon()
            if self.done:
                self.records.save_design()

    def has_time_for(self, runs: int) -> bool:
        if len(self._seconds_of_runs) < 2:  # The first run's time includes compiling.
            return True
        needed = runs * statistics.median_low(self._seconds_of_runs)
        return time.monotonic() + needed <= self._deadline

    def get(self, wanted: WantedRuns) -> None:
        """Afterwards every wanted run is in `done`, unless this raises `OutOfTimeError`."""
        design = self._design
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.records.save_design()
            self._saved = time.monotonic()
        lacking = [trial for trial, limits in wanted.items() if not self._reuse(trial, limits)]
        if self._deadline < math.inf:  # Every arm gets a seed before any gets the next.
            lacking.sort(key=lambda trial: trial.seed)
        requests = [
            WorkerRequest("train", (t, design.setting(t).given, design.judging, wanted[t]), t.arm)
            for t in lacking
        ]
        began, left = time.monotonic(), len(requests)
        with contextlib.closing(self.execute(requests)) as reports:
            for report in reports if began < self._deadline else ():
                self._write(self.records.write, report)
                if report.state != "running":
                    record = Record("", report.state, report.metrics, scores=report.scores)
                    self._finish(report.trial, record, left := left - 1)
                if time.monotonic() >= self._deadline:
                    break
        if left:
            raise OutOfTimeError
        # Workers end their runs in bursts, so only the mean tells how long one more run takes.
        self._seconds_of_runs += [(time.monotonic() - began) / len(lacking) for _ in lacking]

    def _reuse(self, trial: Trial, limits: list[float]) -> bool:
        """Use an existing run, if any. A stopped one counts only if `limits` would stop it too."""
        found = [self.done[trial]] if trial in self.done else []
        for record in found + self.records.reusable(trial):
            scores = self.records.scores(record) if record.state == "stopped" else None
            if scores is None or pruning.is_hopeless(scores, limits):
                if record.run_id and record not in found:
                    self._write(self.records.adopt, record)
                self._finish(trial, record, left=0)
                return True
        return False

    def _finish(self, trial: Trial, record: Record, left: int) -> None:
        self.done[trial], entry = record, self._design.arms[trial.arm]
        self._progress(len(self.done), len(self.done) + left)
        # The design lists a run only when the seeds before it have ended too.
        seeds = next(n for n in itertools.count() if trial._replace(seed=n) not in self.done)
        if seeds and not trial.is_brief:
            entry.tried[trial.candidate] = seeds
            is_stopped = self.done[trial._replace(seed=0)].state == "stopped"
            (entry.stopped.add if is_stopped else entry.stopped.discard)(trial.candidate)

    def _write(self, function: Callable[[Any], None], argument: Any) -> None:
        self._writes.append(self._writer.submit(function, argument))
        self.wait_for_writes(WRITES_AHEAD)

    def wait_for_writes(self, leaving: int = 0) -> None:
        while self._writes and (self._writes[0].done() or len(self._writes) > leaving):
            self._writes.popleft().result()
