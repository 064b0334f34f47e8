"""The contenders of a study: an optimizer's options, and the shape of its learning rate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

import keras_optim
from keras_optim import checks
from keras_optim.interop import keras_internals
from keras_optim.modifiers import MODIFIERS
from keras_optim.optimizers import BY_NAME
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan.design import MEANINGS, parse_value

MOST_ARMS = 100


_KERAS, _OURS = "keras.optimizers.schedules", "keras_optim.schedules"
#: For a run of `n` updates: each schedule's function, and its arguments after the rate.
SCHEDULES: dict[str, Callable[[int], tuple[Any, ...]]] = {
    "step": lambda n: (f"{_OURS}.step_decay", math.ceil(n / 5)),
    "exponential": lambda n: (f"{_KERAS}.ExponentialDecay", n, 0.01),
    "inverse_time": lambda n: (f"{_KERAS}.InverseTimeDecay", n, 9),
    "linear": lambda n: (f"{_KERAS}.PolynomialDecay", n, 0.0),
    "cosine": lambda n: (f"{_KERAS}.CosineDecay", n),
    "one_cycle": lambda n: (f"{_OURS}.one_cycle", n),
    "warmup_stable_decay": lambda n: (f"{_OURS}.warmup_stable_decay", n, n // 10, n // 5),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    name: str
    optimizer_class: Any
    config: dict[str, Any]
    steps: int
    loss_scaling: dict[str, Any] | None = None
    decay_exclusions: tuple[str, ...] = ()
    #: The schedule that the user's optimizer came with, and its highest rate.
    own_schedule: Any = None
    given_rate: float = 1.0
    schedule: str = "constant"
    warmup: int = 0
    #: Whether Adam's correction is applied to the rate.
    corrects_rate: bool = False
    #: Arms of one group are compared with its first.
    group: str = ""
    meaning: str = ""

    def inner(self, learning_rate: Any = 1.0) -> keras.Optimizer:
        optimizer = self.optimizer_class.from_config(
            {**self.config, "learning_rate": learning_rate}
        )
        if self.decay_exclusions:
            optimizer.exclude_from_weight_decay(var_names=self.decay_exclusions)
        return optimizer

    def optimizer(self, learning_rate: Any = 1.0) -> keras.Optimizer:
        if self.loss_scaling:
            return keras.optimizers.LossScaleOptimizer(
                self.inner(learning_rate), **self.loss_scaling
            )
        return self.inner(learning_rate)

    @functools.cached_property
    def classes(self) -> list[Any]:
        """Its modifiers from the outermost on, and last the optimizer that they wrap."""
        layers = [self.inner()] if "wraps" in self.config else []
        while layers and isinstance(layers[-1], keras_optim.Modifier):
            layers.append(layers[-1].wrapped())
        return [type(each) for each in layers] or [self.optimizer_class]

    @property
    def algorithm(self) -> str:
        return "+".join(cls.__name__ for cls in self.classes)

    @property
    def updates(self) -> int:
        return -(-self.steps // (self.config.get("gradient_accumulation_steps") or 1))

    @functools.cached_property
    def own_rates(self) -> np.ndarray:
        """What `own_schedule` gives at each update. It may be any function of the step."""
        if self.own_schedule is None:
            return np.ones(1)
        follower, rates = self.inner(self.own_schedule), np.empty(self.updates)
        per_update = follower.gradient_accumulation_steps or 1
        for update in range(self.updates):
            keras_internals.batch_counter(follower).assign((update + 1) * per_update - 1)
            rates[update] = float(follower.learning_rate)
        if not (np.isfinite(rates).all() and rates.min() >= 0 < rates.max()):
            raise StudyError(
                f"The schedule of '{self.name}' must give finite rates ≥ 0, and not only 0."
            )
        return rates

    @property
    def labels(self) -> dict[str, str]:
        """What the rate's schedule is made from, as run parameters."""
        names = [self.schedule] * (self.schedule in SCHEDULES)
        if (own := self.own_schedule) is not None:
            names.append(getattr(own, "__name__", type(own).__name__))
        labels = {"schedule": " × ".join(names) or "constant", "warmup": str(self.warmup)}
        return labels | ({"correction": "as a schedule"} if self.corrects_rate else {})

    @property
    def is_constant(self) -> bool:
        return self.schedule == "constant" and self.warmup < 2 and self.own_schedule is None

    def has(self, option: str) -> bool:
        return option in ("schedule", "warmup") or option in self.config

    def with_options(self, **options: Any) -> "Arm":
        """Options of the optimizer, `schedule` and `warmup`."""
        names = ("constant", *SCHEDULES)
        options = {k: v.lower() if isinstance(v, str) else v for k, v in options.items()}
        arm = dataclasses.replace(
            self,
            schedule=checks.one_of("schedule", options.pop("schedule", self.schedule), names),
            warmup=checks.integer("warmup", options.pop("warmup", self.warmup), at_least=0),
            config=self.config | options,
        )
        if not options:
            return arm
        checked = arm.inner().get_config()
        return dataclasses.replace(arm, config=arm.config | {key: checked[key] for key in options})


