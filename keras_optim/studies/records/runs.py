"""Stores one MLflow run for each trial. Studies of one set-up share the runs of equal arms."""

import dataclasses
import functools
import getpass
import json
import math
import socket
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from keras_optim.studies.plan.design import Design, Judging, Trial
from keras_optim.studies.records import designs
from keras_optim.tracking.store.batch import Batch, cut
from keras_optim.tracking.store.client import Store

#: The IDs of the studies that use a run.
STUDY_TAG = "study"
#: A prefix for the metric that counts, where that is not the run's last value.
JUDGED = "judged_"
_SETUP_TAG = "keras_optim.setup"
_TRIAL_TAG = "keras_optim.trial"
_MACHINE_TAG = "keras_optim.machine"
_BRIEF = "brief:"
#: These states end as FINISHED in MLflow, and are told apart by a tag and by the name.
_MARKED = ("diverged", "stopped")
_MOST_STUDIES = 36  # As many IDs as fit a tag on Azure.


@dataclasses.dataclass
class RunReport:
    """What a run has logged since its last report. A short run reports only once."""

    trial: Trial
    points: list[Any] = dataclasses.field(default_factory=list)
    #: "running", and in the last report "finished", "stopped", "diverged" or "failed".
    state: str = "running"
    is_first: bool = True
    params: dict[str, str] = dataclasses.field(default_factory=dict)
    tags: dict[str, str] = dataclasses.field(default_factory=dict)
    #: How long it has trained.
    seconds: float = 0.0
    #: Each metric's latest value.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    #: In the last report: the monitor after each epoch, with the sign that makes lower better.
    scores: list[float] = dataclasses.field(default_factory=list)
    error: str | None = None

    def with_points(self, points: list[Any], seconds: float) -> "RunReport":
        self.metrics = self.metrics | {point.key: point.value for point in points}
        return dataclasses.replace(self, points=points, seconds=seconds)


class Record(NamedTuple):
    """A trial as it is read back."""

    run_id: str
    #: "finished", "stopped", "diverged", "failed", or "partial" if it has not ended.
    state: str
    metrics: Mapping[str, float]
    params: Mapping[str, str] = {}
    tags: Mapping[str, str] = {}
    #: `RunReport.scores`, if this process has just trained the run.
    scores: list[float] | None = None

    def value(self, metric: str) -> float:
        """The metric's value that counts, or NaN if the run diverged or failed."""
        if self.state not in ("finished", "stopped"):
            return math.nan
        return self.metrics.get(JUDGED + metric, self.metrics.get(metric, math.nan))

    def score(self, judging: Judging) -> float:
        """Lower is better. The loss breaks the ties of a metric such as accuracy."""
        tie = 0.0 if judging.key.endswith("loss") else 1e-9 * math.atan(self.value("val_loss"))
        return judging.sign * self.value(judging.key) + tie

    @property
    def improvement(self) -> float:
        return self.metrics.get("initial_val_loss", math.nan) - self.value("val_loss")

    @property
    def has_learned(self) -> bool:
        """Whether it does clearly better than untrained, and than chance where that is known."""
        gain = self.metrics.get("gain_over_chance", math.inf)
        return self.improvement > 0.01 * abs(self.value("val_loss")) < gain


def _machine() -> str:
    return f"{zlib.crc32(f'{getpass.getuser()}@{socket.gethostname()}'.encode()):08x}"


