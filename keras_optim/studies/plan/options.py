"""The keyword arguments of a study, and the plan that they lead to."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

import keras

from keras_optim import checks
from keras_optim.studies.errors import StudyError, check_limit
from keras_optim.studies.plan import contenders, recipes, settings
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.design import DEFAULTS, LOOKS, MEANINGS, ArmDesign, Design, Judging
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.plan.settings import as_list


@dataclasses.dataclass(kw_only=True)
class Options:
    """The keyword arguments of `ablate` and `compare`.

    Args:
        learning_rates: Rates that every arm trains with every seed. By default a search finds
            each arm's own.
        extend: The most rates that are added past each end of those, while a best rate is there.
        seeds: Exactly this many. One gives figures but no verdict. By default every arm gets
            three, and up to ten while its comparison is open.
        minutes: Stop after this long, with the best answer so far. A later call goes on from there.
        prune: Whether the search stops a run that is far behind the best of the same arm.
        epochs: By default the problem's own.
        monitor, mode: The metric to judge by, and whether "min" or "max" is better, as in Keras.
        at: Judge a run at its "last" epoch or at its "best".
        margin: How close two arms must be shown to be, to count as equal. By default 1%.
        target: The monitor's value to count steps to, or the name of the arm that sets it. By
            default the best arm does.
        tune: Options, `schedule`, `warmup`, `batch_size` and keywords of `build_model`, each with
            a list or a range (`between`) to try within every arm that has it. Under an arm's
            name, a dict of the same for that arm alone, which may also list its `learning_rate`.
        budget: The most combinations of those that any arm tries: 12, or 30 with a range.
        beta_1, beta_2, schedules, warmup: A value, or several that each make an arm of their own.
            `schedules` are "constant" or names in `arms.SCHEDULES`, and `warmup` counts updates.
        tracking_uri, experiment: Where the runs go.
        workers: Local processes to train in.
        ray: The address of a Ray cluster to train on.
        gpus_per_run: On Ray. By default 1 if the cluster has any, or can start any.
        output: The folder for the figure, or None to save no file.
        progress: Whether to show a progress bar.
        dry_run: Return the `Plan` instead of running it.
        command: How to reproduce the study, for the report.
    """

    learning_rates: float | Sequence[float] | None = None
    extend: int = 3
    seeds: int | None = None
    minutes: float | None = None
    prune: bool = True
    epochs: int | None = None
    monitor: str = "val_loss"
    mode: str = "auto"
    at: str = "last"
    margin: float | None = None
    target: float | str | None = None
    tune: Mapping[str, Any] | None = None
    budget: int | None = None
    beta_1: float | Sequence[float] | None = None
    beta_2: float | Sequence[float] | None = None
    schedules: str | Sequence[str] | None = None
    warmup: int | Sequence[int] | None = None
    tracking_uri: str | None = None
    experiment: str | None = None
    workers: int = 1
    ray: str | None = None
    gpus_per_run: float | None = None
    output: str | Path | None = "results"
    progress: bool = True
    dry_run: bool = False
    command: str | None = None

    def __post_init__(self) -> None:
        check_limit(checks.integer("workers", self.workers), "workers")
        if self.ray is not None and self.workers > 1:
            raise StudyError("Give `workers` or `ray`, not both.")
        if self.gpus_per_run is not None and self.ray is None:
            raise StudyError("`gpus_per_run` needs `ray`.")
        checks.real("gpus_per_run", self.gpus_per_run or 0)
        checks.real("minutes", 1 if self.minutes is None else self.minutes, above=0.0)

    @property
    def is_parallel(self) -> bool:
        return self.workers > 1 or self.ray is not None


def planned(kind: str, problem: Problem, make_arms: Callable, options: Options) -> Plan:
    rates = _rates(options.learning_rates)
    extend = checks.integer("extend", options.extend, at_least=0) if len(rates) > 1 else 0
    epochs = problem.epochs if options.epochs is None else checks.integer("epochs", options.epochs)
    check_limit(steps := epochs * problem.steps_per_epoch, "steps in a run")
    arms, spaces = _arms(kind, make_arms(steps), problem, options)
    has_range = any(math.isinf(settings.size(space)) for space in spaces.values())
    budget = (30 if has_range else 12) if options.budget is None else options.budget
    check_limit(checks.integer("budget", budget), "settings")
    first, *others = arms.values()
    if not others:
        given = dataclasses.replace(first, name=DEFAULTS, meaning=MEANINGS[DEFAULTS])
        arms = {DEFAULTS: given} | arms
        spaces = {DEFAULTS: {"learning_rate": first.given_rate}} | spaces
    entries = {}
    for name, arm in arms.items():
        own_rates = _rates(spaces[name].pop("learning_rate", None))
        check_limit(len(own_rates) or len(rates) + 2 * extend, "learning rates")
        entries[name] = ArmDesign([], arm.group, arm.meaning, recipes.stored(arm), own_rates)

    algorithm = first.parameters["optimizer"]
    subject = "Optimizers" if others else algorithm
    subject = f"Bias correction in {algorithm}" if kind == "ablate" else subject
    design = Design(
        kind=kind,
        title=f"{subject} on {problem.name}",
        problem=problem.name,
        backend=keras.config.backend(),
        epochs=epochs,
        steps=steps,
        arms=entries,
        learning_rates=rates,
        seeds=LOOKS[-1] if options.seeds is None else checks.integer("seeds", options.seeds),
        extend=extend,
        command=options.command or "",
        judging=_judging(options, problem, list(entries)),
        adds_seeds=options.seeds is None,
        has_one_arm=not others,
    )
    # A keyword of `build_model` without a default takes the first value that is tried.
    [tuned] = settings.first(spaces[list(arms)[-1]], 0, {})
    required = {k: v for k, v in tuned.items() if problem.keywords.get(k) is Parameter.empty}
    plan = Plan(design, problem.changed(required), arms, spaces, budget)
    check_limit(plan.runs, "runs")
    for name, arm in arms.items():
        own = arm.config | {"schedule": arm.schedule, "warmup": arm.warmup}
        for values in settings.first(spaces[name], budget, plan.problem.keywords | own):
            plan.add_setting(name, values)
        for values in plan.extremes(name):
            plan.arm_with(name, values)
    return plan


def _rates(given: Any) -> list[float]:
    listed = [] if given is None else as_list("learning_rates", given)
    return sorted({float(f"{checks.real('learning_rates', r, above=0.0):.6g}") for r in listed})


def _arms(
    kind: str, given: list[Arm], problem: Problem, options: Options
) -> tuple[dict[str, Arm], dict[str, settings.Space]]:
    swept: dict[str, Any] = {"beta_1": options.beta_1, "beta_2": options.beta_2}
    swept |= {"schedule": options.schedules, "warmup": options.warmup}
    values = {name: as_list(name, value) for name, value in swept.items() if value is not None}
    arms = contenders.sweep(given, values, grouped=kind == "ablate")
    if not arms or (kind == "ablate" and len(given) < 2):
        raise StudyError("A study needs an optimizer, and an ablation at least two modes.")
    if [arm.name for arm in arms] == [DEFAULTS]:
        raise StudyError(f"'{DEFAULTS}' names what a single arm is compared with. Rename yours.")
    spaces = settings.spaces(arms, problem.keywords, options.tune)
    for arm, space in spaces.items():
        if clash := {*values, *["bias_correction"] * (kind == "ablate")} & space.keys():
            raise StudyError(f"`{clash.pop()}` is set for '{arm}', and so can't be tuned as well.")
    return {arm.name: arm for arm in arms}, spaces


def _judging(options: Options, problem: Problem, names: list[str]) -> Judging:
    if isinstance(target := options.target, str):
        checks.one_of("target", target, tuple(names))
    elif target is not None:
        checks.real("target", target, above=-float("inf"))
    return Judging(
        monitor=str(options.monitor).strip(),
        mode=checks.one_of("mode", options.mode, ("auto", "min", "max")),
        at=checks.one_of("at", options.at, ("last", "best")),
        margin=None if options.margin is None else checks.real("margin", options.margin),
        target=target if isinstance(target, str | None) else float(target),
        has_test="test" in problem.sources,
    )
