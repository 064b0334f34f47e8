"""Findings in the terminal: what to use, and then the evidence."""

import math

import numpy as np
import pandas as pd
import rich.box
import rich.console
import rich.table

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.report import summary

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 24


def _table(cells: pd.DataFrame) -> rich.table.Table:
    table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    table.add_column("arm", overflow="fold")
    for column in cells.columns:
        table.add_column(column, justify="right", overflow="fold")
    for arm, row in cells.iterrows():
        table.add_row(str(arm), *row)
    return table


def _curves(findings: Findings) -> pd.DataFrame:
    """Each arm's mean curves as bars. A bar's height is its rank among those of all arms."""
    columns = {}
    judging, arms = findings.judging, findings.arms
    for title, metric in {"training loss": "epoch_loss", judging.monitor: judging.key}.items():
        means = pd.DataFrame({arm: findings.curves(arm, metric).mean(axis=1) for arm in arms})
        places = np.linspace(0, len(means) - 1, min(len(means), _WIDTH), dtype=int)
        shown = means.sort_index().iloc[np.unique(places)]
        ranks = shown.stack().dropna().rank(pct=True)
        bars = ranks.map(lambda rank: _BARS[math.ceil(rank * len(_BARS)) - 1])
        columns[f"{title} over the run"] = bars.groupby(level=1).agg("".join)
    return pd.DataFrame(columns, list(findings.arms)).fillna(summary.NOTHING)


def _listed(options: pd.Series) -> str:
    return ", ".join(
        f"{name}={value}" for name, value in options.items() if value != summary.NOTHING
    )


def show(findings: Findings) -> None:
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200

    def say(text: str, style: str = "") -> None:
        if text:
            console.print(f"\n{text}", style=style, soft_wrap=True)

    say(findings.design.title, "bold")
    say(findings.advice, "bold")
    say(summary.recommended_code(findings), "bold cyan")
    say(findings.verdict)
    say("\n".join(summary.warnings(findings)), "yellow")
    for cells in (*summary.tables(findings).values(), _curves(findings)):
        console.print("", _table(cells))
    say("\n".join(f"{name} {meaning}." for name, meaning in summary.meanings(findings).items()))
    settings = summary.settings(findings)
    is_shared = settings.nunique(axis=1) == 1
    say("\n".join(f"{arm}: {_listed(own)}" for arm, own in settings[~is_shared].items()))
    if is_shared.any():
        say(f"All arms: {_listed(settings[is_shared].iloc[:, 0])}", "dim")
    say(" ".join(summary.notes(findings)), "dim")
