"""Which rates and settings an arm tries, given how its earlier runs ended.

A search is a generator. It yields the points that it needs, each with a number of seeds, and finds
their scores in its `Progress` when it is resumed. It depends on no other arm.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_optim.studies.plan import tuning
from keras_optim.studies.plan.design import Point

Search = Iterator[dict[Point, int]]

#: How many steps the search takes from its start, each way, before it gives up at an edge.
REACH = 8
#: How many it takes, the lower first, while every run ends at chance.
_BLIND_REACH = 3
_FINALISTS = 2
#: The most rates that are added each time that an arm gets more seeds.
_MORE_RATES = 2
_HALF_DECADE = math.sqrt(10)
#: No wider gap is left beside the best rate, nor a wider one than `_AT_CLIFF` before a lost run.
_COARSEST, _AT_CLIFF = math.log(3.6), math.log(1.25)
#: No rate is tried closer to the best than this.
_CLOSEST = 0.15


@dataclasses.dataclass
class Progress:
    scores: dict[Point, np.ndarray] = dataclasses.field(default_factory=dict)
    #: The points at which the model did better than chance.
    learned: set[Point] = dataclasses.field(default_factory=set)
    #: The points whose run was stopped early. They are scored as they were then.
    stopped: set[Point] = dataclasses.field(default_factory=set)
    #: Whether the time that is left is needed to train the best point with more seeds.
    is_hurried: bool = False

    def score(self, point: Point, seeds: int | None = None) -> float:
        """The mean of the first seeds, or infinite if any run at this point was lost."""
        scores = self.scores[point]
        return float(scores[:seeds].mean()) if np.isfinite(scores).all() else math.inf


def together(searches: Iterable[Iterator[dict]]) -> Iterator[dict]:
    """Several searches in step, so that their runs can train at the same time."""
    empty: dict = {}
    for requests in itertools.zip_longest(*searches, fillvalue=empty):
        yield {key: value for request in requests for key, value in request.items()}


def listed(
    progress: Progress,
    settings: int,
    seeds: int,
    rates: list[float],
    extend: int,
    sampler: Any = None,
    seed_by_seed: bool = False,
) -> Search:
    """Every seed at every rate, and at up to `extend` more past an end that holds the best.

    `seed_by_seed` trains the best points first, so that the search is of use if it is cut short.
    """
    points = [Point(setting, rate) for setting in range(settings) for rate in rates]
    for count in range(1, seeds) if seed_by_seed else ():
        yield dict.fromkeys(points, count)
        points.sort(key=progress.score)
    yield dict.fromkeys(points, seeds)
    while sampler and (drawn := sampler.ask(None)):
        yield {Point(each.setting, rate): seeds for each in drawn for rate in rates}
        sampler.tell(lambda each: min(progress.score(each._replace(rate=r)) for r in rates))
    while extend:
        choice = tuning.choose(progress.scores)
        point = choice.best if choice else min(progress.scores)
        grid = sorted(each.rate for each in progress.scores if each.setting == point.setting)
        if point.rate == grid[0] and grid.index(rates[0]) < extend:
            yield {point._replace(rate=_beyond(grid[:3])): seeds}
        elif point.rate == grid[-1] and grid[::-1].index(rates[-1]) < extend:
            yield {point._replace(rate=_beyond(grid[::-1][:3])): seeds}
        else:
            return


def _beyond(nearest: list[float]) -> float:
    """The rate past `nearest[0]`. Repeating the step before last continues 1, 3, 10 with 30."""
    return float(f"{nearest[0] * nearest[-2] / nearest[-1]:.6g}")


def _effort(seeds: int) -> tuple[int, int]:
    """How many seeds scout, and at how many rates."""
    return math.ceil(seeds / 6), min(max(seeds + 3, 6), 8)


def expected_runs(settings: int, seeds: int, is_sampled: bool) -> int:
    scouts, rates = _effort(seeds)
    return scouts * (rates + (1 if is_sampled else 3) * (settings - 1)) + _FINALISTS * (
        seeds - scouts
    )


def adaptive(
    progress: Progress, settings: int, seeds: int, start: float, sampler: Any = None
) -> Search:
    """A few seeds bracket the best rate and close in on it. Then all seeds run the finalists."""
    scouts, rates = _effort(seeds)
    scouting = _Scouting(progress, scouts)
    for request in scouting.explore(settings, start, rates, sampler):
        yield request
        if progress.is_hurried:
            break
    best, *others = scouting.ranked()
    finalists = [best, *(point for point in others if point not in progress.stopped)]
    # Each rate that a cliff took beyond the usual number is paid for by the second finalist.
    is_spent = progress.is_hurried or len(scouting.ranked(best.setting)) > rates + 1
    finalists = finalists[: 1 if is_spent else _FINALISTS]
    yield {point: seeds for point in finalists if math.isfinite(scouting.score(point))}
    yield from confirm(progress, seeds)
    # The finalist that wins may be the last of its rates, where the scouts had preferred another.
    while (choice := tuning.choose(progress.scores)) and choice.edge:
        beyond = choice.best._replace(rate=_tidy(choice.best.rate * _HALF_DECADE**choice.edge))
        if abs(math.log10(beyond.rate / start)) > REACH or progress.is_hurried:
            return
        yield {beyond: scouts}
        if scouting.score(beyond) < scouting.score(choice.best):
            yield {beyond: seeds}


def confirm(progress: Progress, seeds: int) -> Search:
    """Train the chosen point with `seeds`. If it loses a run, the next best takes its place."""
    while (choice := tuning.choose(progress.scores)) and len(choice.scores) < seeds:
        yield {choice.best: seeds}


def deepen(progress: Progress, seeds: int, adds_rates: bool) -> Search:
    """Go on to `seeds` with the points that may still be the best.

    More seeds narrow the interval only as far as the tuning allows. So where a closer rate may
    gain more than the noise hides, that rate is tried first.
    """
    if not (choice := tuning.choose(progress.scores)):
        return
    best, noise, scouting = (
        choice.best,
        _noise(progress.scores, choice.best),
        _Scouting(progress, 1),
    )
    for _ in range(_MORE_RATES if adds_rates and not progress.is_hurried else 0):
        curve = tuning.Curve.around(scouting.ranked(best.setting)[0], progress.scores)
        # Closer to a cliff than this, some seed would fall off it.
        is_at_cliff = (
            math.inf in curve.rises[curve.best :][:2] and curve.gap(curve.best, 1) < _AT_CLIFF
        )
        if is_at_cliff or max(curve.gain(-1), curve.gain(1)) <= noise / 2:
            break
        yield from scouting.refine(best.setting, len(curve.rates) + 1, is_fine=True)

    def lag(point: Point) -> float:
        shared = min(len(progress.scores[point]), len(choice.scores))
        return progress.score(point, shared) - progress.score(best, shared)

    whole = (p for p in sorted(progress.scores) if math.isfinite(progress.score(p)))
    close = [p for p in whole if p != best and p not in progress.stopped and lag(p) < noise]
    rivals = sorted(close, key=lambda p: lag(p) + noise / math.sqrt(len(progress.scores[p])))
    yield dict.fromkeys([best, *rivals[: _FINALISTS - 1]], seeds)
    yield from confirm(progress, seeds)


def _noise(scores: tuning.Scores, best: Point) -> float:
    """How much a run's score varies, apart from what its seed does to all runs."""
    others = (each for point, each in scores.items() if point != best and len(each) > 1)
    spreads = (
        np.std(each - scores[best][: len(each)], ddof=1)
        for each in others
        if len(each) <= len(scores[best])
    )
    return min(filter(math.isfinite, spreads), default=0.0) / math.sqrt(2)


