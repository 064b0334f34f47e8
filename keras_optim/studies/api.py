"""`ablate` and `compare`."""

import contextlib
import functools
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.console
from rich import progress as bars

from keras_optim.studies.plan import contenders, loading, recipes
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.options import Options, planned
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.plan.settings import as_list
from keras_optim.studies.records.runs import Records
from keras_optim.studies.result import Result
from keras_optim.studies.run import engine, startup
from keras_optim.studies.run.models import Models
from keras_optim.tracking.store.client import Store

#: What `minutes` sets aside for the figure and the verdict.
_REPORT_SECONDS = 5
#: These are left out of the command that reproduces a study. Ray's address may hold credentials.
_LOCAL = ("ray", "gpus_per_run", "output", "progress")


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
    modes = None if modes is None else as_list("modes", modes)
    own = {"optimizer": optimizer, "modes": modes, "controls": controls}
    return _study("ablate", problem, contenders.correction_modes, own, options)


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
    return _study("compare", problem, contenders.of_optimizers, {"optimizers": optimizers}, options)


def _study(
    kind: str, source: Problem | str, make_arms: Callable[..., list[Arm]], own: dict, given: dict
) -> Any:
    options = Options(**given)
    seconds = 60 * (options.minutes or math.inf)
    deadline = time.monotonic() + seconds - min(_REPORT_SECONDS, seconds / 10)
    if options.is_parallel:  # Only the workers train, so this process must not claim a GPU.
        os.environ.update({**startup.SHARING, **os.environ})
    plan = planned(kind, loading.problem_from(source), functools.partial(make_arms, **own), options)
    if options.dry_run:
        Models(plan.problem, seeds=1)
        return plan
    if options.output is not None:
        Path(options.output).mkdir(parents=True, exist_ok=True)
    store = Store(options.tracking_uri)
    place = {"tracking_uri": store.address, "experiment": store.experiment_name(options.experiment)}
    arguments = {k: v for k, v in (own | given | place).items() if k not in _LOCAL}
    plan.design.command = _command(options.command, place) or _code(kind, source, arguments)
    records = Records(store, store.experiment_id(place["experiment"]), plan.design)
    with _progress_bar(plan.design.title, options.progress) as progress:
        engine.run(plan, records, options, progress, deadline)
    result = Result(records)
    result.plan = plan
    result.publish(options.output)
    return result


def _command(given: str | None, place: dict[str, str]) -> str | None:
    """The user's command, with the store that it used, however that was chosen."""
    if not (given and given.startswith("keras-optim ")):
        return given
    flags = {f"--{name.replace('_', '-')}": value for name, value in place.items()}
    typed = {word.partition("=")[0] for word in shlex.split(given)}
    return " ".join([given, *(shlex.join(pair) for pair in flags.items() if pair[0] not in typed)])


def _code(kind: str, problem: Problem | str, arguments: dict[str, Any]) -> str:
    source = repr(loading.absolute(problem)) if isinstance(problem, str) else "problem"
    shown = (f"{k}={recipes.text(v)}" for k, v in arguments.items() if v is not None)
    note = "" if isinstance(problem, str) else f"# `problem` is your Problem {problem.name!r}.\n"
    return f"{note}keras_optim.studies.{kind}(problem={source}, {', '.join(shown)})"


@contextlib.contextmanager
def _progress_bar(title: str, is_shown: bool) -> Iterator[engine.Progress]:
    columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
    columns += [bars.MofNCompleteColumn(), bars.TimeElapsedColumn()]
    console = rich.console.Console(stderr=True)
    bar = bars.Progress(*columns, console=console, disable=not is_shown, refresh_per_second=2)
    task = bar.add_task(title, total=None)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # Only now, so that an error in the problem is all that is printed.

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
