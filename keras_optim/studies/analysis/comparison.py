"""Comparing two arms. The study decides by it where to add seeds, and the report shows it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_optim.studies.analysis import statistics
from keras_optim.studies.analysis.arms import ArmRuns
from keras_optim.studies.plan.design import LOOKS, Design, Trial
from keras_optim.studies.records.runs import Record

#: Unless a margin is given, arms are equal to within this share of the reference's figure.
MARGIN = 0.01
#: A difference below this share of the figure is float32 rounding.
ROUNDING = 1e-5
#: With five seeds the search tries more rates, which leaves this share of a shortfall.
_FINER_SEARCH = 0.25


class Comparison(NamedTuple):
    #: The arm's figure minus the other's, over the seeds that both have.
    difference: statistics.Interval = statistics.Interval()
    outcome: str = ""
    margin: float = math.nan
    #: The seeds that would settle it, if it is inconclusive. NaN if only closer rates would.
    seeds_needed: float = math.nan
    #: Whether a best rate on the edge of those tried keeps it inconclusive.
    is_open_ended: bool = False


def compare(
    design: Design, arm: ArmRuns, other: ArmRuns, margin: float | None, count: int | None = None
) -> Comparison:
    """The intervals of `count` comparisons hold together: by default, those of the whole study."""
    if not (arm.choice and other.choice):
        return Comparison()
    metric, sign = design.judging.reported, design.judging.sign
    seeds = min(len(arm.scored), len(other.scored))
    count = count or len(design.arms) - len({entry.group for entry in design.arms.values()})
    rows = arm.mean("rows_in_test" if metric.startswith("test_") else "rows_in_validation")
    gap = statistics.PairedDifference(
        sign * (arm.values(metric)[:seeds] - other.values(metric)[:seeds]),
        statistics.error_rate_at(seeds, design.adds_seeds) / max(count, 1),
        (arm.choice.shortfall, other.choice.shortfall),
        # No choice has seen the test data.
        (arm.choice.optimism - other.choice.optimism) * (metric == design.judging.monitor),
        grain=1 / rows if "acc" in metric and rows > 0 else 0.0,
    )
    mean, *ends = (sign * each for each in gap.interval())
    difference = statistics.Interval(mean, *sorted(ends))
    if seeds < 2:
        return Comparison(difference)

    figure = float(np.mean(other.values(metric)[:seeds]))
    improvement = abs(other.initial(metric).get(0, math.nan) - figure)
    # A model that fits its data exactly ends in rounding, which is far above its own loss.
    rounding = float(np.fmax(ROUNDING * abs(figure), ROUNDING**2 * improvement))
    if margin is None:
        margin = max(MARGIN * float(np.fmin(abs(figure), improvement)), rounding)
    outcome = gap.outcome(margin, rounding)
    # An arm whose best rate lies on an edge may do any amount better beyond it.
    edges = {"worse": [arm.is_on_edge], "better": [other.is_on_edge]}
    is_open_ended = any(edges.get(outcome, [arm.is_on_edge, other.is_on_edge]))
    if outcome != "inconclusive" and not is_open_ended:
        return Comparison(difference, outcome, margin)
    finer = 1.0 if design.learning_rates or design.first_seeds >= 5 else _FINER_SEARCH
    needed = gap._replace(error_rate=statistics.ERROR_RATE / max(count, 1)).seeds_needed
    seeds_needed = needed(margin, finer)
    if math.isinf(seeds_needed) and math.isfinite(needed(margin, finer=0)):
        seeds_needed = math.nan  # The rates are too far apart, which more seeds cannot mend.
    return Comparison(difference, "inconclusive", margin, seeds_needed, outcome != "inconclusive")


def seeds_wanted(design: Design, done: Mapping[Trial, Record]) -> dict[str, int]:
    """The next number of seeds for both arms of each comparison that more seeds could settle."""
    if not design.adds_seeds or any(done[t].state == "failed" for t in done if not t.is_brief):
        return {}
    arms, wanted = {name: ArmRuns(design, name, done) for name in design.arms}, dict[str, int]()
    for name in arms:
        pair = arms[name], arms[design.reference(name)]
        found = compare(design, *pair, design.judging.margin)
        if pair[0] is not pair[1] and found.outcome == "inconclusive" and not found.is_open_ended:
            seeds = next((n for n in LOOKS if n > min(len(arm.scored) for arm in pair)), 0)
            for arm in (arm for arm in pair if len(arm.scored) < seeds):
                wanted[arm.name] = min(seeds, wanted.get(arm.name, seeds))
    return wanted
