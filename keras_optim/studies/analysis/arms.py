"""What one arm's runs say, before it is compared with any other."""

import collections
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from keras_optim.studies.plan import tuning
from keras_optim.studies.plan.design import Candidate, Design, Trial
from keras_optim.studies.records.runs import Record

MISSING = Record("", "missing", {})


class ArmRuns:
    def __init__(self, design: Design, name: str, stored: Mapping[Trial, Record]) -> None:
        self.name, self.entry = name, design.arms[name]
        self.records = {trial: stored.get(trial, MISSING) for trial in design.trials(name)}
        scores = collections.defaultdict(list)
        for trial, record in self.records.items():
            scores[trial.candidate].append(record.score(design.judging))
        self.scores = {candidate: np.array(each) for candidate, each in scores.items()}
        self.choice = tuning.choose(self.scores)
        self.curve = self.choice and tuning.RateCurve.around(self.choice.best, self.scores)
        #: The chosen candidate, or the first one if each lost a run.
        self.best = self.choice.best if self.choice else min(self.scores, default=Candidate(0, 0))
        self.best_setting = self.entry.settings[self.best.setting]
        #: The runs with the best setting, and their rates.
        self.own = {t: r for t, r in self.records.items() if t.setting == self.best.setting}
        self.rates = sorted({trial.learning_rate for trial in self.own})
        #: The runs that the arm's figures come from: those at its best rate and setting.
        chosen = design.trials(name, [self.best]) if self.choice else []
        self.scored = {trial: self.own[trial] for trial in chosen}
        #: The run that stands for the arm in MLflow.
        self.featured = self.own.get(Trial(name, self.best.rate, 0, self.best.setting), MISSING)
        is_cut_off = len(self.rates) == 1 and not design.listed_rates(name)
        #: Whether a rate beyond those that were tried may be better.
        self.is_on_edge = bool(self.choice and (self.choice.edge or is_cut_off))

    def initial(self, metric: str) -> dict[int, float]:
        """The untrained model's figure for each seed."""
        key = "initial_" + ("val_loss" if metric == "loss" else metric.replace("test_", "val_", 1))
        return {t.seed: r.metrics[key] for t, r in self.records.items() if key in r.metrics}

    def values(self, metric: str) -> np.ndarray:
        key = "epoch_loss" if metric == "loss" else metric
        return np.array([record.value(key) for record in self.scored.values()])

    def mean(self, metric: str) -> float:
        return float(self.values(metric).mean()) if self.choice else math.nan

    def by_rate(self, metric: str) -> pd.DataFrame:
        """Rates by seeds, with the best setting. NaN unless the run finished."""
        seeds = range(max(self.entry.tried.values(), default=0))
        frame = pd.DataFrame(math.nan, self.rates, seeds)
        for trial, record in self.own.items():
            if record.state == "finished":
                frame.loc[trial.learning_rate, trial.seed] = record.value(metric)
        return frame

    def count(self, state: str) -> int:
        return sum(record.state == state for record in self.records.values())
