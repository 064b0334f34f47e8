"""Settling what a study judges by, and which stored runs are its own."""

import dataclasses
import functools
import math

import numpy as np

import keras_optim
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan import fingerprint
from keras_optim.studies.plan.design import Design, Judging
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.run.pool import Executor, WorkerRequest

#: Trial losses this close are the same work on a device that sums in no fixed order.
_SAME_BEHAVIOUR = 1e-3


def describe(plan: Plan, execute: Executor) -> None:
    """Examine the problem, and fill in the design's `judging`, `work` and `probe`."""
    design, problem = plan.design, plan.problem
    data = fingerprint.of_problem(problem)
    batches = {what: fingerprint.of_first_batches(each) for what, each in problem.sources.items()}
    if batches["train"] is None:
        design.warnings.append(
            "`train` gives other batches each time it is read, so the arms don't see the same "
            "ones. Make it a function of the seed for narrower intervals."
        )
    [(model, probe, metrics)] = execute([WorkerRequest("examine")])
    design.judging = judging = _settled(design.judging, metrics | {"loss": "min"})
    # Only a run that keeps its best epoch depends on what is monitored.
    keeps = (judging.monitor, judging.mode) if judging.at == "best" else None
    version = keras_optim.__version__
    design.work = fingerprint.of(data, batches, model, design.epochs, keeps, version)
    pairs = zip(("validation", "train"), probe, strict=True)
    design.probe = [loss if batches[what] else math.nan for what, loss in pairs]


def _settled(judging: Judging, metrics: dict[str, str | None]) -> Judging:
    monitor = judging.monitor if judging.monitor in metrics else f"val_{judging.monitor}"
    if monitor not in metrics:
        raise StudyError(f"There is no metric '{judging.monitor}'. Monitor {', '.join(metrics)}.")
    if not (mode := metrics[monitor] if judging.mode == "auto" else judging.mode):
        raise StudyError(f"Is a lower or a higher '{monitor}' better? `mode` is 'min' or 'max'.")
    return dataclasses.replace(judging, monitor=monitor, mode=mode)


def identify(plan: Plan, earlier: list[Design]) -> None:
    """Fill in `setup` and `study`, and what earlier studies found out about the same arms."""
    design = plan.design
    is_same = functools.partial(np.allclose, rtol=_SAME_BEHAVIOUR, atol=0, equal_nan=True)
    if alike := [other for other in earlier if is_same(other.probe, design.probe)]:
        design.setup, design.probe = alike[0].setup, alike[0].probe
    else:
        design.setup = fingerprint.of(design.work, design.probe)
        if earlier:
            design.warnings.append(
                "The problem reads like that of an earlier study but computes other losses, so "
                "no runs were reused."
            )
    known = [(name, entry) for other in alike for name, entry in other.arms.items()]
    starts = {entry.settings[0].key: entry.start for _, entry in known if entry.start}
    colours = {name: entry.colour for name, entry in known if entry.colour is not None}
    for name, entry in design.arms.items():
        entry.start = starts.get(entry.settings[0].key)
        entry.colour = colours.setdefault(name, max(colours.values(), default=-1) + 1)
    # Rates, seeds and the budget stay out of the ID, so that a study can be widened.
    keys = [(entry.group, entry.settings[0].key) for entry in design.arms.values()]
    judged = (design.judging.monitor, design.judging.mode)
    design.study = fingerprint.of(design.setup, design.kind, keys, judged, plan.spaces)
