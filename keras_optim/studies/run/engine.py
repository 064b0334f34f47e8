"""Follows each arm's search, trains what the store still lacks, and stores it as it comes."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_optim.studies.analysis import comparison
from keras_optim.studies.analysis.arms import ArmRuns
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan import pruning, search
from keras_optim.studies.plan.design import Trial
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.records import designs, locks
from keras_optim.studies.records.runs import Record, Records
from keras_optim.studies.run import cluster, identity, pool, workers
from keras_optim.studies.run.pool import Executor, WorkerRequest
from keras_optim.tracking.store.client import Store
from keras_optim.tracking.store.uri import TrackingError

#: Called with the number of runs that are done and the number expected.
ProgressCallback = Callable[[int, int], None]
#: The runs to train. Each has, for every epoch, the score beyond which it is stopped.
WantedRuns = dict[Trial, list[float]]

WRITES_AHEAD = 8
_SAVE_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Machines:
    workers: int = 1
    ray: str | None = None
    gpus_per_run: float | None = None

    @property
    def is_parallel(self) -> bool:
        return self.workers > 1 or self.ray is not None

    def executor(self, plan: Plan) -> contextlib.AbstractContextManager[Executor]:
        if self.ray is not None:
            return cluster.on_ray(plan, self.ray, self.gpus_per_run)
        return workers.local(plan, self.workers) if self.workers > 1 else pool.in_this_process(plan)


def run(
    plan: Plan,
    store: Store,
    experiment_id: str,
    machines: Machines,
    progress: ProgressCallback,
    deadline: float,
) -> Records:
    """`deadline` is on the clock of `time.monotonic`, and may be infinite."""
    records = Records(store, experiment_id, plan.design)
    with machines.executor(plan) as execute:
        identity.describe(plan, execute)
        with locks.held(records):
            identity.identify(plan, designs.of_work(store, experiment_id, plan.design.work))
            records.refresh()
            _Sweep(plan, records, execute, progress, deadline).run(machines.is_parallel)
    return records


class _OutOfTimeError(Exception):
    pass


class _Sweep:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        execute: Executor,
        progress: ProgressCallback,
        deadline: float,
    ) -> None:
        self._plan, self._design, self._records = plan, plan.design, records
        self._execute, self._progress, self._deadline = execute, progress, deadline
        self._searches = {arm: search.SearchState() for arm in plan.arms}
        self._stored: dict[Trial, Record] = {}
        self._curves: dict[Trial, list[float]] = {}
        #: How many of each arm's settings have been looked up in the store.
        self._looked_up = dict.fromkeys(plan.arms, 0)
        self._expected = {arm: plan.runs_of(arm) for arm in plan.arms}
        self._used: set[Trial] = set()
        self._seconds_of_runs: list[float] = []
        self._saved = -math.inf
        # Writes go on beside the next run's training. Ctrl-C lets those that are queued finish.
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._writes: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def run(self, is_parallel: bool) -> None:
        try:
            try:
                self._train_all(is_parallel)
            except _OutOfTimeError:
                self._design.ran_out_of_time = True
            while self._writes:
                self._writes.popleft().result()
            self._design.is_complete = True
        finally:
            self._writer.shutdown()
            # If an error is on its way up already, one from the store must not hide it.
            with contextlib.suppress(*() if self._design.is_complete else (TrackingError,)):
                self._records.abandon()
                if self._used:
                    self._records.save_design()
        if not self._used:
            raise StudyError("The time ran out before any run had ended. Allow more `minutes`.")

    @property
    def _is_timed(self) -> bool:
        return self._deadline < math.inf

    def _train_all(self, is_parallel: bool) -> None:
        design, arms, is_timed = self._design, list(self._design.arms), self._is_timed

        def follow(searches: Iterable[Iterator[WantedRuns]]) -> None:
            # Without a time limit, one process takes arm after arm, so each is compiled once.
            in_step = is_parallel or is_timed
            for requests in search.together(searches) if in_step else itertools.chain(*searches):
                self._train(requests)

        if is_parallel:
            self._find_starts(arms)
        follow(
            itertools.chain(self._tune(a), self._step_sizes(a) if not is_timed else ())
            for a in arms
        )
        while wanted := comparison.seeds_wanted(
            design, {arm: ArmRuns(design, arm, self._stored) for arm in arms}
        ):
            follow(
                self._requests(
                    a, search.add_seeds(self._searches[a], n, not design.listed_rates(a))
                )
                for a, n in wanted.items()
            )
        with contextlib.suppress(_OutOfTimeError):  # The verdict does not need these.
            follow(map(self._step_sizes, arms))

    def _find_starts(self, arms: list[str]) -> None:
        design = self._design
        lacking = (arm for arm in arms if not (design.listed_rates(arm) or design.arms[arm].start))
        for arm, rate in self._execute(
            [WorkerRequest("find_start", (arm,), arm) for arm in lacking]
        ):
            design.arms[arm].start = rate

    def _tune(self, arm: str) -> Iterator[WantedRuns]:
        plan, design, entry, sampler = self._plan, self._design, self._design.arms[arm], None
        self._find_starts([arm])
        if plan.is_sampled(arm):
            from keras_optim.studies.plan.sampling import Sampler  # Optuna is slow to import.

            add = functools.partial(plan.add_setting, arm)
            sampler = Sampler(plan.spaces[arm], plan.values[arm][0], plan.budget, add)
        common = (self._searches[arm], len(entry.settings), design.first_seeds)
        if rates := design.listed_rates(arm):
            extend, is_timed = 0 if entry.own_rates else design.extend, self._is_timed
            yield from self._requests(arm, search.listed(*common, rates, extend, sampler, is_timed))
        else:
            yield from self._requests(arm, search.adaptive(*common, entry.start or 1.0, sampler))
            design.ran_out_of_time |= self._searches[arm].is_hurried
        self._expected[arm] = sum(entry.tried.values())

    def _step_sizes(self, arm: str) -> Iterator[WantedRuns]:
        if (trial := self._design.step_size_trial(arm)).is_brief and trial not in self._used:
            self._expected[arm] += 1
            yield {trial: []}

    def _requests(self, arm: str, candidates: search.Search) -> Iterator[WantedRuns]:
        """The runs that a search asks for, for as long as none fails."""
        entry, state = self._design.arms[arm], self._searches[arm]
        for request in candidates:
            for setting in range(self._looked_up[arm], len(entry.settings)):
                self._stored |= self._records.keep_finished(arm, setting)
            self._looked_up[arm], thresholds = len(entry.settings), self._thresholds(arm)
            self._expected[arm] = max(self._expected[arm], sum((entry.tried | request).values()))
            yield {
                Trial(arm, candidate.rate, seed, candidate.setting): thresholds
                if seeds == 1
                else []
                for candidate, seeds in request.items()
                for seed in range(seeds)
            }
            runs = ArmRuns(self._design, arm, self._stored, only=request)
            if runs.count("failed"):
                return
            state.scores |= runs.scores
            state.learned |= {trial.candidate for trial, r in runs.records.items() if r.has_learned}
            state.stopped, state.is_hurried = entry.stopped, self._is_hurried()

    def _is_hurried(self) -> bool:
        """Whether the time left only suffices to give each arm's best candidate its seeds."""
        # That is its first seeds, and two more runs to spare.
        needed = len(self._design.arms) * (self._design.first_seeds + 2)
        if len(self._seconds_of_runs) < 2:  # The first run's time includes compiling.
            return False
        return (
            time.monotonic() + needed * statistics.median_low(self._seconds_of_runs)
            > self._deadline
        )

    def _curve(self, trial: Trial) -> list[float]:
        if trial not in self._curves:
            judging = self._design.judging
            history = self._records.history(self._stored[trial].run_id, judging.key)
            self._curves[trial] = list(judging.sign * history)
        return self._curves[trial]

    def _thresholds(self, arm: str) -> list[float]:
        """The thresholds for pruning.

        They use only earlier rounds, so the number of workers has no effect.
        """
        plan, state = self._plan, self._searches[arm]
        best = min(sorted(state.scores), key=lambda p: state.score(p, 1), default=None)
        if not plan.prunes or self._design.listed_rates(arm) or best not in state.learned:
            return []
        is_constant = (
            not {"schedule", "warmup"} & plan.spaces[arm].keys() and plan.arms[arm].is_constant
        )
        curve = self._curve(
            Trial(arm, best.rate, 0, best.setting, is_stopped=best in state.stopped)
        )
        return (
            pruning.thresholds(np.array(curve), is_constant)
            if len(curve) == self._design.epochs
            else []
        )

    def _train(self, requests: WantedRuns) -> None:
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self._records.save_design()
            self._saved = time.monotonic()
        calls = []
        for trial, thresholds in requests.items():
            stopped = trial._replace(is_stopped=True)
            if stopped in self._stored and pruning.is_hopeless(self._curve(stopped), thresholds):
                self._count_as_done(stopped)
            elif trial in self._stored:
                self._count_as_done(trial)
            else:
                values = self._plan.values[trial.arm][trial.setting]
                calls.append(
                    WorkerRequest(
                        "train", (trial, values, self._design.judging, thresholds), trial.arm
                    )
                )
        if self._is_timed:  # Every arm gets a seed before any gets the next.
            calls.sort(key=lambda call: call.arguments[0].seed)
        last_end, left = time.monotonic(), len(calls)
        with contextlib.closing(self._execute(calls)) as reports:
            for report in reports if last_end < self._deadline else ():
                self._write(self._records.write, report)
                if report.state != "running":
                    trial = report.trial._replace(is_stopped=report.state == "stopped")
                    self._stored[trial] = Record("", report.state, report.metrics)
                    self._curves[trial] = report.scores
                    self._count_as_done(trial)
                    self._seconds_of_runs.append(time.monotonic() - last_end)
                    last_end, left = time.monotonic(), left - 1
                if time.monotonic() >= self._deadline:
                    break
        for trial in requests:
            self._enter_in_design(trial)
        if left:
            raise _OutOfTimeError

    def _count_as_done(self, trial: Trial) -> None:
        if trial not in self._used and self._stored[trial].run_id:
            self._write(self._records.adopt, self._stored[trial])
        self._used.add(trial)
        self._enter_in_design(trial._replace(is_stopped=False))
        self._progress(len(self._used), max(len(self._used), sum(self._expected.values())))

    def _enter_in_design(self, trial: Trial) -> None:
        """Enter a run in the design once it has ended, and the seeds before it have too."""
        entry, candidate = self._design.arms[trial.arm], trial.candidate
        if trial.is_brief or entry.tried.get(candidate, 0) < trial.seed:
            return
        if trial in self._used:
            entry.stopped.discard(candidate)
        elif trial._replace(is_stopped=True) in self._used:
            entry.stopped.add(candidate)
        else:
            return
        entry.tried[candidate] = max(entry.tried.get(candidate, 0), trial.seed + 1)

    def _write(self, function: Callable[[Any], None], argument: Any) -> None:
        self._writes.append(self._writer.submit(function, argument))
        while self._writes and (self._writes[0].done() or len(self._writes) > WRITES_AHEAD):
            self._writes.popleft().result()
