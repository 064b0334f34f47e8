"""Which rates and settings an arm tries, given how its earlier runs ended.

A search is a generator. It yields the candidates that it needs, each with a number of seeds, and
finds their scores in its `SearchState` when it is resumed. It depends on no other arm.
A run is lost if it has no finite score, because it diverged or failed.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_optim.studies.plan import tuning
from keras_optim.studies.plan.design import Candidate

Search = Iterator[dict[Candidate, int]]

#: How many steps the search takes from its start, each way, before it gives up at an edge.
REACH = 8
#: How many steps it takes each way, downwards first, while every run ends at chance.
_BLIND_REACH = 3
_FINALISTS = 2
#: The most rates that are added each time that an arm gets more seeds.
_MORE_RATES = 2
_HALF_DECADE = math.sqrt(10)
#: The widest gaps in log rate: next to the best rate, and below one that diverged.
_COARSEST, _AT_CLIFF = math.log(3.6), math.log(1.25)
#: A parabola's vertex is not tried if it is closer to the best rate than this, in log rate.
_CLOSEST = 0.15


@dataclasses.dataclass
class SearchState:
    scores: dict[Candidate, np.ndarray] = dataclasses.field(default_factory=dict)
    #: The candidates at which the model did better than chance.
    learned: set[Candidate] = dataclasses.field(default_factory=set)
    #: The candidates whose run was stopped early. They are scored as they were then.
    stopped: set[Candidate] = dataclasses.field(default_factory=set)
    #: Whether the time that is left is needed to train the best candidate with more seeds.
    is_hurried: bool = False
    #: Whether the study has a time limit, and so may be cut short.
    is_timed: bool = False
    #: Draws further settings, if the budget does not cover them all.
    sampler: Any = None

    def score(self, candidate: Candidate, seeds: int | None = None) -> float:
        """The mean of the first seeds, or infinite if any run at this candidate was lost."""
        scores = self.scores[candidate]
        return float(scores[:seeds].mean()) if np.isfinite(scores).all() else math.inf


def together(searches: Iterable[Iterator[dict]]) -> Iterator[dict]:
    """Several searches in step, so that their runs can train at the same time."""
    for requests in itertools.zip_longest(*searches):
        yield {key: value for request in filter(None, requests) for key, value in request.items()}


def listed(state: SearchState, settings: int, seeds: int, rates: list, extend: int) -> Search:
    """Every seed at every rate, and at up to `extend` more past an end that holds the best."""
    candidates = [Candidate(setting, rate) for setting in range(settings) for rate in rates]
    for count in range(1, seeds) if state.is_timed else ():  # The best go first, seed by seed.
        yield dict.fromkeys(candidates, count)
        candidates.sort(key=state.score)
    yield dict.fromkeys(candidates, seeds)
    while (sampler := state.sampler) and (drawn := sampler.ask(None)):
        yield {Candidate(each.setting, rate): seeds for each in drawn for rate in rates}
        sampler.tell(lambda each: min(state.score(each._replace(rate=r)) for r in rates))
    while extend:
        choice = tuning.choose(state.scores)
        candidate = choice.best if choice else min(state.scores)
        grid = sorted(each.rate for each in state.scores if each.setting == candidate.setting)
        if candidate.rate == grid[0] and grid.index(rates[0]) < extend:
            yield {candidate._replace(rate=_beyond(grid[:3])): seeds}
        elif candidate.rate == grid[-1] and grid[::-1].index(rates[-1]) < extend:
            yield {candidate._replace(rate=_beyond(grid[::-1][:3])): seeds}
        else:
            return


def _beyond(nearest: list[float]) -> float:
    """Extend a grid past `nearest[0]` by its second-last ratio, so that 1, 3, 10 gives 30."""
    return float(f"{nearest[0] * nearest[-2] / nearest[-1]:.6g}")


def _effort(seeds: int) -> tuple[int, int]:
    """How many seeds the search for a rate uses, and how many rates it tries."""
    return math.ceil(seeds / 6), min(max(seeds + 3, 6), 8)


def expected_runs(settings: int, seeds: int, is_sampled: bool) -> int:
    search_seeds, rates = _effort(seeds)
    candidates = rates + (1 if is_sampled else 3) * (settings - 1)
    return search_seeds * candidates + _FINALISTS * (seeds - search_seeds)


def adaptive(state: SearchState, settings: int, seeds: int, start: float) -> Search:
    """A few seeds bracket the best rate and close in on it. Then all seeds run the finalists."""
    search_seeds, rates = _effort(seeds)
    rate_search = _RateSearch(state, search_seeds)
    for request in rate_search.explore(settings, start, rates):
        yield request
        # More seeds at a rate that may be far from the best would settle nothing.
        if state.is_hurried and rate_search.is_bracketed():
            break
    best, *others = rate_search.ranked()
    finalists = [best, *(candidate for candidate in others if candidate not in state.stopped)]
    # If extra rates were tried near divergence, one finalist trains, to keep the cost level.
    has_one_finalist = state.is_hurried or len(rate_search.ranked(best.setting)) > rates + 1
    finalists = finalists[: 1 if has_one_finalist else _FINALISTS]
    yield {each: seeds for each in finalists if math.isfinite(rate_search.score(each))}
    yield from confirm(state, seeds)
    # If the winner lies at the edge of the rates that were tried, try further out.
    while (choice := tuning.choose(state.scores)) and choice.edge:
        beyond = choice.best._replace(rate=_tidy(choice.best.rate * _HALF_DECADE**choice.edge))
        if abs(math.log10(beyond.rate / start)) > REACH or state.is_hurried:
            return
        yield {beyond: search_seeds}
        if rate_search.score(beyond) < rate_search.score(choice.best):
            yield {beyond: seeds}


def confirm(state: SearchState, seeds: int) -> Search:
    """Train the chosen candidate with `seeds`. If it loses a run, the next best takes its place."""
    while (choice := tuning.choose(state.scores)) and len(choice.scores) < seeds:
        yield {choice.best: seeds}


def add_seeds(state: SearchState, seeds: int, adds_rates: bool) -> Search:
    """Go on to `seeds`, after making surer of the best rate.

    More seeds narrow the interval only as far as the tuning allows. So the best rate's neighbours
    get a second seed, closer rates are tried where they may gain more than the noise hides, and
    the strongest rival gets as many seeds as the best has. Only then does the winner get more.
    """
    if not (choice := tuning.choose(state.scores)):
        return
    best, rate_search = choice.best, _RateSearch(state, 2)

    def lag(candidate: Candidate) -> float:
        shared = min(len(state.scores[candidate]), len(choice.scores))
        return state.score(candidate, shared) - state.score(best, shared)

    def close_by(candidates: list[Candidate], limit: float) -> list[Candidate]:
        return [x for x in candidates if x != best and x not in state.stopped and lag(x) < limit]

    own = sorted(candidate for candidate in state.scores if candidate.setting == best.setting)
    neighbours = own[max(own.index(best) - 1, 0) : own.index(best) + 2]
    yield dict.fromkeys(close_by(neighbours, 6 * _noise(state.scores, best)), 2)
    noise = _noise(state.scores, best)
    for _ in range(_MORE_RATES if adds_rates and not state.is_hurried else 0):
        curve = tuning.RateCurve.around(rate_search.ranked(best.setting)[0], state.scores)
        # Any closer to a rate that diverged, some seeds would diverge too.
        is_at_cliff = curve.has_cliff and curve.gap(curve.best, 1) < _AT_CLIFF
        if is_at_cliff or curve.shortfall <= noise / 2:
            break
        yield from rate_search.refine(best.setting, len(curve.rates) + 1, is_fine=True)
    rivals = close_by(sorted(state.scores), 2 * noise)
    # A lead counts for less if it rests on few seeds.
    rivals.sort(key=lambda each: lag(each) + noise / 2 / math.sqrt(len(state.scores[each])))
    yield dict.fromkeys(rivals[:1], len(choice.scores))
    yield from confirm(state, seeds)


def _noise(scores: tuning.Scores, best: Candidate) -> float:
    """The standard deviation of a score, without the seed's effect that all runs share."""
    others = (x for key, x in scores.items() if key != best and 1 < len(x) <= len(scores[best]))
    spreads = [np.std(each - scores[best][: len(each)], ddof=1) for each in others]
    return statistics.median([x for x in spreads if math.isfinite(x)] or [0.0]) / math.sqrt(2)


