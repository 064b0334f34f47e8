"""Schedules for the rate or any option. `step` counts finished updates, from 0."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from keras.optimizers import schedules
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from keras_optim import checks
from keras_optim.state import schedule

_register = keras.saving.register_keras_serializable("keras_optim")


def step_decay(
    learning_rate: float, every: int, factor: float = 0.5, steps_per_epoch: int | None = None
) -> Schedule:
    """`η₀·factor^⌊step / every⌋`. With `steps_per_epoch`, `every` counts epochs."""
    period = checks.integer("every", every) * _epoch(steps_per_epoch)
    factor = checks.real("factor", factor, above=0.0)
    decay = schedules.ExponentialDecay(checks.real("learning_rate", learning_rate), 1, factor)
    return Recount(decay, per=period)


def exponential_decay(
    learning_rate: float, k: float, steps_per_epoch: int | None = None
) -> Schedule:
    """`η₀·e^(−k·step)`. With `steps_per_epoch`, finished epochs take the place of steps."""
    learning_rate, k = checks.real("learning_rate", learning_rate), checks.real("k", k)
    # Written as a power of e^(−k), a small k would be lost when the base is rounded to float32.
    lifetime, base = (1 / k, math.exp(-1)) if k else (1.0, 1.0)
    return _in_epochs(schedules.ExponentialDecay(learning_rate, lifetime, base), steps_per_epoch)


def inverse_time_decay(
    learning_rate: float, k: float, steps_per_epoch: int | None = None
) -> Schedule:
    """`η₀ / (1 + k·step)`. With `steps_per_epoch`, finished epochs take the place of steps."""
    learning_rate, k = checks.real("learning_rate", learning_rate), checks.real("k", k)
    return _in_epochs(schedules.InverseTimeDecay(learning_rate, 1, k), steps_per_epoch)


def linear_warmup(learning_rate: Any, steps: int) -> Schedule:
    """`η(step)·min(1, (step + 1) / steps)`, where `learning_rate` is a number or a schedule."""
    return LinearWarmup(learning_rate, steps)


def one_cycle(learning_rate: float, steps: int) -> Schedule:
    """Rises from `η/25` to `η` over 30% of the steps and falls to `η/250,000`, both by a cosine.

    It is PyTorch's `OneCycleLR` with its defaults, and stays at its last value after `steps`.
    """
    return OneCycle(learning_rate, steps)


def warmup_stable_decay(
    learning_rate: Any, steps: int, warmup_steps: int, decay_steps: int
) -> Schedule:
    """`linear_warmup`, then constant, and then linear to 0 over the last `decay_steps`."""
    return WarmupStableDecay(learning_rate, steps, warmup_steps, decay_steps)


def bias_correction(learning_rate: Any, beta_1: float = 0.9, beta_2: float = 0.999) -> Schedule:
    """`η(step)·√(1−β₂ᵗ) / (1−β₁ᵗ)` with `t = step + 1`: Adam's correction, as a schedule."""
    return BiasCorrection(learning_rate, beta_1, beta_2)


def scaled(learning_rate: Any, factor: Any) -> Schedule:
    """`η(step)·factor`, where each of the two is a number or a schedule."""
    return Scaled(learning_rate, factor)


def _epoch(steps_per_epoch: int | None) -> int:
    return 1 if steps_per_epoch is None else checks.integer("steps_per_epoch", steps_per_epoch)


def _in_epochs(rate: Schedule, steps_per_epoch: int | None) -> Schedule:
    return rate if steps_per_epoch is None else Recount(rate, per=_epoch(steps_per_epoch))


