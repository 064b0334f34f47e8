"""A study's finding in words."""

import math
from collections.abc import Iterable, Mapping

import pandas as pd

from keras_optim.studies.analysis.statistics import MOST_SEEDS
from keras_optim.studies.plan.design import DEFAULTS, Design, rate_text

_MOST_NAMED = 5


def _joined(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def quoted(names: Iterable[str]) -> str:
    shown = [f"'{name}'" for name in names]
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED - 1 :] = [f"{len(shown) - _MOST_NAMED + 1} more"]
    return _joined(shown)


def _are(names: pd.Index) -> str:
    return f"{quoted(names)} {'is' if len(names) == 1 else 'are'}"


def _obstacle(row: pd.Series, edges: Mapping[str, int]) -> str:
    """Why a comparison is inconclusive, if more seeds would not settle it."""
    if row.outcome != "inconclusive":
        return ""
    if row.name in edges or row.reference in edges:
        return "a wider range of rates is needed"
    return "the rates tried lie too far apart to tell" if math.isnan(row.seeds_needed) else ""


def _seeds(needed: pd.Series) -> str:
    counts = [f"{n:.0f}" if n <= MOST_SEEDS else f"over {MOST_SEEDS:,}" for n in sorted(needed)]
    about = "about " if needed.min() <= MOST_SEEDS else ""
    return f"{about}{' to '.join(dict.fromkeys((counts[0], counts[-1])))} seeds would settle it"


def _clauses(table: pd.DataFrame, edges: Mapping[str, int]) -> list[str]:
    clauses, obstacles = [], table.apply(_obstacle, axis=1, args=(edges,))
    for outcome in ("better", "worse", "equal", "inconclusive"):
        for obstacle, rows in table[table["outcome"] == outcome].groupby(obstacles):
            first, *more = dict.fromkeys(rows["reference"])
            against = "the first arm with the same settings" if more else f"'{first}'"
            if outcome == "equal":
                ending = f"equal to {against} to within {rows['margin'].max():.2g}"
            elif outcome == "inconclusive":
                ending = (
                    f"inconclusive against {against} ({obstacle or _seeds(rows['seeds_needed'])})"
                )
            else:
                ending = f"{outcome} than {against}"
            clauses.append(f"{_are(rows.index)} {ending}")
    if len(names := table.index[table["outcome"] == "diverged"]):
        clauses.append(f"{quoted(names)} diverged at every rate")
    return clauses


def text(
    design: Design,
    table: pd.DataFrame,
    edges: Mapping[str, int],
    failing: Mapping[tuple[str, str], list[float]],
) -> str:
    """`failing` has the rates at which one arm lost a run although another trains there."""
    if failed := table["failed"].sum():
        return f"No verdict: {failed} runs failed, so fix the cause and run it again."
    if len(names := table.index[table["outcome"] == "no figure"]):
        return f"No verdict: {design.judging.monitor} of {quoted(names)} is NaN, but not the loss."
    counts = sorted(set(table["seeds"]) - {0}) or [design.first_seeds]
    if counts[0] < 2 or (design.ran_out_of_time and not table["runs"].all()):
        return "No verdict: " + (
            "time ran out before each arm had two seeds."
            if design.ran_out_of_time
            else "one seed can't tell a difference from chance."
        )
    seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    tuned = (arm for arm in design.arms if not (design.has_one_arm and arm == DEFAULTS))
    listed = {tuple(design.listed_rates(arm)) for arm in tuned}
    if fixed := [each[0] for each in listed if len(each) == 1]:
        rates = (
            f"at a rate of {rate_text(fixed[0])}" if len(listed) == 1 else "among the rates tried"
        )
    else:
        best = "once it is tuned" if design.has_one_arm else "with each at its best rate"
        rates = "among the rates tried" if table["on_edge"].any() else best
    sentences = [
        f"By {design.judging.reported} over {seeds} seeds, {rates}, "
        f"{'; '.join(_clauses(table, edges)) or 'the reference diverged'}."
    ]
    for side, end in ((-1, "lowest"), (1, "highest")):
        if names := [name for name, edge in edges.items() if edge == side]:
            sentences.append(
                f"{quoted(names)} did best at the {end} rate tried, so a better one may lie beyond."
            )
    for other in list(dict.fromkeys(other for _, other in failing))[:_MOST_NAMED]:
        lost = {arm: rates for (arm, trainer), rates in failing.items() if trainer == other}
        shown = [f"'{arm}' at {rate_text(rates[0])}" for arm, rates in lost.items()][:_MOST_NAMED]
        shown[0] = shown[0].replace("' at ", "' fails at ", 1)
        sentences.append(f"{_joined(shown)}, where '{other}' trains.")
    if collapsed := table["collapsed"].sum():
        sentences.append(f"{collapsed} of {table['runs'].sum()} runs collapsed to chance.")
    if design.ran_out_of_time:
        sentences.append("Time ran out. The same study with more minutes goes on from here.")
    return " ".join(sentences)
