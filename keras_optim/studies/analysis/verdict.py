"""A study's finding in words."""

import math
from collections.abc import Iterable, Iterator, Mapping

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
    return _joined(shown or [""])


def _span(numbers: Iterable[float]) -> str:
    texts = [f"{n:.0f}" if n <= MOST_SEEDS else f"over {MOST_SEEDS:,}" for n in sorted(numbers)]
    return " to ".join(dict.fromkeys((texts[0], texts[-1])))


def _clauses(table: pd.DataFrame, edges: Mapping[str, int]) -> Iterator[str]:
    def obstacle(row: pd.Series) -> str:
        """Why a comparison is inconclusive, if more seeds would not settle it."""
        if row.name in edges or row.reference in edges:
            return "a wider range of rates is needed"
        return "the rates tried lie too far apart to tell" if math.isnan(row.seeds_needed) else ""

    obstacles = table.apply(obstacle, axis=1).where(table["outcome"] == "inconclusive", "")
    for outcome in ("better", "worse", "equal", "inconclusive"):
        for reason, rows in table[table["outcome"] == outcome].groupby(obstacles):
            first, *more = dict.fromkeys(rows["reference"])
            other = "the first arm with the same settings" if more else f"'{first}'"
            about = "about " * bool(rows["seeds_needed"].min() <= MOST_SEEDS)
            reason = reason or f"{about}{_span(rows['seeds_needed'])} seeds would settle it"
            endings = {"equal": f"to {other} to within {rows['margin'].max():.2g}"}
            endings["inconclusive"] = f"against {other} ({reason})"
            verb = "is" if len(rows) == 1 else "are"
            yield f"{quoted(rows.index)} {verb} {outcome} {endings.get(outcome, f'than {other}')}"
    if len(names := table.index[table["outcome"] == "diverged"]):
        yield f"{quoted(names)} diverged at every rate"


def _tuning(design: Design, table: pd.DataFrame) -> str:
    """How well the arms were tuned, in a few words."""
    tuned = (arm for arm in design.arms if not (design.has_one_arm and arm == DEFAULTS))
    listed = {tuple(design.listed_rates(arm)) for arm in tuned}
    fixed = [rates[0] for rates in listed if len(rates) == 1]
    if fixed and len(listed) == 1:
        return f"at a rate of {rate_text(fixed[0])}"
    best = "once it is tuned" if design.has_one_arm else "with each at its best rate"
    return "among the rates tried" if fixed or table["on_edge"].any() else best


def sentences(design: Design, table: pd.DataFrame, edges: dict, failing: dict) -> Iterator[str]:
    """`failing` has, for a pair of arms, the rates at which only the first lost a run."""
    seeds = set(table["seeds"]) - {0} or {design.first_seeds}
    if failed := table["failed"].sum():
        yield f"No verdict: {failed} runs failed, so fix the cause and run it again."
    elif len(names := table.index[table["outcome"] == "no figure"]):
        yield f"No verdict: {design.judging.monitor} of {quoted(names)} is NaN, but not the loss."
    elif design.ran_out_of_time and (min(seeds) < 2 or not table["runs"].all()):
        yield "No verdict: time ran out before each arm had two seeds."
    elif min(seeds) < 2:
        yield "No verdict: one seed can't tell a difference from chance."
    else:
        yield f"By {design.judging.reported} over {_span(seeds)} seeds, {_tuning(design, table)},"
        yield f"{'; '.join(_clauses(table, edges)) or 'the reference diverged'}."
        for side, end in ((-1, "lowest"), (1, "highest")):
            if arms := quoted(name for name, edge in edges.items() if edge == side):
                yield f"{arms} did best at the {end} rate tried, so a better one may lie beyond."
        for other in list(dict.fromkeys(other for _, other in failing))[:_MOST_NAMED]:
            lost = [f"'{a}' at {rate_text(r[0])}" for (a, b), r in failing.items() if b == other]
            listed = _joined(lost[:_MOST_NAMED]).replace("' at ", "' fails at ", 1)
            yield f"{listed}, where '{other}' trains."
        if collapsed := table["collapsed"].sum():
            yield f"{collapsed} of {table['runs'].sum()} runs collapsed to chance."
        if design.ran_out_of_time:
            yield "Time ran out. The same study with more minutes goes on from here."
