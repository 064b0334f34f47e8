"""A flat run for each trial. Studies of one set-up share the runs of the arms that they share."""

import collections
import dataclasses
import getpass
import json
import math
import socket
import time
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from keras_optim.studies.plan.design import Candidate, Design, Judging, Trial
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
    #: In the last report: each metric's last value.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    #: In the last report: the monitor after each epoch, with the sign that makes lower better.
    scores: list[float] = dataclasses.field(default_factory=list)
    error: str | None = None


class Record(NamedTuple):
    """A trial as it is read back."""

    run_id: str
    #: "finished", "stopped", "diverged", "failed", or "partial" if it has not ended.
    state: str
    metrics: Mapping[str, float]
    error: str | None = None
    params: Mapping[str, str] = {}
    tags: Mapping[str, str] = {}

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
    def has_learned(self) -> bool:
        """Whether it does clearly better than untrained, and than chance where that is known."""
        loss = self.value("val_loss")
        improvement = self.metrics.get("initial_val_loss", math.nan) - loss
        gain = self.metrics.get("gain_over_chance", math.inf)
        return improvement > 0.01 * abs(loss) < gain


def _machine() -> str:
    return f"{zlib.crc32(f'{getpass.getuser()}@{socket.gethostname()}'.encode()):08x}"


class Records:
    """One study in one store."""

    def __init__(self, store: Store, experiment_id: str, design: Design) -> None:
        self.store = store
        self.experiment_id = experiment_id
        self.design = design
        #: The runs that are still training, each with its ID and its start.
        self._open: dict[Trial, tuple[str, int]] = {}
        #: The stored runs by their setting's key, each as a trial of no arm.
        self._by_key: dict[str, list[tuple[Trial, Record]]] = collections.defaultdict(list)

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
        trial, has_ended = report.trial, report.state != "running"
        name = f"{report.state}: " * (report.state in _MARKED) + self.design.name_of(trial)
        tags = {state: str(report.state == state).lower() for state in _MARKED}
        tags |= {"error": report.error[: self.store.limits.characters]} if report.error else {}
        if report.is_first:
            if trial in self._open:  # Its worker died, and it has started again.
                self._delete(self._open[trial][0])
            start = round(1000 * (time.time() - report.seconds))
            tags |= report.tags | self._identity(trial)
            self._open[trial] = self.store.create_run(self.experiment_id, name, tags, start), start
            params, tags = report.params | self._own_params(trial), {}
        else:
            params, tags = {}, tags | {"mlflow.runName": name} if has_ended else {}
        run_id, start = self._open[trial]
        for batch in cut(self.store.limits, run_id, report.points, params, tags):
            self.store.send(batch, retry=True)
        if has_ended:
            end = ("FAILED" if report.error else "FINISHED", start + round(1000 * report.seconds))
            self.store.send(Batch(run_id, end=end), retry=True)
            del self._open[trial]

    def _identity(self, trial: Trial) -> dict[str, str]:
        key = _BRIEF * trial.is_brief + self.design.arms[trial.arm].settings[trial.setting].key
        return {
            STUDY_TAG: self.design.study,
            _SETUP_TAG: self.design.setup,
            _MACHINE_TAG: _machine(),
            _TRIAL_TAG: json.dumps([key, trial.learning_rate, trial.seed]),
        }

    def _own_params(self, trial: Trial) -> dict[str, Any]:
        problem, epochs = self.design.problem, self.design.epochs
        return {"arm": trial.arm, "seed": trial.seed, "problem": problem, "epochs": epochs}

    def abandon(self) -> None:
        """Mark the runs that were training when the study stopped."""
        for run_id, _ in self._open.values():
            for batch in cut(self.store.limits, run_id, status="KILLED"):
                self.store.send(batch)
        self._open.clear()

    def refresh(self) -> None:
        design = self.design
        query = f"tags.`{_SETUP_TAG}` = '{design.setup}'" if design.setup else self.query
        with self.store.guarded():
            runs = list(designs.pages(self.store.client.search_runs, [self.experiment_id], query))
        self._by_key.clear()
        for run in runs:
            data = run.data
            key, rate, seed = json.loads(data.tags[_TRIAL_TAG])
            state = {"FINISHED": "finished", "FAILED": "failed"}.get(run.info.status, "partial")
            if state == "finished":
                state = next((each for each in _MARKED if data.tags.get(each) == "true"), state)
            is_brief = bool(design.setup) and key.startswith(_BRIEF)
            trial = Trial("", rate, seed, 0, is_brief, state == "stopped")
            parts = (data.metrics, data.tags.get("error"), data.params, data.tags)
            record = Record(run.info.run_id, state, *parts)
            self._by_key[key[len(_BRIEF) * is_brief :]].append((trial, record))

    def _of(self, arm: str, setting: int) -> list[tuple[Trial, Record]]:
        """The stored runs of one of an arm's settings, the newest first."""
        found = self._by_key[self.design.arms[arm].settings[setting].key]
        return [(trial._replace(arm=arm, setting=setting), record) for trial, record in found]

    def read(self) -> dict[Trial, Record]:
        self.refresh()
        stored = {
            trial: record
            for arm, entry in self.design.arms.items()
            for setting in range(len(entry.settings))
            for trial, record in self._of(arm, setting)
            if record.state != "partial"
        }
        if not self.design.setup:
            self._list_what_was_tried(stored)
        return stored

    def _list_what_was_tried(self, stored: Iterable[Trial]) -> None:
        """Format 1 has every seed at the listed rates, and at those that extend them."""
        design = self.design
        for arm, entry in design.arms.items():
            found = sorted({trial.learning_rate for trial in stored if trial.arm == arm})
            lower = [rate for rate in reversed(found) if rate < design.learning_rates[0]]
            higher = [rate for rate in found if rate > design.learning_rates[-1]]
            rates = [*lower[: design.extend], *design.learning_rates, *higher[: design.extend]]
            entry.tried = {Candidate(0, rate): design.seeds for rate in rates}

    def keep_finished(self, arm: str, setting: int) -> dict[Trial, Record]:
        """Delete the runs that have to be trained again. Another machine's may be alive."""
        kept = {}
        for trial, record in self._of(arm, setting):
            if record.state not in ("failed", "partial"):
                kept[trial] = record
            elif record.state == "failed" or record.tags.get(_MACHINE_TAG) == _machine():
                self._delete(record.run_id)
        return kept

    def _delete(self, run_id: str) -> None:
        with self.store.guarded():
            self.store.client.delete_run(run_id)

    def adopt(self, record: Record) -> None:
        """Let this study's links find a run that another study trained."""
        if self.design.study not in (users := record.tags[STUDY_TAG].split()):
            self.tag(
                record.run_id, {STUDY_TAG: " ".join([*users, self.design.study][-_MOST_STUDIES:])}
            )

    def tag(self, run_id: str, tags: Mapping[str, str]) -> None:
        for batch in cut(self.store.limits, run_id, tags=tags):
            self.store.send(batch, retry=True)

    def history(self, run_id: str, key: str) -> pd.Series:
        with self.store.guarded():
            points = self.store.client.get_metric_history(run_id, key)
        return pd.Series({point.step: point.value for point in points}, dtype=float).sort_index()
