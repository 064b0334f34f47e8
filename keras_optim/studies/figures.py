"""A study's figure: a row of three panels for each group of arms."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from keras_optim.studies.design import rate_text
from keras_optim.tracking.diagnostics import EARLY_UPDATES

if TYPE_CHECKING:
    from keras_optim.studies.result import Result

STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#444444"]

Colours = dict[str, Any]


def overview(result: "Result") -> Figure:
    design = result.design
    groups = list(dict.fromkeys(design.arms.values()))
    with rc_context({**STYLE, "text.parse_math": False}):  # Names are the user's text.
        figure = Figure(
            (13, 0.4 + 4 * len(groups)), dpi=130 if len(groups) < 5 else 80, layout="constrained"
        )
        figure.suptitle(design.title, fontweight="bold", x=0.004, ha="left")
        for group, row in zip(
            groups, figure.subfigures(len(groups), squeeze=False).flat, strict=True
        ):
            arms = [arm for arm in design.arms if design.arms[arm] == group]
            palette = (
                _COLOURS
                if len(arms) <= len(_COLOURS)
                else colormaps["tab20"](np.r_[0:20:2, 1:20:2])
            )
            colours = {arm: palette[index % len(palette)] for index, arm in enumerate(arms)}
            axes = row.subplots(1, 3)
            _loss_curves(axes[0], result, colours)
            _sensitivity(axes[1], result, colours)
            (_step_ratios if design.kind == "ablate" else _step_sizes)(axes[2], result, colours)
            handles = [Line2D([], [], color=colour, linewidth=3) for colour in colours.values()]
            columns = max(1, min(len(arms), 150 // (max(map(len, arms)) + 8)))
            row.legend(handles, arms, loc="outside lower center", ncols=columns)
    return figure


def _plain_log(axis: Any, low: float, high: float, text: Any = "{:g}".format) -> None:
    """Ticks of a log axis as plain numbers."""
    steps = (1.0,) if high > 300 * low else (1.0, 3.0) if high > 30 * low else (1.0, 2.0, 5.0)
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(lambda value, _: text(value))
    axis.set_minor_formatter(ticker.NullFormatter())


def _fit_y(axes: Axes, low: float, high: float) -> None:
    if not (np.isfinite([low, high]).all() and low < high):
        return
    if low > 0 and high > 4 * low:
        axes.set(yscale="log", ylim=(low / 1.1, high * 1.1))
        _plain_log(axes.yaxis, low, high)
    else:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def _band(axes: Axes, curves: pd.DataFrame, colour: Any, **style: Any) -> None:
    """The mean over seeds, between their lowest and highest. A gap in any seed is a gap."""
    mean, low, high = (curves.agg(name, axis=1, skipna=False) for name in ("mean", "min", "max"))
    axes.plot(
        curves.index, mean, color=colour, **{"marker": "o" if len(mean) == 1 else "", **style}
    )
    axes.fill_between(curves.index, low, high, color=colour, alpha=0.18, linewidth=0)


def _draw_curves(
    axes: Axes, curves: dict[str, pd.DataFrame], colours: Colours, skip: float = 0
) -> None:
    """The first `skip` of each curve may leave the panel, so that the ends can be told apart."""
    drawn = {arm: frame for arm, frame in curves.items() if not frame.empty}
    for arm, frame in drawn.items():
        _band(axes, frame, colours[arm])
    if drawn:
        low = min(frame.min().min() for frame in drawn.values())
        _fit_y(axes, low, max(f.iloc[int(skip * len(f)) :].max().max() for f in drawn.values()))


def _loss_curves(axes: Axes, result: "Result", colours: Colours) -> None:
    axes.set(title="Loss at each arm's best rate", xlabel="step", ylabel="validation loss")
    _draw_curves(axes, {arm: result.curves(arm) for arm in colours}, colours, skip=0.07)


def _sensitivity(axes: Axes, result: "Result", colours: Colours) -> None:
    axes.set(title="Loss against learning rate", xscale="log")
    axes.set(xlabel="learning rate", ylabel="final validation loss")
    runs = result.runs[result.runs["arm"].isin(list(colours))]
    for position, (arm, colour) in enumerate(colours.items()):
        rates, choice = result.grids[arm], result.choices[arm]
        losses = pd.DataFrame(result.losses[arm], rates)
        _band(axes, losses, colour, marker="o", markersize=3.5)
        if choice:
            best = (rates[choice.best], losses.iloc[choice.best].mean())
            axes.plot(*best, "o", color=colour, markersize=8, markeredgecolor="white", zorder=3)
        lost = runs["learning_rate"][(runs["arm"] == arm) & (runs["state"] == "diverged")].unique()
        heights = [0.97 - min(0.04, 0.3 / len(colours)) * position] * len(lost)
        axes.plot(lost, heights, "x", color=colour, mew=2, transform=axes.get_xaxis_transform())
    if (runs["state"] == "diverged").any():
        axes.set_xlabel("learning rate (×: a run diverged)")
    lowest, highest = runs["learning_rate"].min(), runs["learning_rate"].max()
    axes.set_xlim(lowest / 1.4, highest * 1.4)
    _plain_log(axes.xaxis, lowest, highest, rate_text)
    finals = np.concatenate([result.losses[arm].ravel() for arm in colours])
    if np.isfinite(finals).any():
        # Runs that ended worse than they began may leave the panel.
        high = max(min(np.nanmax(finals), result.initial_loss), np.nanmedian(finals))
        low, typical = np.nanmin(finals), np.nanquantile(finals, 0.8)
        _fit_y(axes, low, min(high, low + 2 * (typical - low)) if high < 4 * low else high)


def _early(curves: pd.DataFrame) -> pd.DataFrame:
    return curves.iloc[:EARLY_UPDATES]


def _step_sizes(axes: Axes, result: "Result", colours: Colours) -> None:
    axes.set(title="Early steps at each arm's best rate", xlabel="step", ylabel="update norm")
    _draw_curves(axes, {arm: _early(result.curves(arm, "update_norm")) for arm in colours}, colours)


def _step_ratios(axes: Axes, result: "Result", colours: Colours) -> None:
    """At the lowest rate the arms see nearly the same gradients, as the theory assumes."""
    rate, reference = result.design.learning_rates[0], next(iter(colours))
    axes.set(title=f"Early step size at a rate of {rate_text(rate)}", xlabel="step", xscale="log")
    axes.set_ylabel(f"update norm ÷ that of '{reference.split()[0]}'")

    def measured(arm: str) -> pd.DataFrame:
        return result.curves(arm, "update_norm", rate)

    def predicted(arm: str) -> pd.Series:
        factor = result.curves(arm, "correction_factor", rate).mean(axis=1)
        rates = result.curves(arm, "learning_rate", rate).mean(axis=1)
        return factor * rates.reindex(factor.index, method="ffill")

    shown = []
    for arm, colour in colours.items():
        ratio = (measured(arm) / measured(reference)).mean(axis=1).dropna()
        theory = (predicted(arm) / predicted(reference)).dropna()
        axes.plot(theory.index, theory, color=colour, linewidth=1.2)
        axes.plot(ratio.index, ratio, "o", color=colour, markersize=3.5, alpha=0.8, mew=0)
        shown += [*ratio, *theory]
    keys = [
        Line2D([], [], color="grey", marker="o", ms=4, linestyle=""),
        Line2D([], [], color="grey"),
    ]
    axes.legend(
        keys,
        ["measured", "theory, on equal gradients"],
        loc="lower right",
        ncols=2,
        columnspacing=1,
    )
    _plain_log(axes.xaxis, 1, result.design.steps)
    if positive := [value for value in shown if 0 < value < np.inf]:
        _fit_y(axes, min(positive) / 1.6, max(positive))