def _tidy(rate: float) -> float:
    """The rate rounded to one digit if that is close, and else to two."""
    short = float(f"{rate:.0e}")
    return short if abs(math.log(short / rate)) < 0.06 else float(f"{rate:.1e}")


class _RateSearch:
    def __init__(self, state: SearchState, seeds: int) -> None:
        self._state, self._seeds = state, seeds

    def score(self, candidate: Candidate) -> float:
        has_seeds = len(self._state.scores[candidate]) >= self._seeds  # Else it can't be compared.
        return self._state.score(candidate, self._seeds) if has_seeds else math.inf

    def ranked(self, setting: int | None = None) -> list[Candidate]:
        candidates = (p for p in sorted(self._state.scores) if setting in (None, p.setting))
        return sorted(candidates, key=self.score)

    def is_bracketed(self) -> bool:
        curve = tuning.RateCurve.around(self.ranked()[0], self._state.scores)
        return 0 < curve.best < len(curve.rates) - 1

    def explore(self, settings: int, start: float, rates: int) -> Search:
        sampler = self._state.sampler
        yield from self.bracket(Candidate(0, start), 10)
        if settings > 1 or sampler:
            yield from self.refine(0, at_least=0)
            rate = self.ranked()[0].rate
            others = (Candidate(setting, rate) for setting in range(1, settings))
            yield from together(self.bracket(candidate, _HALF_DECADE) for candidate in others)
            while sampler and (drawn := sampler.ask(rate)):
                yield dict.fromkeys(drawn, self._seeds)
                sampler.tell(self.score)
            if sampler:
                yield from self.bracket(self.ranked()[0], 2)
        yield from self.refine(self.ranked()[0].setting, at_least=0 if sampler else rates)

    def bracket(self, start: Candidate, factor: float) -> Search:
        """Widen until the best rate has a worse one on each side, and has learned something."""

        def at(step: int) -> Candidate:
            return start._replace(rate=_tidy(start.rate * factor**step)) if step else start

        low = high = 0
        yield {at(0): self._seeds}
        while True:
            ranked = self.ranked(start.setting)
            best, is_lost = ranked[0], math.isinf(self.score(ranked[0]))
            # Among runs at chance, which one is best says nothing about where to look.
            is_blind = self._state.learned.isdisjoint(ranked)
            looks_higher = is_blind and high < _BLIND_REACH and math.isfinite(self.score(at(high)))
            if is_blind and low > -_BLIND_REACH:
                low = step = low - 1
            elif looks_higher or (best == at(high) and high < REACH and not is_lost):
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
            curve = tuning.RateCurve.around(ranked[0], self._state.scores)
            if curve.edge or math.isinf(self.score(ranked[0])):
                return
            gaps = {side: curve.gap(curve.best, side) for side in (1, -1)}
            wide, narrow = max(gaps.values()), min(gaps.values())
            is_cliff = curve.has_cliff and gaps[1] > _AT_CLIFF
            if wide < _COARSEST and len(ranked) >= at_least + 2 * (is_cliff and not is_fine):
                return
            is_lopsided = wide > _COARSEST or wide > 3 * narrow
            side = max(gaps, key=lambda s: round(gaps[s], 6) if is_lopsided else curve.gain(s))
            side = 1 if is_cliff and len(ranked) >= at_least and wide < _COARSEST else side
            between = math.sqrt(curve.rates[curve.best] * curve.rates[curve.best + side])
            if wide < _COARSEST and (offset := curve.vertex()) and abs(offset) > _CLOSEST:
                between = curve.rates[curve.best] * math.exp(offset)
            rate = float(f"{between:.3g}") if is_fine else _tidy(between)
            if (candidate := Candidate(setting, rate)) in ranked:
                return
            yield {candidate: self._seeds}
