"""Finding the runs that ended at chance although their loss stayed finite."""

import math
from typing import NamedTuple

from keras_optim.studies.analysis.arms import ArmRuns
from keras_optim.studies.plan.design import Trial
from keras_optim.studies.records.runs import Record

#: A run is at chance below the first share of the best arm's gain, and trained above the second.
_CHANCE, _TRAINED = 0.03, 0.25


class RunOutcomes(NamedTuple):
    trained: set[Trial]
    collapsed: set[Trial]


def _improvement(record: Record) -> float:
    return record.metrics.get("initial_val_loss", math.nan) - record.value("val_loss")


def _gain_over_chance(record: Record) -> float:
    """By how much the loss is lower than when each input gets another's target."""
    gain, noise = record.value("gain_over_chance"), 0.02 * abs(record.value("val_loss"))
    return 0.0 if gain < noise else gain


def outcomes(arms: list[ArmRuns], leader: ArmRuns | None) -> RunOutcomes:
    """Which runs trained and which collapsed.

    Without useful targets, chance is the untrained loss.
    """
    if leader is None:
        return RunOutcomes(set(), set())
    is_telling = leader.mean("gain_over_chance") > 0.1 * abs(leader.mean("val_loss"))
    gain = _gain_over_chance if is_telling else _improvement
    if not (most := sum(map(gain, leader.scored.values())) / len(leader.scored)) > 0:
        return RunOutcomes(set(), set())
    runs = {trial: record for arm in arms for trial, record in arm.records.items()}
    trained = {
        t for t, record in runs.items() if gain(record) >= _TRAINED * most and record.has_learned
    }

    def peak(trial: Trial) -> float:
        return runs[trial].metrics.get("update_norm_peak", math.inf)

    lowest: dict[tuple[str, int], float] = {}
    for trial in sorted(trained, key=lambda trial: -trial.learning_rate):
        lowest[trial.arm, trial.setting] = trial.learning_rate
    smallest = min(map(peak, leader.scored))

    def is_merely_slow(trial: Trial) -> bool:
        rate = lowest.get((trial.arm, trial.setting))
        return peak(trial) < smallest if rate is None else trial.learning_rate < rate

    at_chance = (trial for trial, record in runs.items() if gain(record) <= _CHANCE * most)
    return RunOutcomes(trained, {trial for trial in at_chance if not is_merely_slow(trial)})
