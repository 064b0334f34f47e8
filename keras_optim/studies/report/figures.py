"""A study's figures: four panels for each group of arms."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.plan.design import rate_text
from keras_optim.studies.report import colours
from keras_optim.tracking.sampling import EARLY_UPDATES

STYLE: Any = {"axes.grid": True, "grid.alpha": 0.25, "legend.frameon": False}
STYLE |= {"axes.spines.right": False, "axes.spines.top": False}
STYLE |= {"axes.titlelocation": "left", "axes.titlesize": 11}
_OWN_STYLE = {**STYLE, "text.parse_math": False}  # Names are the user's text.
_DASHES = ("-", "--", ":", "-.")
#: For each way to lose a rate: Matplotlib's marker, and the same as a character for the key.
_MARKS = {"diverged": "x×", "collapsed": "v▼", "failed": "s■", "stopped": "_–", "off scale": "++"}

#: Each arm's colour and kind of line.
Looks = dict[str, dict[str, Any]]


def _groups(findings: Findings) -> Iterator[Looks]:
    arms = findings.design.arms
    for group in dict.fromkeys(entry.group for entry in arms.values()):
        names = [name for name, entry in arms.items() if entry.group == group]
        dashes = {name: _DASHES[i // len(colours.PALETTE) % 4] for i, name in enumerate(names)}
        yield {n: {"color": colours.of(findings.design, n), "ls": dashes[n]} for n in names}


def _legend(figure: Any, looks: Looks, characters: int) -> None:
    handles = [Line2D([], [], linewidth=2.5, **look) for look in looks.values()]
    columns = max(1, min(len(looks), characters // (max(map(len, looks)) + 8)))
    figure.legend(handles, list(looks), loc="outside lower center", ncols=columns)


def overview(findings: Findings) -> Figure:
    groups = list(_groups(findings))
    rows, columns = (2, 2) if len(groups) == 1 else (1, 4)
    with rc_context(_OWN_STYLE):
        size = (5 * columns, 0.5 + 3.6 * rows * len(groups))
        figure = Figure(size, dpi=110 if len(groups) < 5 else 70, layout="constrained")
        figure.suptitle(findings.design.title, fontweight="bold", x=0.004, ha="left")
        parts = figure.subfigures(len(groups), squeeze=False).flat
        for looks, part in zip(groups, parts, strict=True):
            for draw, axes in zip(_PANELS, part.subplots(rows, columns).flat, strict=True):
                draw(axes, findings, looks)
            _legend(part, looks, 55 * columns)
    return figure


def panels(findings: Findings) -> Iterator[tuple[str, Figure]]:
    """The overview's panels one by one, each with its title, for a page that may be narrow."""
    for looks in _groups(findings):
        for draw in _PANELS:
            with rc_context(_OWN_STYLE):
                figure = Figure((4.8, 3.7 + 0.1 * len(looks)), dpi=150, layout="constrained")
                draw(axes := figure.subplots(), findings, looks)
                _legend(figure, looks, 58)
            yield axes.get_title("left"), figure


def _plain_log(axis: Any, low: float, high: float, text: Any = "{:g}".format) -> None:
    """Ticks of a log axis as plain numbers."""
    steps = (1.0,) if high > 300 * low else (1.0, 3.0) if high > 30 * low else (1.0, 2.0, 5.0)
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=9))
    axis.set_major_formatter(lambda value, _: text(value))
    axis.set_minor_locator(ticker.NullLocator())


def _fit_y(axes: Axes, low: float, high: float, room: tuple[float, ...] = (0.05, 0.05)) -> None:
    """`room` is the share of the range to leave free below and above."""
    if not (np.isfinite([low, high]).all() and low < high):
        return
    if low > 0 and high > 4 * low and "acc" not in axes.get_ylabel():
        axes.set(yscale="log", ylim=(low / (high / low) ** room[0], high * (high / low) ** room[1]))
        _plain_log(axes.yaxis, low, high)
    else:
        axes.set_ylim(low - room[0] * (high - low), high + room[1] * (high - low))


def _draw_curves(axes: Axes, curves: dict[str, Any], looks: Looks, skip: float = 0.07) -> None:
    """Draws the mean over the seeds, in a band from the lowest to the highest."""
    drawn = {arm: frame for arm, frame in curves.items() if not frame.empty}
    for arm, frame in drawn.items():
        marker, colour = "o" if len(frame) < 4 else "", looks[arm]["color"]
        axes.plot(frame.index, frame.mean(axis=1), marker=marker, **looks[arm])
        ends = frame.min(axis=1), frame.max(axis=1)
        axes.fill_between(frame.index, *ends, color=colour, alpha=0.15, linewidth=0)
    # The share `skip` at the start may leave the panel, so that the ends can be told apart.
    if shown := [frame.iloc[int(skip * len(frame)) :] for frame in drawn.values()]:
        _fit_y(axes, min(f.min().min() for f in shown), max(f.max().max() for f in shown))


