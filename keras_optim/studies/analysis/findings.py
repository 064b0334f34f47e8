"""A study's findings, computed from the store alone."""

import functools
import math
import shlex
from typing import Any

import numpy as np
import pandas as pd

from keras_optim.studies.analysis import advice, collapse, comparison, importance, verdict
from keras_optim.studies.analysis.arms import ArmRuns
from keras_optim.studies.analysis.statistics import Interval, estimate, working_range
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan.design import RATE, Trial, rate_text
from keras_optim.studies.records.runs import Records

_LAST_COLUMNS = ["difference", "difference_low", "difference_high", "outcome", "margin", "seeds"]
_LAST_COLUMNS += ["seeds_needed", "steps_to_target", "seconds_to_target", "seconds_per_step"]
_LAST_COLUMNS += ["state_bytes", "lowest_working_rate", "highest_working_rate", "runs", "stopped"]
_LAST_COLUMNS += ["diverged", "collapsed", "failed"]


class Findings:
    """`table` has a row for each arm, `runs` one for each run, and `verdict` is the finding."""

    def __init__(self, records: Records, target: Any = None, margin: float | None = None) -> None:
        self.records, self.judging = records, records.design.judging
        self.design = design = records.design
        if isinstance(target, str) and target not in design.arms:
            raise StudyError(f"The target '{target}' is no number, nor one of {list(design.arms)}.")
        self._stored = records.read()
        self._target = design.judging.target if target is None else target
        self._margin = design.judging.margin if margin is None else margin
        self.arms = {name: ArmRuns(design, name, self._stored) for name in design.arms}
        self.choices = {name: arm.choice for name, arm in self.arms.items()}
        #: Each arm's learning rates, with its best setting.
        self.grids = {name: arm.rates for name, arm in self.arms.items()}
        self._ranked = [arm for arm in self.arms.values() if arm.choice]
        self._ranked.sort(key=lambda arm: self.judging.sign * arm.mean(self.judging.monitor))
        self._trained, self.collapsed = collapse.outcomes(list(self.arms.values()), self._ranked)

    @functools.cached_property
    def losses(self) -> dict[str, np.ndarray]:
        """Each arm's final validation losses, its `grids` by seeds. NaN unless the run finished."""
        return {name: arm.by_rate("val_loss").to_numpy() for name, arm in self.arms.items()}

    @functools.cached_property
    def metrics(self) -> list[str]:
        """The validation and test metrics that are single numbers."""
        names = {name for arm in self._ranked for name in arm.featured.metrics if "/" not in name}
        found = sorted(name for name in names if name.startswith(("val_", "test_")))
        first = ["val_loss", self.judging.monitor, self.judging.reported]
        return list(dict.fromkeys([*first, *sorted(found, key=lambda name: name[0] == "t")]))

    @functools.cached_property
    def runs(self) -> pd.DataFrame:
        rows, keys = [], [key for key in ("epoch_loss", *self.metrics) if key != "loss"]
        for name, arm in self.arms.items():
            brief = [t for t in [self.design.step_size_trial(name)] if t in self._stored]
            for trial, record in (arm.records | {t: self._stored[t] for t in brief}).items():
                row = {"arm": name, "learning_rate": trial.learning_rate, "seed": trial.seed}
                row |= {"setting": self.design.setting(trial).label}
                row |= {"state": "first steps" if trial.is_brief else record.state}
                row |= {"collapsed": trial in self.collapsed} | {k: record.value(k) for k in keys}
                row |= {"update_norm_peak": record.metrics.get("update_norm_peak")}
                row |= {"run_id": record.run_id or None, "error": record.tags.get("error")}
                rows.append(row)
        return pd.DataFrame(rows, columns=None if rows else ["arm", "state", "collapsed"])

    def history(self, trial: Trial, metric: str) -> pd.Series:
        """The values of a metric by step, in the run of one `trial`."""
        return self.records.history(self._stored[trial].run_id, metric)

    def curves(self, arm: str, metric: str = "val_loss", rate: float | None = None) -> pd.DataFrame:
        """Steps by seeds: at `rate`, or else at the arm's best rate."""
        runs = self.arms[arm]
        trials = runs.scored if rate is None else [t for t in runs.own if t.learning_rate == rate]
        return pd.DataFrame({t.seed: self.history(t, metric) for t in trials if t in self._stored})

    def first_steps(self, arm: str, metric: str) -> pd.Series:
        """A metric over the first steps, in a run at a rate that all arms of the group share."""
        trial = self.design.step_size_trial(arm)
        return self.history(trial, metric) if trial in self._stored else pd.Series(dtype=float)

    def step_size_runs(self) -> dict[str, str]:
        trials = map(self.design.step_size_trial, self.arms)
        return {trial.arm: self._stored[trial].run_id for trial in trials if trial in self._stored}

    def featured_runs(self) -> dict[str, str]:
        """For each arm, the ID of its first seed's run at its best rate, or else at its lowest."""
        return {name: arm.featured.run_id for name, arm in self.arms.items() if arm.featured.run_id}

    @property
    def failures(self) -> dict[str, str]:
        """The error of each run that failed, by the run's name."""
        failed = ((t, record) for t, record in self._stored.items() if record.state == "failed")
        return {self.design.name_of(t): str(record.tags.get("error")) for t, record in failed}

    def lost_rates(self, arm: str) -> dict[float, str]:
        """The rates where a run with the arm's best setting "diverged", "failed" or "collapsed"."""
        own = self.arms[arm].own.items()
        lost = {t.learning_rate: r.state for t, r in own if r.state in ("diverged", "failed")}
        return {t.learning_rate: "collapsed" for t, _ in own if t in self.collapsed} | lost

    def fails_where_trains(self, arm: str, other: str) -> list[float]:
        """The rates at which a run of `arm` was lost, among those over which `other` trains."""
        trained = (trial.learning_rate for trial in self._trained & self.arms[other].own.keys())
        safe = [rate for rate in trained if rate < min(self.lost_rates(other), default=math.inf)]
        return sorted(r for r in self.lost_rates(arm) if safe and min(safe) <= r <= max(safe))

    def initial(self, metric: str) -> float:
        """The untrained model's figure, averaged over seeds."""
        by_seed = {k: v for arm in self.arms.values() for k, v in arm.initial(metric).items()}
        return float(pd.Series(by_seed, dtype=float).sort_index().mean())

    @property
    def initial_loss(self) -> float:
        return self.initial("val_loss")

    def _compare(self, arm: str, other: str, count: int | None = None) -> comparison.Comparison:
        pair = self.arms[arm], self.arms[other]
        return comparison.compare(self.design, *pair, self._margin, count)

    def difference(self, arm: str, reference: str, comparisons: int = 1) -> Interval:
        """One arm's figure minus another's, with an interval that allows for `comparisons` such."""
        return self._compare(arm, reference, comparisons).difference

    @functools.cached_property
    def importance(self) -> pd.DataFrame:
        """For each arm and tuned option: its `effect` on the monitor, and whether it `mattered`.

        It did if the effect exceeds both 1% of the arm's figure and twice the seeds' spread.
        """
        rows = []
        for arm in self._ranked:
            values = arm.values(self.judging.monitor)
            noise = max(2 * np.std(values), comparison.MARGIN * abs(values.mean()))
            effects = importance.effects(arm.entry.settings, arm.scores)
            rows += [(arm.name, option, size, size > noise) for option, size in effects.items()]
        return pd.DataFrame(rows, columns=["arm", "option", "effect", "mattered"])

    @functools.cached_property
    def target(self) -> float:
        """Unless given, the monitor's value that most of the best arm's seeds end at or beyond."""
        if not isinstance(self._target, str | None):
            return self._target
        arm = self.arms[self._target] if self._target else next(iter(self._ranked), None)
        if not (arm and arm.choice):
            return math.nan
        scores = self.judging.sign * arm.values(self.judging.monitor)
        return self.judging.sign * float(np.quantile(scores, 0.5, method="higher"))

    @property
    def target_loss(self) -> float:
        """`target`, where that is a validation loss."""
        return self.target if self.judging.monitor == "val_loss" else math.nan

    def _steps_to_target(self, arm: ArmRuns) -> float:
        """A run that touches the target and falls back has not reached it."""
        sign, key, steps = self.judging.sign, self.judging.key, [math.inf] * len(arm.scored)
        for trial, record in arm.scored.items():
            if sign * record.value(key) <= sign * self.target:
                history = sign * self.history(trial, key)
                reached = history.index[history <= sign * self.target]
                steps[trial.seed] = min(reached, default=history.index[-1])
        return float(np.quantile(steps, 0.5, method="higher"))

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        judged = ("val_loss", self.judging.monitor, self.judging.reported)
        columns = ["reference", "best_rate", "best_setting", "on_edge"]
        for metric in self.metrics:
            columns += [metric, f"{metric}_low", f"{metric}_high"] if metric in judged else [metric]
        rows = [self._row(arm) for arm in self.arms.values()]
        return pd.DataFrame(rows, pd.Index(list(self.arms), name="arm"), columns + _LAST_COLUMNS)

    def _row(self, arm: ArmRuns) -> dict[str, Any]:
        reference = self.design.reference(arm.name)
        row: dict[str, Any] = {"reference": reference, "on_edge": arm.is_on_edge}
        row |= {"runs": sum(self.runs["arm"] == arm.name), "seeds": len(arm.scored)}
        row |= {"collapsed": len(self.collapsed & arm.records.keys()), "best_setting": ""}
        row |= {state: arm.count(state) for state in ("stopped", "diverged", "failed")}
        if not (arm.choice and arm.curve):
            has_ended = arm.records and not arm.count("failed") + arm.count("missing")
            is_unscored = arm.count("finished") and not arm.count("diverged")
            return row | {"outcome": ("no figure" if is_unscored else "diverged") * bool(has_ended)}

        for metric in self.metrics:
            row |= estimate(arm.values(metric)).as_columns(metric)
        monitor = self.judging.monitor
        improvement = self.judging.sign * (self.initial(monitor) - row[monitor])
        low, high = working_range(arm.curve.rises, arm.curve.best, improvement)
        steps = self._steps_to_target(arm)
        # Other work on the machine can only slow a run down, so the fastest tells the cost.
        pace = pd.Series([each.value("seconds_per_step") for each in arm.own.values()]).min()
        row |= {"best_rate": arm.best.rate, "best_setting": arm.best_setting.label}
        row |= {"state_bytes": arm.mean("state_bytes"), "seconds_per_step": pace}
        row |= {"lowest_working_rate": arm.rates[low], "highest_working_rate": arm.rates[high]}
        row |= {"steps_to_target": steps, "seconds_to_target": steps * pace}
        if arm.name == reference:
            return row | {"outcome": "reference"}
        found = self._compare(arm.name, reference)
        return row | found._asdict() | found.difference.as_columns("difference")

    @functools.cached_property
    def _recommendation(self) -> advice.Recommendation | None:
        names = [arm.name for arm in self._ranked]
        return advice.recommend(self.design, names, self._compare) if names else None

    @property
    def best_arm(self) -> str | None:
        """The reference, unless another arm is shown to be better. Then the best of those."""
        return self._recommendation and self._recommendation.arm

    @property
    def command(self) -> str:
        """What reproduces these findings, with the margin and target that they were read with."""
        given = {"margin": self._margin, "target": self._target}
        changed = {k: v for k, v in given.items() if v != getattr(self.judging, k)}
        if not changed or self.design.command.startswith("keras-optim "):
            flags = [shlex.quote(f"--{name}={value}") for name, value in changed.items()]
            return " ".join([self.design.command, *flags])
        changed |= {"study": self.design.study, "tracking_uri": self.records.store.address}
        listed = ", ".join(f"{name}={value!r}" for name, value in changed.items())
        return f"{self.design.command}\nkeras_optim.studies.load({listed})"

    def code(self, arm: str) -> str:
        """Python that makes the arm's optimizer, tuned. Empty for a study of format 1."""
        code, rate = self.arms[arm].best_setting.code, self.arms[arm].best.rate
        return code.replace(RATE, rate_text(rate)) if self.choices[arm] else ""

    @property
    def is_complete(self) -> bool:
        return self.design.is_complete and not any(a.count("missing") for a in self.arms.values())

    @functools.cached_property
    def verdict(self) -> str:
        if not self.is_complete:
            return "No verdict yet: planned runs are missing, so run the study again."
        pairs = [(name, self.design.reference(name)) for name in self.arms]
        pairs += [(reference, name) for name, reference in pairs]
        failing = {pair: rates for pair in pairs if (rates := self.fails_where_trains(*pair))}
        edges = {name: each.edge for name, each in self.choices.items() if each and each.edge}
        return " ".join(verdict.sentences(self.design, self.table, edges, failing))

    @property
    def advice(self) -> str:
        """Which arm to use, and how sure that is."""
        if not self.is_complete or self.failures or self._recommendation is None:
            return ""
        return advice.text(self.design, self._recommendation, self.table)