def _tidy(rate: float) -> float:
    """As few digits as stay close to it."""
    short = float(f"{rate:.0e}")
    return short if abs(math.log(short / rate)) < 0.06 else float(f"{rate:.1e}")


class _Scouting:
    def __init__(self, progress: Progress, seeds: int) -> None:
        self._progress = progress
        self._seeds = seeds

    def score(self, point: Point) -> float:
        return self._progress.score(point, self._seeds)

    def ranked(self, setting: int | None = None) -> list[Point]:
        points = (p for p in sorted(self._progress.scores) if setting in (None, p.setting))
        return sorted(points, key=self.score)

    def explore(self, settings: int, start: float, rates: int, sampler: Any) -> Search:
        yield from self.bracket(Point(0, start), 10)
        if settings > 1 or sampler:
            yield from self.refine(0, at_least=0)
            rate = self.ranked()[0].rate
            others = (Point(setting, rate) for setting in range(1, settings))
            yield from together(self.bracket(point, _HALF_DECADE) for point in others)
            while sampler and (drawn := sampler.ask(rate)):
                yield dict.fromkeys(drawn, self._seeds)
                sampler.tell(self.score)
            if sampler:
                yield from self.bracket(self.ranked()[0], 2)
        yield from self.refine(self.ranked()[0].setting, at_least=0 if sampler else rates)

    def bracket(self, start: Point, factor: float) -> Search:
        """Widen until the best rate has a worse one on each side, and has learned something."""

        def at(step: int) -> Point:
            return start._replace(rate=_tidy(start.rate * factor**step)) if step else start

        low = high = 0
        yield {at(0): self._seeds}
        while True:
            ranked = self.ranked(start.setting)
            best, is_lost = ranked[0], math.isinf(self.score(ranked[0]))
            # Among runs at chance, which one is best says nothing about where to look.
            is_blind = self._progress.learned.isdisjoint(ranked)
            if is_blind and low > -_BLIND_REACH:
                low = step = low - 1
            elif (is_blind and high < _BLIND_REACH and math.isfinite(self.score(at(high)))) or (
                best == at(high) and high < REACH and not is_lost
            ):
                high = step = high + 1
            elif best == at(low) and low > -REACH:
                low = step = low - 1
            else:
                return
            yield {at(step): self._seeds}

    def refine(self, setting: int, at_least: int, is_fine: bool = False) -> Search:
        """Halve a gap beside the best rate: a wide one, or else the more promising."""
        while True:
            ranked = self.ranked(setting)
            curve = tuning.Curve.around(ranked[0], self._progress.scores)
            if curve.edge or math.isinf(self.score(ranked[0])):
                return
            gaps = {side: curve.gap(curve.best, side) for side in (1, -1)}
            wide, narrow = max(gaps.values()), min(gaps.values())
            is_cliff = math.isinf(curve.rises[curve.best + 1]) and gaps[1] > _AT_CLIFF
            if wide < _COARSEST and len(ranked) >= at_least + 2 * (is_cliff and not is_fine):
                return
            is_lopsided = wide > _COARSEST or wide > 3 * narrow
            side = max(gaps, key=lambda s: round(gaps[s], 6) if is_lopsided else curve.gain(s))
            side = 1 if is_cliff and len(ranked) >= at_least and wide < _COARSEST else side
            between = math.sqrt(curve.rates[curve.best] * curve.rates[curve.best + side])
            if wide < _COARSEST and (offset := curve.vertex()) and abs(offset) > _CLOSEST:
                between = curve.rates[curve.best] * math.exp(offset)
            rate = float(f"{between:.3g}") if is_fine else _tidy(between)
            if (point := Point(setting, rate)) in ranked:
                return
            yield {point: self._seeds}
