"""Findings as text, for the terminal, the notebook, the report and MLflow alike."""

import math

import pandas as pd

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.plan.design import rate_text

NOTHING = "–"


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
    unit = [name for name, size in units.items() if size <= value or size == min(units.values())][
        -1
    ]
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}"


def _time(seconds: float) -> str:
    return _amount(seconds, {"µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600})


def _rate(row: pd.Series) -> str:
    return NOTHING if math.isnan(row.best_rate) else rate_text(row.best_rate) + "†" * row.on_edge


def _frame(findings: Findings, rows: list[dict[str, str]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, findings.table.index)
    return frame.loc[:, (frame != NOTHING).any() | (frame.columns == frame.columns[0])]


def outcomes(findings: Findings) -> pd.DataFrame:
    metric = findings.judging.reported

    def cells(row: pd.Series) -> dict[str, str]:
        return {
            "outcome": row.outcome or NOTHING,
            metric: _estimate(row[metric], row[f"{metric}_high"]),
            "difference": _difference(row.difference, row.difference_low, row.difference_high),
            "seeds": str(row.seeds),
            "best rate": _rate(row),
            "best setting": row.best_setting or NOTHING,
        }

    return _frame(findings, [cells(row) for _, row in findings.table.iterrows()])


def costs(findings: Findings) -> pd.DataFrame:
    def cells(row: pd.Series) -> dict[str, str]:
        steps, ends = row.steps_to_target, (row.lowest_working_rate, row.highest_working_rate)
        reached = "not reached" if math.isinf(steps) else f"{steps:,.0f}"
        has_rate = not math.isnan(row.best_rate)
        endings = ("stopped", "diverged", "collapsed", "failed")
        lost = [f"{row[how]} {how}" for how in endings if row[how]]
        return {
            "steps to target": reached if has_rate else NOTHING,
            "time to target": _time(row.seconds_to_target),
            "a step": _time(row.seconds_per_step),
            "state": _amount(row.state_bytes, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}),
            "rates that work": "…".join(map(rate_text, dict.fromkeys(ends)))
            if has_rate
            else NOTHING,
            "runs": ", ".join([str(row.runs), *lost]),
        }

    return _frame(findings, [cells(row) for _, row in findings.table.iterrows()])


def metrics(findings: Findings) -> pd.DataFrame:
    """Empty if the outcomes show the only metric there is."""
    shown = findings.table[findings.metrics if len(findings.metrics) > 1 else []]
    return shown.map(lambda mean: _estimate(mean, math.nan))


def importance(findings: Findings) -> pd.DataFrame:
    """Empty if nothing but the rate was tuned."""
    rows = findings.importance.set_index("arm")
    cells = {
        "tuned option": rows["option"],
        "mattered": rows["mattered"].map({True: "yes", False: "no"}),
    }
    effect = {f"its effect on {findings.judging.monitor}": rows["effect"].map("{:.2g}".format)}
    return pd.DataFrame(cells | effect)


def tables(findings: Findings) -> dict[str, pd.DataFrame]:
    named = {
        "Outcome": outcomes(findings),
        "What mattered": importance(findings),
        "Every metric": metrics(findings),
        "Cost": costs(findings),
    }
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
        lines.append(
            "† The best rate is the lowest or the highest tried. A better one may lie beyond."
        )
    failures = list(findings.failures.items())
    return lines + [f"Run '{name}' failed: {error}" for name, error in failures[:5]]


def notes(findings: Findings) -> list[str]:
    judging, lines = findings.judging, []
    epoch = "its best epoch" if judging.at == "best" else "its end"
    lines.append(
        f"Each run is judged at {epoch}. {'Higher' if judging.sign < 0 else 'Lower'} is better."
    )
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
    code = "\n".join(f"    {line}" for line in recommended_code(findings).splitlines())
    parts = [findings.design.title, findings.advice, code, findings.verdict]
    parts += [frame.to_string(index_names=False) for frame in tables(findings).values()]
    parts += ["\n".join(f"{name}: {meaning}." for name, meaning in meanings(findings).items())]
    return "\n\n".join(filter(None, [*parts, "\n".join([*notes(findings), *warnings(findings)])]))
