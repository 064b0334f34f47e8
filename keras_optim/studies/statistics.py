"""Choosing learning rates without flattering the result, and saying how sure a difference is.

`losses` is a matrix of final validation losses, rates by seeds, with NaN for a run that diverged,
failed or is missing.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
#: A difference below this share of the loss is float32 rounding, however consistent it is.
ROUNDING = 1e-5


class Choice(NamedTuple):
    #: The rate with the best mean over all seeds.
    best: int
    #: For each seed, the rate that the other seeds would choose.
    held_out: np.ndarray
    #: For each seed, its loss at that rate.
    scores: np.ndarray


def choose(losses: np.ndarray) -> Choice | None:
    """Only a rate at which every seed finished may be chosen. None if there is no such rate."""
    usable = np.flatnonzero(np.isfinite(losses).all(axis=1))
    if not len(usable):
        return None
    totals = losses[usable].sum(axis=1, keepdims=True)
    others = totals - losses[usable] if losses.shape[1] > 1 else totals
    held_out = usable[others.argmin(axis=0)]
    return Choice(
        int(usable[totals.argmin()]), held_out, losses[held_out, np.arange(len(held_out))]
    )


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def interval(values: np.ndarray, comparisons: int = 1) -> Interval:
    """Student's interval for the mean, widened so that all `comparisons` hold together."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(mean, np.nan, np.nan)
    margin = stats.t.isf((1 - CONFIDENCE) / 2 / comparisons, len(values) - 1) * stats.sem(values)
    return Interval(mean, mean - margin, mean + margin)


def difference(arm: Choice, reference: Choice, comparisons: int) -> Interval:
    """The arm's loss minus the reference's, paired by seed."""
    return interval(arm.scores - reference.scores, comparisons)


def is_detectable(difference: Interval, loss: float) -> bool:
    excludes_zero = difference.low > 0 or difference.high < 0
    return excludes_zero and abs(difference.mean) > ROUNDING * abs(loss)


def working_range(losses: np.ndarray, best: int, start: float) -> tuple[int, int]:
    """The unbroken stretch of rates around the best that get 95% of its improvement on `start`."""
    means = losses.mean(axis=1)
    works = means <= means[best] + 0.05 * max(start - means[best], 0)
    low = high = best
    while low > 0 and works[low - 1]:
        low -= 1
    while high + 1 < len(means) and works[high + 1]:
        high += 1
    return low, high