def parse(text: str) -> keras.Optimizer:
    """`name`, `modifier+name`, or either followed by `:option=value,option=value`."""
    names, _, listed = text.lower().partition(":")
    *modifiers, name = map(str.strip, names.split("+"))
    if name not in BY_NAME:
        raise StudyError(
            f"There is no optimizer '{name}'. Choose from {', '.join(BY_NAME)}. A modifier goes "
            "before it, as in lookahead+adamw."
        )
    if unknown := [each for each in modifiers if each not in MODIFIERS]:
        raise StudyError(
            f"There is no modifier '{unknown[0]}'. Choose from {', '.join(MODIFIERS)}."
        )
    options: dict[str, Any] = {}
    for item in filter(str.strip, listed.split(",")):
        key, equals, value = map(str.strip, item.partition("="))
        key = key.replace("-", "_")
        if not equals or key in options:
            raise StudyError(
                f"In '{text}', write each option once, as name:option=value,option=value."
            )
        if key in ("learning_rate", "lr"):
            raise StudyError(f"In '{text}': the study chooses the rate, from its learning rates.")
        options[key] = parse_value(key, value)
    classes = [MODIFIERS[each] for each in reversed(modifiers)]
    own = [{k: options.pop(k) for k in cls.declared_options() if k in options} for cls in classes]
    optimizer = BY_NAME[name](**options)
    for cls, values in zip(classes, own, strict=True):
        optimizer = cls(optimizer, **values)
    return optimizer


