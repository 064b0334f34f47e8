"""A result's table as text, for the terminal, the notebook and the report alike."""

import math
from typing import TYPE_CHECKING

import pandas as pd

from keras_optim.studies.design import rate_text

if TYPE_CHECKING:
    from keras_optim.studies.result import Result


def _estimate(mean: float, high: float, sign: str = "") -> str:
    """The margin to two digits, and the mean to the same place."""
    margin = high - mean
    if not margin > 0:
        return "–" if math.isnan(mean) else f"{mean:{sign}.4g}"
    places = 1 - math.floor(math.log10(margin))
    if places > 5:
        return f"{mean:{sign}.{2 if sign else 6}g} ± {margin:.1g}"
    return f"{mean:{sign}z.{max(places, 0)}f} ± {margin:.{max(places, 0)}f}"


def _row(row: pd.Series) -> dict[str, str]:
    has_rate = not math.isnan(row.best_rate)
    ends = dict.fromkeys((row.lowest_working_rate, row.highest_working_rate))
    difference = _estimate(row.difference, row.difference_high, "+")
    steps = row.steps_to_target
    return {
        "best rate": rate_text(row.best_rate) + "†" * row.on_edge if has_rate else "–",
        "val. loss": _estimate(row.val_loss, row.val_loss_high),
        "difference": "reference"
        if row.outcome == "reference"
        else difference + "*" * (row.outcome in ("better", "worse")),
        "steps to target": "–"
        if not has_rate
        else "never"
        if math.isinf(steps)
        else f"{steps:.0f}",
        "rates that work": "…".join(map(rate_text, ends)) if has_rate else "–",
        "diverged": f"{row.diverged}/{row.runs}" + (f", {row.failed} failed" if row.failed else ""),
    }


def cells(result: "Result") -> pd.DataFrame:
    return pd.DataFrame([_row(row) for _, row in result.table.iterrows()], result.table.index)


def notes(result: "Result") -> list[str]:
    table, lines = result.table, []
    if result.design.seeds > 1:
        lines.append(
            "± is a 95% interval. Each seed is scored at the rate that another seed chose."
        )
    else:
        lines.append("One seed both chose the rate and scored it, which flatters the loss.")
    if table["outcome"].isin(["better", "worse"]).any():
        lines.append("* A detectable difference from the reference, paired by seed.")
    if table["on_edge"].any():
        lines.append("† On the edge of the grid, so a better rate may lie beyond.")
    if not math.isnan(result.target_loss):
        lines.append(f"The target is a validation loss of {result.target_loss:.4g}.")
    return lines
