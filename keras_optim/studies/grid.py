"""Each arm's learning rates: the planned ones, extended while its best lies on an edge."""

from collections.abc import Mapping

import numpy as np

from keras_optim.studies import statistics
from keras_optim.studies.design import Design, Trial
from keras_optim.studies.records import Record


def losses(
    design: Design, arm: str, rates: list[float], runs: Mapping[Trial, Record]
) -> np.ndarray:
    records = [runs.get(trial) for trial in design.trials({arm: rates})]
    values = [record.val_loss if record else np.nan for record in records]
    return np.reshape(values, (len(rates), design.seeds))


def grids(design: Design, runs: Mapping[Trial, Record]) -> dict[str, list[float]]:
    """What the runs so far call for. It depends on their results alone, not on their order."""
    return {arm: _extended(design, arm, runs) for arm in design.arms}


def _extended(design: Design, arm: str, runs: Mapping[Trial, Record]) -> list[float]:
    rates, lower, higher = list(design.learning_rates), 0, 0
    while all(trial in runs for trial in design.trials({arm: rates})):
        states = {runs[trial].state for trial in design.trials({arm: rates})}
        choice = statistics.choose(losses(design, arm, rates, runs))
        chosen = (
            {choice.best, *choice.held_out} if choice else {0} if "diverged" in states else set()
        )
        if 0 in chosen and lower < design.extend:
            rates, lower = [_beyond(rates[:3]), *rates], lower + 1
        elif len(rates) - 1 in chosen and higher < design.extend:
            rates, higher = [*rates, _beyond(rates[::-1][:3])], higher + 1
        else:
            break
    return rates


def _beyond(nearest: list[float]) -> float:
    """The rate past `nearest[0]`. Repeating the step before last continues 1, 3, 10 with 30."""
    return float(f"{nearest[0] * nearest[-2] / nearest[-1]:.6g}")