def of_optimizer(name: str, optimizer: Any, steps: int) -> Arm:
    """An arm like this optimizer. A schedule keeps its shape, with its peak at the run's rate."""
    optimizer = parse(optimizer) if isinstance(optimizer, str) else optimizer
    inner = keras_internals.unwrap(optimizer)
    if len(inner) != 1 or not isinstance(inner[0], keras.Optimizer):
        raise StudyError(f"'{name}' must be a name or a Keras optimizer with one learning rate.")
    [own] = inner
    config = {**own.get_config(), "name": "optimizer", "learning_rate": 1.0}
    config.pop("learning_rate_scale", None)
    if "groups" in config:
        config["groups"] = [group | {"has_matched": False} for group in config["groups"]]
    patterns, keys = keras_internals.exclusions(own)
    selections = [config.get("weight_decay_exclusions") or {}, *(config.get("groups") or ())]
    if keys or any(selection.get("paths") for selection in selections):
        raise StudyError(
            f"Each run of '{name}' builds a new model, so pick weights by `var_names`."
        )
    loss_scaling = None
    if optimizer is not own:
        loss_scaling = {k: getattr(optimizer, k) for k in ("initial_scale", "dynamic_growth_steps")}
    per_update = own.gradient_accumulation_steps or 1
    if per_update > steps:
        raise StudyError(f"'{name}' accumulates {per_update} batches, but a run has only {steps}.")
    arm = Arm(name, type(own), config, -(-steps // per_update), loss_scaling, tuple(patterns))
    source = keras_internals.rate_source(own)
    arm = Arm(name, type(own), config, steps, loss_scaling, tuple(patterns))
    if isinstance(source, keras.Variable):
        return dataclasses.replace(arm, given_rate=float(source.numpy()))
    arm = dataclasses.replace(arm, own_schedule=source)
    return dataclasses.replace(arm, given_rate=float(arm.own_rates.max()))


def contenders(optimizers: Mapping[str, Any] | Sequence[Any], steps: int) -> list[Arm]:
    if isinstance(optimizers, Mapping):
        return [of_optimizer(str(name), each, steps) for name, each in optimizers.items()]
    arms: list[Arm] = []
    for each in [optimizers] if isinstance(optimizers, str | keras.Optimizer) else optimizers:
        name = getattr(each, "algorithm", type(each).__name__)
        name = "".join(each.split()) if isinstance(each, str) else name
        if not isinstance(each, str | keras_optim.Optimizer):
            name = f"keras.{name}"
        # Two instances of a class differ in ways that a short name can't show.
        twins = sum(arm.name.partition(" #")[0] == name for arm in arms)
        numbered = f"{name} #{twins + 1}" if twins and not isinstance(each, str) else name
        arms.append(of_optimizer(numbered, each, steps))
    return arms


def correction_modes(
    optimizer: Any, steps: int, modes: Sequence[Any] | None, controls: bool
) -> list[Arm]:
    base = of_optimizer("optimizer", optimizer, steps)
    algorithm, option = base.algorithm, getattr(base.classes[-1], "bias_correction", None)
    if option is None:
        able = [name for name, cls in BY_NAME.items() if hasattr(cls, "bias_correction")]
        raise StudyError(
            f"This {algorithm} has no `bias_correction`. Choose from {', '.join(able)}."
        )
    known = tuple(option.modes)

    def in_mode(mode: str) -> Arm:
        arm = base.with_options(bias_correction=checks.one_of("modes", mode, known))
        return dataclasses.replace(arm, name=mode, meaning=MEANINGS.get(mode, ""))

    arms = [in_mode(mode) for mode in modes or known]
    if not controls:
        return arms
    if algorithm not in ("Adam", "AdaBelief", "Yogi") or base.config["weight_decay"]:
        raise StudyError(
            "The controls need Adam, AdaBelief or Yogi without weight decay. For others, "
            "correction is not the same as a schedule."
        )

    def control(name: str, **changes: Any) -> Arm:
        return dataclasses.replace(in_mode("none"), name=name, meaning=MEANINGS[name], **changes)

    warm = control("none+warmup", warmup=max(1, base.updates // 10))
    return [*arms, warm, control("none+schedule", corrects_rate=True)]


def sweep(arms: list[Arm], settings: Mapping[str, Sequence[Any]], grouped: bool) -> list[Arm]:
    """Every arm under every combination of `beta_1`, `beta_2`, `schedule` and `warmup`."""
    for key in settings:
        if not any(arm.has(key) for arm in arms):
            raise StudyError(f"None of these optimizers has a `{key}`.")
    if len(arms) * math.prod(map(len, settings.values())) > MOST_ARMS:
        raise StudyError(f"That is more than the limit of {MOST_ARMS} arms. Sweep fewer settings.")
    swept = {}
    for values, (index, arm) in itertools.product(
        itertools.product(*settings.values()), enumerate(arms)
    ):
        chosen = {key: value for key, value in zip(settings, values, strict=True) if arm.has(key)}
        label = " ".join(f"{key}={v}" for key, v in chosen.items() if len(settings[key]) > 1)
        if arm.warmup:  # The control with warm-up keeps its own, unless that is shorter.
            chosen["warmup"] = max(arm.warmup, chosen.get("warmup", 0))
        # An optimizer without a swept β comes out once, not once for each value.
        swept[index, label] = dataclasses.replace(
            arm.with_options(**chosen), name=f"{arm.name} {label}".strip(), group=label * grouped
        )
    names = [arm.name for arm in swept.values()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StudyError(f"'{repeated[0]}' is listed twice.")
    if any(not 0 < len(name) <= 150 for name in names):
        raise StudyError("An arm's name must have 1 to 150 characters.")
    return list(swept.values())
