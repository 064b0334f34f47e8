"""Finding the runs that ended at chance although their loss stayed finite."""

import math

from keras_optim.studies.analysis.arms import ArmRuns
from keras_optim.studies.plan.design import Trial
from keras_optim.studies.records.runs import Record

#: A run is at chance below the first share of the best arm's gain, and trained above the second.
_CHANCE, _TRAINED = 0.03, 0.25


def _gain_over_chance(record: Record) -> float:
    """By how much the loss is lower than when each input gets another's target."""
    gain, noise = record.value("gain_over_chance"), 0.02 * abs(record.value("val_loss"))
    return 0.0 if gain < noise else gain


def outcomes(arms: list[ArmRuns], ranked: list[ArmRuns]) -> tuple[set[Trial], set[Trial]]:
    """Which runs trained and which collapsed. `ranked` starts with the best arm."""
    if not (leader := next(iter(ranked), None)):
        return set(), set()
    # Where shuffled targets hardly change the loss, the untrained model stands for chance.
    is_telling = leader.mean("gain_over_chance") > 0.1 * abs(leader.mean("val_loss"))
    gain = _gain_over_chance if is_telling else lambda record: record.improvement
    if not (most := sum(map(gain, leader.scored.values())) / len(leader.scored)) > 0:
        return set(), set()
    runs = {trial: record for arm in arms for trial, record in arm.records.items()}
    trained = {t for t, run in runs.items() if gain(run) >= _TRAINED * most and run.has_learned}

    def peak(trial: Trial) -> float:
        return runs[trial].metrics.get("update_norm_peak", math.inf)

    lowest = {(t.arm, t.setting): t.learning_rate for t in sorted(trained, reverse=True)}
    smallest = min(map(peak, leader.scored))

    def is_merely_slow(trial: Trial) -> bool:
        rate = lowest.get((trial.arm, trial.setting))
        return peak(trial) < smallest if rate is None else trial.learning_rate < rate

    at_chance = (trial for trial, record in runs.items() if gain(record) <= _CHANCE * most)
    return trained, {trial for trial in at_chance if not is_merely_slow(trial)}