def _validation(axes: Axes, findings: Findings, looks: Looks) -> None:
    metric = findings.judging.monitor if findings.judging.monitor != "loss" else "val_loss"
    axes.set(title="Validation, tuned", xlabel="step", ylabel=metric)
    _draw_curves(axes, {arm: findings.curves(arm, metric) for arm in looks}, looks)


def _training(axes: Axes, findings: Findings, looks: Looks) -> None:
    axes.set(title="Training, tuned", xlabel="step", ylabel="loss, mean of an epoch")
    _draw_curves(axes, {arm: findings.curves(arm, "epoch_loss") for arm in looks}, looks)


def _results_by_rate(findings: Findings, arm: str) -> pd.Series:
    """A rate that few seeds tried is placed by its distance from the best, on those seeds."""
    runs, judging = findings.arms[arm], findings.judging
    if not (curve := runs.curve):
        return pd.Series(dtype=float)
    best = runs.by_rate(judging.key).iloc[curve.best].mean()
    line = best + judging.sign * pd.Series(curve.rises, curve.rates)
    return line.mask(np.isinf(line) | line.index.isin(list(_unfinished(findings, arm))))


def _unfinished(findings: Findings, arm: str) -> dict[float, str]:
    stopped = (t.learning_rate for t, r in findings.arms[arm].own.items() if r.state == "stopped")
    return dict.fromkeys(stopped, "stopped") | findings.lost_rates(arm)


def _sensitivity(axes: Axes, findings: Findings, looks: Looks) -> None:
    """Every rate shows: one that is off the scale, or lost a run, is marked along the bad side."""
    sign, kinds = findings.judging.sign, set[str]()
    axes.set(title="Result against learning rate", xscale="log", ylabel=findings.judging.monitor)
    if rates := [rate for arm in looks for rate in findings.grids[arm]]:
        axes.set_xlim(min(rates) / 1.4, max(rates) * 1.4)
        _plain_log(axes.xaxis, min(rates), max(rates), rate_text)
    lines = {arm: _results_by_rate(findings, arm) for arm in looks}
    scores = sign * pd.concat(lines.values())
    best, worst_best = scores.min(), pd.Series([(sign * x).min() for x in lines.values()]).max()
    limit = min(scores.max(), best + max(8 * (scores.median() - best), 1.5 * (worst_best - best)))
    row = min(0.045, 0.3 / len(looks))
    for position, (arm, look) in enumerate(looks.items()):
        line, colour = lines[arm], look["color"]
        axes.plot(line.index, line, marker="o", markersize=3.5, **look)
        if findings.choices[arm] and (rate := findings.arms[arm].best.rate):
            axes.plot(rate, line[rate], "o", color=colour, ms=8, mec="white", zorder=3)
        marks = dict.fromkeys(line.index[sign * line > limit], "off scale")
        for rate, kind in (marks | _unfinished(findings, arm)).items():
            place = {"transform": axes.get_xaxis_transform(), "color": colour, "mew": 1.8}
            axes.plot(rate, 0.5 + sign * (0.47 - row * position), _MARKS[kind][0], ms=5.5, **place)
            kinds.add(kind)
    key = ", ".join(f"{_MARKS[kind][1]} {kind}" for kind in sorted(kinds))
    axes.set_xlabel(f"learning rate\n{key}".strip())
    room = (0.05, 0.05 + 1.5 * row * len(looks) * bool(kinds))[::sign]
    low, high = sorted((sign * best, sign * limit))
    _fit_y(axes, low, high, room)


def _step_sizes(axes: Axes, findings: Findings, looks: Looks) -> None:
    reference = next(iter(looks))
    rate = findings.design.step_size_trial(reference).learning_rate
    axes.set(title=f"Step sizes, all at a rate of {rate_text(rate)}", xlabel="step")
    norms = {arm: findings.first_steps(arm, "update_norm").iloc[:EARLY_UPDATES] for arm in looks}
    if findings.design.kind != "ablate":
        axes.set_ylabel("update norm")
        _draw_curves(axes, {arm: each.to_frame() for arm, each in norms.items()}, looks, 0)
        return

    def predicted(arm: str) -> pd.Series:
        factor = findings.first_steps(arm, "correction_factor").iloc[:EARLY_UPDATES]
        rates = findings.first_steps(arm, "learning_rate")
        return factor * rates.reindex(factor.index, method="ffill")

    axes.set(xscale="log", ylabel=f"update norm ÷ that of '{reference.split()[0]}'")
    axes.set_xlabel("step (dots: measured; lines: theory)")
    shown = []
    for arm, look in looks.items():
        ratio = (norms[arm] / norms[reference]).dropna()
        theory = (predicted(arm) / predicted(reference)).dropna()
        axes.plot(theory.index, theory, linewidth=1.2, **look)
        axes.plot(ratio.index, ratio, "o", color=look["color"], markersize=3.5, alpha=0.8, mew=0)
        shown += [*ratio, *theory]
    _plain_log(axes.xaxis, 1, EARLY_UPDATES / 2)
    if positive := [value for value in shown if 0 < value < np.inf]:
        _fit_y(axes, min(positive), max(positive))


_PANELS = (_validation, _training, _sensitivity, _step_sizes)