class _Derived(Schedule):
    """A schedule made from a number or another schedule, and from the settings in its config."""

    def __init__(self, learning_rate: Any, **settings: Any) -> None:
        self.learning_rate = schedule.check_rate(learning_rate)
        self.settings = settings
        self.base = _as_function(self.learning_rate)

    def get_config(self) -> dict[str, Any]:
        config = {"learning_rate": self.learning_rate, **self.settings}
        return {name: keras.saving.serialize_keras_object(each) for name, each in config.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Schedule:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


def _as_function(source: Any) -> Callable[[Any], Any]:
    """Made once, since `torch.compile` can't follow the look at a function's signature."""
    return (
        schedule.Scheduled(source).at if callable(source) else functools.partial(_constant, source)
    )


def _constant(value: float, _step: Any) -> float:
    return value


@_register
class Recount(_Derived):
    """`η(⌊step / per⌋·times + offset)`.

    Keras' `staircase` divides in float32, where XLA can put a boundary one step late.
    """

    def __init__(self, learning_rate: Any, per: int = 1, times: int = 1, offset: int = 0) -> None:
        super().__init__(learning_rate, per=per, times=times, offset=offset)

    def __call__(self, step: Any) -> Any:
        periods = ops.convert_to_tensor(step) // self.settings["per"]
        return self.base(periods * self.settings["times"] + self.settings["offset"])


@_register
class LinearWarmup(_Derived):
    def __init__(self, learning_rate: Any, steps: int) -> None:
        super().__init__(learning_rate, steps=checks.integer("steps", steps))

    def __call__(self, step: Any) -> Any:
        progress = (ops.cast(step, "float32") + 1) / self.settings["steps"]
        return ops.multiply(ops.minimum(progress, 1.0), self.base(step))


@_register
class OneCycle(_Derived):
    def __init__(self, learning_rate: Any, steps: int) -> None:
        super().__init__(learning_rate, steps=checks.integer("steps", steps))

    def __call__(self, step: Any) -> Any:
        now, last = ops.cast(step, "float32"), self.settings["steps"] - 1
        peak = 0.3 * self.settings["steps"] - 1
        is_rising = now <= peak
        height = ops.where(is_rising, now / peak, ops.relu(last - now) / (last - peak))
        low = ops.where(is_rising, 1 / 25, 1 / 250_000)
        # This is (1 − cos) / 2, which would lose its digits near the low ends.
        share = ops.square(ops.sin(height * (math.pi / 2)))
        return ops.multiply(low + (1 - low) * share, self.base(step))


@_register
class WarmupStableDecay(_Derived):
    def __init__(self, learning_rate: Any, steps: int, warmup_steps: int, decay_steps: int) -> None:
        super().__init__(
            learning_rate,
            steps=checks.integer("steps", steps),
            warmup_steps=checks.integer("warmup_steps", warmup_steps, at_least=0),
            decay_steps=checks.integer("decay_steps", decay_steps, at_least=0),
        )
        if warmup_steps + decay_steps > steps:
            raise ValueError(
                f"`warmup_steps={warmup_steps}` and `decay_steps={decay_steps}` don't fit into "
                f"`steps={steps}`."
            )

    def __call__(self, step: Any) -> Any:
        now, (steps, warmup, decay) = ops.cast(step, "float32"), self.settings.values()
        share = ops.minimum((now + 1) / max(warmup, 1), 1.0)
        if decay:
            share = ops.minimum(share, ops.relu(steps - now) / decay)
        return ops.multiply(share, self.base(step))


@_register
class BiasCorrection(_Derived):
    def __init__(self, learning_rate: Any, beta_1: float, beta_2: float) -> None:
        super().__init__(
            learning_rate,
            beta_1=checks.real("beta_1", beta_1, below=1.0),
            beta_2=checks.real("beta_2", beta_2, below=1.0),
        )

    def __call__(self, step: Any) -> Any:
        count = ops.cast(step, "float32") + 1
        first, second = (
            -ops.expm1(count * (math.log(beta) if beta else -math.inf))
            for beta in (self.settings["beta_1"], self.settings["beta_2"])
        )
        return ops.multiply(ops.sqrt(second) / first, self.base(step))


@_register
class Scaled(_Derived):
    def __init__(self, learning_rate: Any, factor: Any) -> None:
        super().__init__(
            learning_rate, factor=factor if callable(factor) else checks.real("factor", factor)
        )
        self._factor = _as_function(self.settings["factor"])

    def __call__(self, step: Any) -> Any:
        return ops.multiply(self.base(step), self._factor(step))
