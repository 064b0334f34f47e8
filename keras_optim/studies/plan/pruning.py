"""When a run of the search is so far behind its arm's best run that it may be stopped."""

import math

import numpy as np

#: A run is hopeless if the best run did better in this many times fewer epochs.
LAG = 4


def limits(best_run: np.ndarray, has_constant_rate: bool) -> list[float]:
    """For each epoch, the score that a run must have beaten by then, given the best run's."""
    epochs, lowest = len(best_run), np.minimum.accumulate(best_run)
    # If the best run overfits, a slower one may well end better.
    if not np.isfinite(best_run).all() or best_run[-1] > best_run[epochs // 3]:
        return []
    # Under a schedule, a run that lags for long may still win as its rate falls.
    first = max(LAG, epochs / LAG if has_constant_rate else 2 * epochs / 3)
    return [
        max(lowest[epoch // LAG - 1], best_run[-1]) if first <= epoch < epochs else math.inf
        for epoch in range(1, epochs + 1)
    ]


def is_hopeless(scores: list[float], limits: list[float]) -> bool:
    """`scores` are a run's after each of its epochs so far."""
    return 0 < len(scores) <= len(limits) and min(scores) > limits[len(scores) - 1]