class Records:
    """One study in one store."""

    def __init__(self, store: Store, experiment_id: str, design: Design) -> None:
        self.store, self.experiment_id, self.design = store, experiment_id, design
        #: The runs that are still training, each with its ID and its start.
        self._open: dict[Trial, tuple[str, int]] = {}
        #: The stored runs by their setting's key, their rate and their seed, the newest first.
        self._stored: dict[tuple[str, float, int], list[Record]] = {}
        self.history = functools.cache(lambda *key: pd.Series(store.history(*key), dtype=float))

    @classmethod
    def find(cls, store: Store, experiment: str | None, study: str | None) -> "Records":
        return cls(store, *designs.find(store, experiment, study))

    @property
    def query(self) -> str:
        """MLflow's filter for the study's runs."""
        return f"tags.{STUDY_TAG} LIKE '%{self.design.study}%'"

    def save_design(self) -> None:
        designs.save(self.store, self.experiment_id, self.design)

    def write(self, report: RunReport) -> None:
        design, trial, has_ended = self.design, report.trial, report.state != "running"
        name = f"{report.state}: " * (report.state in _MARKED) + design.name_of(trial)
        tags = {state: str(report.state == state).lower() for state in _MARKED}
        tags |= {"error": report.error[: self.store.limits.characters]} if report.error else {}
        if report.is_first:
            if trial in self._open:  # Its worker died, and it has started again.
                self._delete(self._open[trial][0])
            start = round(1000 * (time.time() - report.seconds))
            tags |= report.tags | {STUDY_TAG: design.study, _SETUP_TAG: design.setup}
            tags |= {_MACHINE_TAG: _machine(), _TRIAL_TAG: json.dumps(self._key(trial))}
            self._open[trial] = self.store.create_run(self.experiment_id, name, tags, start), start
            params = {"arm": trial.arm, "seed": trial.seed, "problem": design.problem}
            params, tags = report.params | params | {"epochs": design.epochs}, {}
        else:
            params, tags = {}, tags | {"mlflow.runName": name} if has_ended else {}
        run_id, start = self._open[trial]
        for batch in cut(self.store.limits, run_id, report.points, params, tags):
            self.store.send(batch, retry=True)
        if has_ended:
            end = ("FAILED" if report.error else "FINISHED", start + round(1000 * report.seconds))
            self.store.send(Batch(run_id, end=end), retry=True)
            del self._open[trial]

    def _key(self, trial: Trial) -> tuple[str, float, int]:
        key = _BRIEF * trial.is_brief + self.design.setting(trial).key
        return key, trial.learning_rate, trial.seed

    def abandon(self) -> None:
        """Mark the runs that were training when the study stopped."""
        for run_id, _ in self._open.values():
            self.store.send(Batch(run_id, end=("KILLED", round(1000 * time.time()))))

    def refresh(self) -> None:
        setup, self._stored = self.design.setup, {}
        query = f"tags.`{_SETUP_TAG}` = '{setup}'" if setup else self.query
        for run in self.store.search(self.store.client.search_runs, [self.experiment_id], query):
            data, status = run.data, run.info.status
            state = next((each for each in _MARKED if data.tags.get(each) == "true"), "finished")
            state = {"FINISHED": state, "FAILED": "failed"}.get(status, "partial")
            record = Record(run.info.run_id, state, data.metrics, data.params, data.tags)
            self._stored.setdefault(tuple(json.loads(data.tags[_TRIAL_TAG])), []).append(record)

    def read(self) -> dict[Trial, Record]:
        """This study's runs. Where it stopped a run early, another study's full run is ignored."""
        self.refresh()
        design, found = self.design, {}
        for arm, entry in design.arms.items():
            if not design.setup:
                ended = (key for key, runs in self._stored.items() if runs[0].state != "partial")
                designs.list_format_1(design, arm, {rate for name, rate, _ in ended if name == arm})
            for trial in (*design.trials(arm), design.step_size_trial(arm)):
                is_stopped = trial.candidate in entry.stopped
                for record in self._stored.get(self._key(trial), ()):
                    if record.state != "partial" and (record.state == "stopped") == is_stopped:
                        found[trial] = record
        return found

    def reusable(self, trial: Trial) -> list[Record]:
        """The trial's complete runs. Deletes its failed runs, and this machine's partial ones."""
        records = self._stored.pop(key := self._key(trial), [])
        for record in records:
            is_ours = record.tags.get(_MACHINE_TAG) == _machine()
            if record.state == "failed" or (record.state == "partial" and is_ours):
                self._delete(record.run_id)
        self._stored[key] = [each for each in records if each.state not in ("failed", "partial")]
        # A stopped run comes first, so that a resumed study uses the runs that it used before.
        return sorted(self._stored[key], key=lambda each: each.state == "stopped")[::-1]

    def _delete(self, run_id: str) -> None:
        with self.store.guarded():
            self.store.client.delete_run(run_id)

    def adopt(self, record: Record) -> None:
        """Let this study's links find a run that another study trained."""
        if (study := self.design.study) not in (users := record.tags[STUDY_TAG].split()):
            self.tag(record.run_id, {STUDY_TAG: " ".join([*users, study][-_MOST_STUDIES:])})

    def tag(self, run_id: str, tags: Mapping[str, str]) -> None:
        for batch in cut(self.store.limits, run_id, tags=tags):
            self.store.send(batch, retry=True)

    def scores(self, record: Record) -> list[float]:
        """A run's `RunReport.scores`, also if it was trained earlier."""
        judging = self.design.judging
        return record.scores or list(judging.sign * self.history(record.run_id, judging.key))
