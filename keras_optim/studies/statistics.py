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
#: The correlation between neighbouring seeds' scores that choosing can cause, by simulation.
NEIGHBOUR_CORRELATION = 0.15


class Choice(NamedTuple):
    #: The rate with the best mean over all seeds.
    best: int
    #: For each seed, the rate at which it is scored: the one that was best for the next seed.
    held_out: np.ndarray
    #: For each seed, its loss at that rate.
    scores: np.ndarray
    #: Whether there was more than one rate to choose from.
    was_chosen: bool


def choose(losses: np.ndarray) -> Choice | None:
    """Only a rate at which every seed finished may be chosen. None if there is no such rate.

    Letting all the other seeds choose would tie the scores together: where rates are nearly
    level, ten seeds then find a difference that isn't there one time in five.
    """
    usable = np.flatnonzero(np.isfinite(losses).all(axis=1))
    if not len(usable):
        return None
    best = int(usable[losses[usable].mean(axis=1).argmin()])
    held_out = np.roll(usable[losses[usable].argmin(axis=0)], -1)
    return Choice(best, held_out, losses[held_out, np.arange(len(held_out))], len(usable) > 1)


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def _interval(values: np.ndarray, was_chosen: bool, comparisons: int) -> Interval:
    """Student's interval for the mean, widened so that all `comparisons` hold together."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(mean, np.nan, np.nan)
    # Correlation both adds to the variance of the mean and hides some of the sample's.
    shared = 2 * NEIGHBOUR_CORRELATION * was_chosen
    inflation = (1 + shared) / (1 - shared / (len(values) - 1))
    error = np.sqrt(inflation * np.var(values, ddof=1) / len(values))
    margin = stats.t.isf((1 - CONFIDENCE) / 2 / comparisons, len(values) - 1) * error
    return Interval(mean, mean - margin, mean + margin)


def loss(arm: Choice) -> Interval:
    return _interval(arm.scores, arm.was_chosen, 1)


def difference(arm: Choice, reference: Choice, comparisons: int) -> Interval:
    """The arm's loss minus the reference's, paired by seed."""
    was_chosen = arm.was_chosen or reference.was_chosen
    return _interval(arm.scores - reference.scores, was_chosen, comparisons)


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
