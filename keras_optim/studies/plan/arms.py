"""An arm of a study: an optimizer's options, and the shape of its learning rate."""

import dataclasses
import functools
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_optim
from keras_optim import checks
from keras_optim.interop import keras_internals, retuning
from keras_optim.studies.errors import StudyError
from keras_optim.tracking.callback import description


class Expression:
    """A function's name and its arguments, so that a schedule can be both made and printed."""

    def __init__(self, function: str, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


def evaluated(value: Any) -> Any:
    if not isinstance(value, Expression):
        return value
    return pkgutil.resolve_name(value.function)(*map(evaluated, value.arguments))


KERAS, OURS = "keras.optimizers.schedules", "keras_optim.schedules"
#: For a run of `n` updates: each schedule's function, and its arguments after the rate.
SCHEDULES: dict[str, Callable[[int], tuple[Any, ...]]] = {
    "step": lambda n: (f"{OURS}.step_decay", math.ceil(n / 5)),
    "exponential": lambda n: (f"{KERAS}.ExponentialDecay", n, 0.01),
    "inverse_time": lambda n: (f"{KERAS}.InverseTimeDecay", n, 9),
    "linear": lambda n: (f"{KERAS}.PolynomialDecay", n, 0.0),
    "cosine": lambda n: (f"{KERAS}.CosineDecay", n),
    "one_cycle": lambda n: (f"{OURS}.one_cycle", n),
    "warmup_stable_decay": lambda n: (f"{OURS}.warmup_stable_decay", n, n // 10, n // 5),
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

    def inner(self, rate: Any = 1.0) -> keras.Optimizer:
        optimizer = self.optimizer_class.from_config({**self.config, "learning_rate": rate})
        if self.decay_exclusions:
            optimizer.exclude_from_weight_decay(var_names=self.decay_exclusions)
        return optimizer

    def optimizer(self, rate: Any = 1.0) -> keras.Optimizer:
        inner, scaling = self.inner(rate), self.loss_scaling
        return keras.optimizers.LossScaleOptimizer(inner, **scaling) if scaling else inner

    @functools.cached_property
    def classes(self) -> list[Any]:
        """Its modifiers from the outermost on, and last the optimizer that they wrap."""
        layers = [self.inner()] if "wraps" in self.config else []
        while layers and isinstance(layers[-1], keras_optim.Modifier):
            layers.append(layers[-1].wrapped())
        return [type(each) for each in layers] or [self.optimizer_class]

    @functools.cached_property
    def signature(self) -> tuple[type, str]:
        """Arms with equal signatures can share one compiled model."""
        parts = retuning.signature(self.inner()), self.loss_scaling, self.decay_exclusions
        return self.optimizer_class, repr(parts)

    @functools.cached_property
    def parameters(self) -> dict[str, str]:
        """Its runs' parameters in MLflow."""
        names = [self.schedule] * (self.schedule in SCHEDULES)
        if (own := self.own_schedule) is not None:
            names.append(getattr(own, "__name__", type(own).__name__))
        labels = {"schedule": " × ".join(names) or "constant", "warmup": str(self.warmup)}
        labels |= {"correction": "as a schedule"} if self.corrects_rate else {}
        return description.parameters(self.optimizer()) | labels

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
            raise StudyError(f"The schedule of '{self.name}' needs finite rates ≥ 0, not all 0.")
        return rates

    def scheduled(self, rate: Any) -> Any:
        """`rate` itself, or an `Expression` of the study's schedules around it."""
        if self.schedule in SCHEDULES:
            function, *arguments = SCHEDULES[self.schedule](self.updates)
            rate = Expression(function, rate, *arguments)
        if self.warmup > 1:
            rate = Expression(f"{OURS}.linear_warmup", rate, self.warmup)
        betas = self.config.get("beta_1"), self.config.get("beta_2")
        return Expression(f"{OURS}.bias_correction", rate, *betas) if self.corrects_rate else rate

    @functools.cached_property
    def rate_factors(self) -> np.ndarray:
        """The multiple of a run's learning rate at each of its updates."""
        schedule, values = evaluated(self.scheduled(1.0)), np.ones(self.updates)
        if callable(schedule):
            values = keras.ops.convert_to_numpy(schedule(np.arange(self.updates, dtype="int32")))
        return values * (self.own_rates / self.own_rates.max())

    @property
    def is_constant(self) -> bool:
        return self.schedule == "constant" and self.warmup < 2 and self.own_schedule is None

    def has(self, option: str) -> bool:
        return option in ("schedule", "warmup") or option in self.config

    def with_options(self, **options: Any) -> "Arm":
        """Options of the optimizer, `schedule` and `warmup`."""
        options = {k: v.lower() if isinstance(v, str) else v for k, v in options.items()}
        names = ("constant", *SCHEDULES)
        schedule = checks.one_of("schedule", options.pop("schedule", self.schedule), names)
        warmup = checks.integer("warmup", options.pop("warmup", self.warmup), at_least=0)
        unchecked = dataclasses.replace(self, config=self.config | options)
        checked = unchecked.inner().get_config() if options else {}
        config = self.config | {key: checked[key] for key in options}
        return dataclasses.replace(self, config=config, schedule=schedule, warmup=warmup)
