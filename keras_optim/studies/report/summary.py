"""Findings as text, for the terminal, the notebook, the report and MLflow alike."""

import math
import textwrap
from collections.abc import Callable

import pandas as pd

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.plan.design import rate_text

NOTHING = "–"
_SECONDS = {"µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}


def _places(margin: float) -> int:
    """The decimals that give a margin two digits."""
    return 1 - math.floor(math.log10(margin))


def _estimate(mean: float, high: float) -> str:
    if not (margin := high - mean) > 0:
        return NOTHING if math.isnan(mean) else f"{mean:z.4g}"
    if not -3 <= (places := _places(margin)) <= 5:
        return f"{mean:.6g} ± {margin:.1g}"
    return f"{mean:z.{max(places, 0)}f} ± {margin:.{max(places, 0)}f}"


def _difference(mean: float, low: float, high: float) -> str:
    if not high > low:
        return NOTHING if math.isnan(mean) else f"{mean:+z.4g}"
    places = _places((high - low) / 2)
    style = f"+z.{max(places, 0)}f" if -3 <= places <= 5 else "+z.2g"
    return f"{mean:{style}} ({low:{style}} to {high:{style}})"


def _amount(value: float, units: dict[str, float]) -> str:
    if not math.isfinite(value):
        return NOTHING
    unit = max(units, key=lambda name: units[name] if units[name] <= value else -units[name])
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}"


def _frame(findings: Findings, cells: Callable[[pd.Series], dict[str, str]]) -> pd.DataFrame:
    """A row of `cells` for each arm, without the later columns that are empty."""
    frame = findings.table.apply(cells, axis=1, result_type="expand")
    return frame.loc[:, (frame != NOTHING).any() | (frame.columns == frame.columns[0])]


def outcomes(findings: Findings) -> pd.DataFrame:
    metric = findings.judging.reported

    def cells(row: pd.Series) -> dict[str, str]:
        return {
            "outcome": row.outcome or NOTHING,
            metric: _estimate(row[metric], row[f"{metric}_high"]),
            "difference": _difference(row.difference, row.difference_low, row.difference_high),
            "seeds": str(row.seeds),
            "best rate": rate_text(row.best_rate) + "†" * row.on_edge if row.seeds else NOTHING,
            "best setting": row.best_setting or NOTHING,
        }

    return _frame(findings, cells)


def costs(findings: Findings) -> pd.DataFrame:
    def cells(row: pd.Series) -> dict[str, str]:
        steps = row.steps_to_target
        ends = sorted({row.lowest_working_rate, row.highest_working_rate})
        reached = "not reached" if math.isinf(steps) else f"{steps:,.0f}"
        endings = ("stopped", "diverged", "collapsed", "failed")
        lost = [f"{row[how]} {how}" for how in endings if row[how]]
        return {
            "steps to target": reached if row.seeds else NOTHING,
            "time to target": _amount(row.seconds_to_target, _SECONDS),
            "a step": _amount(row.seconds_per_step, _SECONDS),
            "state": _amount(row.state_bytes, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}),
            "rates that work": "…".join(map(rate_text, ends)) if row.seeds else NOTHING,
            "runs": ", ".join([str(row.runs), *lost]),
        }

    return _frame(findings, cells)


def tables(findings: Findings) -> dict[str, pd.DataFrame]:
    tuned = findings.importance.set_index("arm")
    mattered = tuned["option"].to_frame("tuned option")
    mattered["mattered"] = ["yes" if each else "no" for each in tuned["mattered"]]
    mattered[f"its effect on {findings.judging.monitor}"] = [f"{x:.2g}" for x in tuned["effect"]]
    # If there is only one metric, the outcomes show it.
    metrics = findings.table[findings.metrics if len(findings.metrics) > 1 else []]
    named = {"Outcome": outcomes(findings), "What mattered": mattered}
    named |= {"Every metric": metrics.map(_estimate, high=math.nan), "Cost": costs(findings)}
    return {title: frame for title, frame in named.items() if not frame.empty}


def settings(findings: Findings) -> pd.DataFrame:
    """Every option of each arm's best run: options by arms."""
    params = {name: dict(arm.featured.params) for name, arm in findings.arms.items()}
    frame = pd.DataFrame(params).drop(["arm", "seed", "problem"], errors="ignore").fillna(NOTHING)
    first = frame.index.isin(["optimizer", "learning_rate"])
    return pd.concat([frame[first].sort_index(ascending=False), frame[~first].sort_index()])


def meanings(findings: Findings) -> dict[str, str]:
    """What the names of an ablation's arms stand for."""
    arms = findings.design.arms
    return {name.split()[0]: entry.meaning for name, entry in arms.items() if entry.meaning}


def warnings(findings: Findings) -> list[str]:
    lines = list(findings.design.warnings)
    if findings.design.seeds == 1:
        lines.append("One seed both chose the rate and scored it, which flatters the result.")
    if findings.table["on_edge"].any():
        lines.append("† The best rate is the lowest or highest tried. A better one may lie beyond.")
    failures = list(findings.failures.items())
    return lines + [f"Run '{name}' failed: {error}" for name, error in failures[:5]]


def notes(findings: Findings) -> list[str]:
    judging, better = findings.judging, "Higher" if findings.judging.sign < 0 else "Lower"
    epoch = "its best epoch" if judging.at == "best" else "its end"
    lines = [f"Each run is judged at {epoch}. {better} is better."]
    if judging.reported != judging.monitor:
        lines.append(f"Rates and settings were chosen by {judging.monitor}.")
    if findings.table["seeds"].max() > 1:
        lines.append("Intervals are 95%. That of a difference also allows for imperfect tuning.")
    if findings.table["seeds"].nunique() > 1:
        lines.append("A difference is taken over the seeds that both arms have.")
    if not math.isnan(findings.target):
        lines.append(f"The target is a {judging.monitor} of {findings.target:.4g}.")
    return lines


def recommended_code(findings: Findings) -> str:
    return findings.code(findings.best_arm) if findings.advice and findings.best_arm else ""


def plain(findings: Findings) -> str:
    code = textwrap.indent(recommended_code(findings), "    ")
    parts = [findings.design.title, findings.advice, code, findings.verdict]
    parts += [frame.to_string(index_names=False) for frame in tables(findings).values()]
    parts += ["\n".join(f"{name}: {meaning}." for name, meaning in meanings(findings).items())]
    return "\n\n".join(filter(None, [*parts, "\n".join([*notes(findings), *warnings(findings)])]))
