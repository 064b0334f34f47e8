"""What the experiments share: their flags, descent on a known gradient, and logging."""

import argparse
import os
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from keras_optim import studies
from keras_optim.tracking import Series, Store

QUICK = {"epochs": 1, "seeds": 1, "learning_rates": [1e-3]}


class Experiment:
    """Reads the flags, and logs to the MLflow experiment that is named after the script."""

    def __init__(self, script, question, **flags):
        parser = argparse.ArgumentParser(description=question)
        parser.add_argument("--quick", action="store_true", help="a size for the tests")
        parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
        parser.add_argument("--workers", type=int, default=1, help="processes to train in")
        for name, settings in flags.items():
            parser.add_argument(f"--{name}", **settings)
        self.flags = parser.parse_args()
        self.quick = self.flags.quick
        self.name = Path(script).stem
        self.store = Store()
        self.id = self.store.experiment_id(self.name)
        self.flags.output.mkdir(parents=True, exist_ok=True)
        matplotlib.rcParams.update(studies.STYLE)

    def log(self, name, **curves):
        """One run, with a metric for each curve."""
        series = Series()
        for key, values in curves.items():
            for step, value in enumerate(np.atleast_1d(values)):
                series.add(key, value, step)
        return self.store.log_run(self.id, name, series)

    def study(self, function, *arguments, quick=QUICK, **options):
        """Run `ablate` or `compare`, and print its table. `quick` has the quick size's options."""
        options |= quick if self.quick else {}
        place = {"experiment": self.name, "output": None, "workers": self.flags.workers}
        result = function(*arguments, **place | options)
        print(f"\n{result}\n")
        return result

    def finish(self, figure, name=None, **findings):
        """Print and log the numbers that answer the question, and save the figure."""
        self.findings = findings
        for key, value in findings.items():
            print(f"{key}: {value:.4g}")
        path = self.flags.output / f"{name or self.name}.png"
        figure.savefig(path, dpi=100)
        self.store.log_figure(self.log("findings", **findings), figure)
        print(f"Figure: {path}")


def panels(*titles, rows=1):
    figure = Figure((4.4 * len(titles) / rows, 3.7 * rows), layout="constrained")
    axes = figure.subplots(rows, len(titles) // rows, squeeze=False).ravel()
    for each, title in zip(axes, titles, strict=True):
        each.set_title(title)
    return figure, axes


def interval(values):
    """The mean over seeds, and half the width of its 95% interval."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return values.mean(), np.nan
    return values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def finals(result, arm, metric="val_loss"):
    """For each seed, the last value of the run that the arm is judged by."""
    return result.curves(arm, metric).ffill().iloc[-1].to_numpy()


def by_rate(result, arm, metric="val_loss"):
    """A table of rates by seeds. A run that diverged has NaN."""
    runs = result.runs.query("arm == @arm and state != 'first steps'")
    values = runs[metric].where(runs["state"] == "finished")
    return runs.assign(value=values).pivot(index="learning_rate", columns="seed", values="value")


def descend(optimizer, gradient, start, steps, constraint=None):
    """The path of the weights, the start included. `gradient` maps weights to their gradient."""
    weights = keras.Variable(np.array(start, "float32"))
    weights.constraint = constraint
    path = [weights.numpy()]
    for _ in range(steps):
        optimizer.apply([np.array(gradient(path[-1]), "float32")], [weights])
        path.append(weights.numpy())
    return np.array(path, "float64")


def steps_until(condition):
    """The first step from which the condition always holds, or NaN if it does not at the end."""
    failing = np.flatnonzero(~np.asarray(condition))
    return np.nan if not condition[-1] else failing[-1] + 1 if len(failing) else 0


def draw_paths(axes, loss, paths, x_limits, y_limits):
    """Paths over the contours of `loss`, which takes a pair of arrays."""
    grid = np.meshgrid(np.linspace(*x_limits, 200), np.linspace(*y_limits, 200))
    heights = loss(grid)
    levels = np.unique(np.quantile(heights, np.linspace(0.05, 0.98, 14) ** 2))
    axes.contour(*grid, heights, levels, colors="0.8", linewidths=0.8, linestyles="solid")
    for label, path in paths.items():
        [line] = axes.plot(*path.T, ".-", markersize=3, linewidth=1, label=label)
        axes.plot(*path[-1], "o", color=line.get_color(), markeredgecolor="white", markersize=8)
    axes.set(xlim=x_limits, ylim=y_limits, xlabel="w₁", ylabel="w₂")
    axes.grid(False)
    axes.legend(fontsize=9)
