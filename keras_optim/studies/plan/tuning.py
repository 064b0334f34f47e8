"""Choosing among an arm's rates and settings, and how much a finer search might still gain."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_optim.studies.plan.design import Candidate

#: For each candidate, a score for each of its first seeds. Lower is better, and NaN is a lost run.
Scores = Mapping[Candidate, np.ndarray]

#: The share of a gap over which the score may fall on beyond what a parabola predicts: for each
#: unit of the gap's width where the curve turns gently, and where it ends in a cliff. Both were
#: set by simulation.
_GENTLE, _CLIFF = 0.2, 0.75
#: A curve that climbs this many times as fast as it fell is no parabola.
_STEEP = 4


class Choice(NamedTuple):
    #: The candidate with the best mean, and its score for each seed.
    best: Candidate
    scores: np.ndarray
    #: By how much those scores, added up, may look too good because they chose the candidate.
    optimism: float
    #: How much better a rate between the best one and its neighbours might be.
    shortfall: float
    #: −1 or 1 if the best rate is the lowest or the highest of several, else 0.
    edge: int


def choose(scores: Scores) -> Choice | None:
    """The best of the candidates with the most seeds. One that lost any run is never chosen."""
    whole = [candidate for candidate in sorted(scores) if np.isfinite(scores[candidate]).all()]
    if not whole:
        return None
    seeds = max(len(scores[candidate]) for candidate in whole)
    usable = [candidate for candidate in whole if len(scores[candidate]) == seeds]
    table = np.array([scores[candidate] for candidate in usable])
    totals = table.sum(axis=1)
    best = usable[totals.argmin()]
    # Scoring each seed at the candidate that the other seeds chose can't look too good.
    held_out = table[(totals[:, None] - table).argmin(axis=0), np.arange(seeds)]
    # Between two finalists the luck is small, and its estimate would be mostly noise.
    optimism = max(held_out.sum() - totals.min(), 0) if seeds > 1 and len(usable) > 2 else 0
    curve = RateCurve.around(best, scores)
    return Choice(best, scores[best], optimism, curve.shortfall, curve.edge)


class RateCurve(NamedTuple):
    """The score against the rate, for one setting."""

    rates: list[float]
    #: Each rate's score minus the best one's, on the seeds that both ran. Infinite if it diverged.
    rises: list[float]
    best: int

    @classmethod
    def around(cls, best: Candidate, scores: Scores) -> "RateCurve":
        def rise(candidate: Candidate) -> float:
            shared = min(len(scores[candidate]), len(scores[best]))
            mean = float(np.mean(scores[candidate][:shared] - scores[best][:shared]))
            return mean if math.isfinite(mean) else math.inf

        own = [candidate for candidate in sorted(scores) if candidate.setting == best.setting]
        return cls([each.rate for each in own], list(map(rise, own)), own.index(best))

    @property
    def edge(self) -> int:
        return (self.best == len(self.rates) - 1) - (self.best == 0)

    @property
    def shortfall(self) -> float:
        return max(self.gain(-1), self.gain(1))

    @property
    def has_cliff(self) -> bool:
        return math.inf in self.rises[self.best :][:2]

    def gap(self, index: int, side: int) -> float:
        return abs(math.log(self.rates[index + side] / self.rates[index]))

    def _slope(self, index: int, side: int) -> float:
        return (self.rises[index + side] - self.rises[index]) / self.gap(index, side)

    def _parabola(self) -> tuple[float, float]:
        """Through the best rate and its neighbours: the way to its vertex, and the drop there."""
        if not 0 < self.best < len(self.rates) - 1:
            return 0.0, 0.0
        down, up = (max(self._slope(self.best, side), 0) for side in (-1, 1))
        bend = (down + up) / (self.gap(self.best, -1) + self.gap(self.best, 1))
        if not 0 < bend < math.inf:
            return 0.0, 0.0
        offset = (self.gap(self.best, 1) - up / bend) / 2
        return offset, bend * offset**2

    def vertex(self) -> float:
        """The logarithm of the factor that leads to the best rate, if the curve turns gently."""
        down, up = (self._slope(self.best, side) for side in (-1, 1))
        return self._parabola()[0] if up < _STEEP * down else 0.0

    def gain(self, side: int) -> float:
        """How much a rate just below (−1) or above (1) the best one might gain on a convex curve.

        The score can't fall into the gap faster than it fell on the way to it, from either end.
        """
        if not 0 < self.best < len(self.rates) - 1:
            return 0.0
        near, gap = self.best + side, self.gap(self.best, side)
        fall, climb = (max(self._slope(self.best, each), 0) for each in (-side, side))
        abruptness = 1 if climb >= 10 * fall else max((climb / fall - 2) / 8, 0)
        offset, drop = self._parabola()
        gentle = min(_GENTLE * gap, _CLIFF)
        gain = (gentle + (_CLIFF - gentle) * abruptness) * fall * gap + drop * (side * offset > 0)
        if 0 <= near + side < len(self.rates) and math.isfinite(beyond := self._slope(near, side)):  # noqa: SIM102
            # At high rates the curve flattens out at chance, which bounds nothing.
            if side < 0 or beyond >= climb:
                gain = min(gain, 0.35 * max(beyond - climb, 0) * gap)
        return max(gain if math.isfinite(gain) else 0.0, -self.rises[near])
