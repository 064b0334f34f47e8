"""How sure a difference is, given the seeds' noise and what tuning may have left to gain."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_optim.studies.plan.design import LOOKS

#: How often a copy of an optimizer may be called different from it.
ERROR_RATE = 0.05
#: A study that adds seeds splits that between each of its early looks and its last.
EARLY_LOOK, LAST_LOOK = 0.002, 0.046
MOST_SEEDS = 1000


class Interval(NamedTuple):
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def as_columns(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}


def estimate(values: np.ndarray) -> Interval:
    """The mean over the seeds, with Student's interval."""
    return PairedDifference(values).interval()


def error_rate_at(seeds: int, adds_seeds: bool) -> float:
    return (LAST_LOOK if seeds >= LOOKS[-1] else EARLY_LOOK) if adds_seeds else ERROR_RATE


class PairedDifference(NamedTuple):
    """One arm's scores minus its reference's, paired by seed. Lower is better."""

    differences: np.ndarray
    error_rate: float = ERROR_RATE
    #: How much the arm, and how much its reference, might gain from a finer search.
    shortfalls: tuple[float, float] = (0.0, 0.0)
    #: The arm's `Choice.optimism` minus that of its reference.
    optimism: float = 0.0
    #: The steps in which the metric moves, as accuracy does by one example.
    grain: float = 0.0

    def _widths(self, seeds: np.ndarray | int, finer: float = 1.0) -> list[np.ndarray]:
        """How far the interval would reach below and above the mean."""
        # Seeds that agree to the last example are no proof that all others would.
        spread = max(np.std(self.differences, ddof=1), self.grain / math.sqrt(6))
        noise = special.stdtrit(seeds - 1, 1 - self.error_rate / 2) * spread / np.sqrt(seeds)
        return [
            np.hypot(noise, finer * shortfall) + max(side * self.optimism, 0) / seeds
            for side, shortfall in zip((-1, 1), self.shortfalls, strict=True)
        ]

    def interval(self) -> Interval:
        mean, seeds = float(np.mean(self.differences)), len(self.differences)
        if seeds < 2:
            return Interval(mean)
        below, above = self._widths(seeds)
        return Interval(mean, mean - float(below), mean + float(above))

    def outcome(self, margin: float, rounding: float = 0.0) -> str:
        """A difference of no more than `rounding` is none, however consistent it is."""
        mean, low, high = self.interval()
        if abs(mean) > rounding and (high < 0 or low > 0):
            return "better" if high < 0 else "worse"
        return "equal" if -margin <= low and high <= margin else "inconclusive"

    def seeds_needed(self, margin: float, finer: float = 1.0) -> float:
        """The fewest seeds that would settle it, with the shortfalls multiplied by `finer`."""
        mean = float(np.mean(self.differences))
        seeds = np.arange(len(self.differences) + 1, max(MOST_SEEDS, len(self.differences)) + 2)
        below, above = self._widths(seeds, finer)
        low, high = mean - below, mean + above
        is_settled = (low > 0) | (high < 0) | ((-margin <= low) & (high <= margin))
        return float(seeds[is_settled.argmax()]) if is_settled.any() else math.inf


def working_range(rises: list[float], best: int, improvement: float) -> tuple[int, int]:
    """The unbroken stretch of rates around the best that get 95% of its improvement."""
    works = np.array(rises) <= 0.05 * np.fmax(improvement, 0)
    ends = [-1, *np.flatnonzero(~works), len(works)]
    return max(end for end in ends if end < best) + 1, min(end for end in ends if end > best) - 1
