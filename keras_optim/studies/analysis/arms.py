"""What one arm's runs say, before it is compared with any other."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_optim.studies.plan import tuning
from keras_optim.studies.plan.design import Candidate, Design, Trial
from keras_optim.studies.records.runs import Record

MISSING = Record("", "missing", {})


class ArmRuns:
    def __init__(
        self, design: Design, name: str, stored: Mapping[Trial, Record], only: Any = None
    ) -> None:
        """`only` holds the candidates to look at, if not all of them are needed."""
        self.name = name
        self.entry = design.arms[name]
        trials = (each for each in design.trials(name) if only is None or each.candidate in only)
        self.records = {trial: stored.get(trial, MISSING) for trial in trials}
        scores = collections.defaultdict(list)
        for trial, record in self.records.items():
            scores[trial.candidate].append(record.score(design.judging))
        self.scores = {candidate: np.array(each) for candidate, each in scores.items()}
        self.choice = tuning.choose(self.scores)
        self.setting = self.choice.best.setting if self.choice else 0
        #: The rates that were tried with the best setting.
        self.rates = sorted(
            candidate.rate for candidate in self.scores if candidate.setting == self.setting
        )

        is_cut_off = len(self.rates) == 1 and not design.listed_rates(name)
        #: Whether a rate beyond those that were tried may be better.
        self.is_on_edge = bool(self.choice and (self.choice.edge or is_cut_off))

    def trial(self, candidate: Candidate, seed: int) -> Trial:
        return Trial(
            self.name,
            candidate.rate,
            seed,
            candidate.setting,
            False,
            candidate in self.entry.stopped,
        )

    def at(self, candidate: Candidate, seed: int) -> Record:
        return self.records.get(self.trial(candidate, seed), MISSING)

    @functools.cached_property
    def scored(self) -> dict[Trial, Record]:
        """The runs that the arm's figures come from: those at its best rate and setting."""
        return {
            t: r for t, r in self.records.items() if self.choice and t.candidate == self.choice.best
        }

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
        candidates = [Candidate(self.setting, rate) for rate in self.rates]
        seeds = range(max(self.entry.tried.values(), default=0))
        runs = [[self.at(candidate, seed) for seed in seeds] for candidate in candidates]
        rows = [[r.value(metric) if r.state == "finished" else None for r in row] for row in runs]
        return pd.DataFrame(rows, self.rates, seeds, dtype=float)

    @functools.cached_property
    def curve(self) -> tuning.RateCurve | None:
        return self.choice and tuning.RateCurve.around(self.choice.best, self.scores)

    @property
    def featured(self) -> Record:
        """The first seed's run at the best rate, or else at the lowest."""
        candidate = self.choice.best if self.choice else min(self.scores, default=Candidate(0, 0))
        return self.at(candidate, 0)

    def count(self, state: str) -> int:
        return sum(record.state == state for record in self.records.values())
