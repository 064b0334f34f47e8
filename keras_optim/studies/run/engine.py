"""Runs a study: tunes each arm, then adds seeds while a comparison is inconclusive."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from keras_optim.studies.analysis import comparison
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan import pruning, search
from keras_optim.studies.plan.design import Trial
from keras_optim.studies.plan.options import Options
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.records import designs, locks
from keras_optim.studies.records.runs import Records
from keras_optim.studies.run import cluster, identity, pool, workers
from keras_optim.studies.run.run_queue import OutOfTimeError, Progress, RunQueue, WantedRuns


def run(plan: Plan, records: Records, options: Options, progress: Progress, end: float) -> None:
    """`end` is the deadline, on the clock of `time.monotonic`. It may be infinite."""
    design, expected = plan.design, plan.runs
    with _executor(plan, options) as execute, contextlib.ExitStack() as stack:
        identity.describe(plan, execute)
        stack.enter_context(locks.held(records))
        identity.identify(plan, designs.of_work(records.store, records.experiment_id, design.work))
        records.refresh()
        runs = RunQueue(records, execute, end, lambda n, to: progress(n, max(to, expected)))
        stack.callback(runs.close)
        _Sweep(plan, runs, options).run()
        runs.wait_for_writes()
        design.is_complete = True
    if not runs.done:
        raise StudyError("The time ran out before any run had ended. Allow more `minutes`.")
    progress(len(runs.done), len(runs.done))


def _executor(plan: Plan, options: Options) -> contextlib.AbstractContextManager[pool.Executor]:
    if options.ray is not None:
        return cluster.on_ray(plan, options.ray, options.gpus_per_run)
    count = options.workers
    return workers.local(plan, count) if count > 1 else pool.in_this_process(plan)


class _Sweep:
    def __init__(self, plan: Plan, runs: RunQueue, options: Options) -> None:
        self._plan, self._design, self._runs, self._options = plan, plan.design, runs, options
        self._is_timed = options.minutes is not None
        self._searches = {arm: search.SearchState(is_timed=self._is_timed) for arm in plan.arms}

    def run(self) -> None:
        design, arms = self._design, list(self._design.arms)
        try:
            self._find_starts(arms if self._options.is_parallel else [])
            self._follow(map(self._tune, arms))
            while wanted := comparison.seeds_wanted(design, self._runs.done):
                self._follow(itertools.starmap(self._add_seeds, wanted.items()))
        except OutOfTimeError:
            design.ran_out_of_time = True
        with contextlib.suppress(OutOfTimeError):  # The verdict does not need these.
            self._follow(map(self._step_sizes, arms))

    def _follow(self, searches: Iterable[Iterator[WantedRuns]]) -> None:
        # One process without a time limit finishes each arm in turn, to compile it only once.
        in_step = self._options.is_parallel or self._is_timed
        for wanted in search.together(searches) if in_step else itertools.chain(*searches):
            self._runs.get(wanted)

    def _find_starts(self, arms: list[str]) -> None:
        design = self._design
        lacking = (arm for arm in arms if not (design.listed_rates(arm) or design.arms[arm].start))
        requests = [pool.WorkerRequest("find_start", (arm,), arm) for arm in lacking]
        for arm, rate in self._runs.execute(requests):
            design.arms[arm].start = rate

    def _tune(self, arm: str) -> Iterator[WantedRuns]:
        design, entry, state = self._design, self._design.arms[arm], self._searches[arm]
        self._find_starts([arm])
        if self._plan.is_sampled(arm):
            from keras_optim.studies.plan.sampling import Sampler  # Optuna is slow to import.

            state.sampler = Sampler(self._plan, arm)
        common = (state, len(entry.settings), design.first_seeds)
        if rates := design.listed_rates(arm):
            extend = 0 if entry.own_rates else design.extend
            yield from self._trials(arm, search.listed(*common, rates, extend))
        else:
            yield from self._trials(arm, search.adaptive(*common, entry.start or 1.0))
            design.ran_out_of_time |= state.is_hurried
        if not self._is_timed:  # Measure now, while the arm is still compiled.
            yield from self._step_sizes(arm)

    def _add_seeds(self, arm: str, seeds: int) -> Iterator[WantedRuns]:
        adds_rates = not self._design.listed_rates(arm)
        return self._trials(arm, search.add_seeds(self._searches[arm], seeds, adds_rates))

    def _step_sizes(self, arm: str) -> Iterator[WantedRuns]:
        if (trial := self._design.step_size_trial(arm)).is_brief:
            yield {trial: []}

    def _trials(self, arm: str, candidates: search.Search) -> Iterator[WantedRuns]:
        """The runs that a search asks for, for as long as none fails."""
        design, state = self._design, self._searches[arm]
        for request in candidates:
            limits = self._pruning_limits(arm)
            yield {
                Trial(arm, candidate.rate, seed, candidate.setting): limits if seeds == 1 else []
                for candidate, seeds in request.items()
                for seed in range(seeds)
            }
            for candidate in request:
                found = [self._runs.done[trial] for trial in design.trials(arm, [candidate])]
                if any(record.state == "failed" for record in found):
                    return
                state.scores[candidate] = np.array([each.score(design.judging) for each in found])
                state.learned |= {candidate for record in found if record.has_learned}
            state.stopped = design.arms[arm].stopped
            # Each arm needs its first seeds at its best rate, and two runs to spare.
            needed = len(design.arms) * (design.first_seeds + 2)
            state.is_hurried = not self._runs.has_time_for(needed)

    def _pruning_limits(self, arm: str) -> list[float]:
        """Each epoch's limit. Only earlier rounds count, so the number of workers has no effect."""
        plan, state = self._plan, self._searches[arm]
        best = min(sorted(state.scores), key=lambda each: state.score(each, 1), default=None)
        if not self._options.prune or self._design.listed_rates(arm) or best not in state.learned:
            return []
        tunes_schedule = {"schedule", "warmup"} & plan.spaces[arm].keys()
        scores = self._runs.records.scores(self._runs.done[Trial(arm, best.rate, 0, best.setting)])
        if len(scores) < self._design.epochs:
            return []
        return pruning.limits(np.array(scores), plan.arms[arm].is_constant and not tunes_schedule)
