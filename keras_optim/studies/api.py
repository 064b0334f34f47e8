"""`ablate` and `compare`."""

import contextlib
import math
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import rich.console
import rich.progress

from keras_optim import checks
from keras_optim.interop import keras_internals
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan import arms, loading, recipes
from keras_optim.studies.plan.options import Options, planned
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.plan.ranges import Range
from keras_optim.studies.plan.settings import as_list
from keras_optim.studies.result import Result
from keras_optim.studies.run import engine, startup
from keras_optim.studies.run.models import Models
from keras_optim.tracking.store.client import Store

#: What `minutes` sets aside for the figure and the verdict.
_REPORT_SECONDS = 5


def ablate(
    problem: Problem | str = "digits-vae",
    *,
    optimizer: Any = "adam",
    modes: Sequence[str] | None = None,
    controls: bool = False,
    **options: Any,
) -> Any:
    """Tune and compare the modes of bias correction, and return the `Result`.

    Args:
        problem: A `Problem`, a built-in one's name, `file.py:function` or `module:function`.
        optimizer: One of ours that has `bias_correction`, or its name.
        modes: Some of "both", "first", "second" and "none". The first is the reference.
        controls: Add two uncorrected arms: with linear warm-up over a tenth of the updates, and
            with the `bias_correction` schedule.
        **options: See `Options`.
    """
    chosen = None if modes is None else as_list("modes", modes)

    def make_arms(steps: int) -> list[arms.Arm]:
        return arms.correction_modes(optimizer, steps, chosen, controls)

    call = {"optimizer": optimizer, "modes": chosen, "controls": controls, **options}
    return _study("ablate", problem, make_arms, Options(**options), call)


def compare(
    optimizers: Sequence[Any] | Mapping[str, Any],
    problem: Problem | str = "digits-classifier",
    **options: Any,
) -> Any:
    """Tune each optimizer, compare it with the first, and return the `Result`.

    A single optimizer is compared with itself as it was given, under the name "defaults".

    Args:
        optimizers: Keras optimizers, or texts such as "rmsprop:momentum=0.9" and
            "lookahead+adamw"; as a dict, under names of your own. Their state is not used.
        problem: As for `ablate`.
        **options: See `Options`.
    """
    call = {"optimizers": optimizers, **options}
    return _study(
        "compare", problem, lambda n: arms.contenders(optimizers, n), Options(**options), call
    )


def _study(
    kind: str,
    source: Problem | str,
    make_arms: Callable[[int], list[arms.Arm]],
    options: Options,
    call: dict[str, Any],
) -> Result | Plan:
    machines, deadline = _machines(options), math.inf
    if options.minutes is not None:
        seconds = 60 * checks.real("minutes", options.minutes, above=0.0)
        deadline = time.monotonic() + seconds - min(_REPORT_SECONDS, seconds / 10)
    if machines.is_parallel:  # Only the workers train, so this process must not claim a GPU.
        os.environ.update({**startup.SHARING, **os.environ})
    plan = planned(kind, loading.problem_from(source), make_arms, options)
    if options.dry_run:
        Models(plan.problem, seeds=1)
        return plan
    if options.output is not None:
        Path(options.output).mkdir(parents=True, exist_ok=True)
    store = Store(options.tracking_uri)
    experiment = store.experiment_name(options.experiment)
    place = {"tracking_uri": store.address, "experiment": experiment}
    plan.design.command = _command(options.command, place) or _as_python(kind, source, call | place)
    with _progress_bar(plan.design.title, options.progress) as progress:
        records = engine.run(
            plan, store, store.experiment_id(experiment), machines, progress, deadline
        )
    result = Result(records)
    result.plan = plan
    result.publish(options.output)
    return result


def _machines(options: Options) -> engine.Machines:
    workers, gpus = checks.integer("workers", options.workers), options.gpus_per_run
    if workers > 256:
        raise StudyError(f"{workers} workers are more than the limit of 256.")
    if options.ray is not None and workers > 1:
        raise StudyError("Give `workers` or `ray`, not both.")
    if gpus is not None and options.ray is None:
        raise StudyError("`gpus_per_run` needs `ray`.")
    return engine.Machines(workers, options.ray, gpus and checks.real("gpus_per_run", gpus))


def _command(given: str | None, place: dict[str, str]) -> str | None:
    """The user's command, with the store that it used, however that was chosen."""
    if not (given or "").startswith("keras-optim "):
        return given
    flags = {f"--{name.replace('_', '-')}": value for name, value in place.items()}
    typed = {word.partition("=")[0] for word in shlex.split(given or "")}
    return " ".join(
        [given or "", *(shlex.join(pair) for pair in flags.items() if pair[0] not in typed)]
    )


def _as_python(kind: str, problem: Problem | str, call: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, keras.Optimizer):
            return recipes.expression(keras_internals.unwrap(value)[0])
        if isinstance(value, Range):
            return f"keras_optim.studies.between({value.low!r}, {value.high!r})"
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key!r}: {text(item)}" for key, item in value.items()) + "}"
        if isinstance(value, Iterable) and not isinstance(value, str):
            return f"[{', '.join(map(text, value))}]"
        return repr(value.item() if isinstance(value, np.generic) else value)

    # These are left out of the command. The address of Ray may hold credentials.
    local = (
        "ray",
        "gpus_per_run",
        "output",
        "progress",
    )
    source = repr(loading.absolute(problem)) if isinstance(problem, str) else "problem"
    listed = ", ".join(
        f"{k}={text(v)}" for k, v in call.items() if k not in local and v is not None
    )
    note = "" if isinstance(problem, str) else f"# `problem` is your Problem {problem.name!r}.\n"
    return f"{note}keras_optim.studies.{kind}(problem={source}, {listed})"


@contextlib.contextmanager
def _progress_bar(title: str, is_shown: bool) -> Iterator[engine.ProgressCallback]:
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=rich.console.Console(stderr=True),
        disable=not is_shown,
        refresh_per_second=2,
    )
    task = bar.add_task(title, total=None)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # Only now, so that an error in the problem is all that is printed.

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
