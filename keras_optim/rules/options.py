"""Declarations of an optimizer's arguments.

A class attribute made here is an argument of the constructor, is checked on every assignment, and
goes into the config. A *dynamic* option is also held in a variable, so it can change during
training without recompiling, and a parameter group can have its own value.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from keras_optim import checks
from keras_optim.rules.node import Node
from keras_optim.rules.ops import Decay

CORRECTIONS = {"both": (1, 1), "first": (1, 0), "second": (0, 1), "none": (0, 0)}
#: The default of an option that the class's own `__init__` assigns.
NO_DEFAULT: Any = inspect.Parameter.empty


class Option:
    """An argument. Unless it is dynamic, it is fixed once a step has been compiled."""

    #: How many numbers hold the value in the hyperparameter variable.
    width = 0

    def __init__(
        self, check: Callable[[str, Any], Any], default: Any = NO_DEFAULT, optional: bool = False
    ) -> None:
        self._check = check
        self.default = default
        self.optional = optional or default is None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer.option(self.name)

    @property
    def is_dynamic(self) -> bool:
        """Whether it can change during training without recompiling."""
        return self.width > 0

    def check(self, name: str, value: Any) -> Any:
        return None if value is None and self.optional else self._check(name, value)

    def structure(self, value: Any) -> Any:
        """The part of the value that a compiled step depends on."""
        return value

    def encode(self, value: Any) -> tuple[float, ...]:
        return ()

    def decode(self, numbers: Sequence[float]) -> Any:
        raise NotImplementedError

    def for_step(self, numbers: Sequence[Node]) -> Any:
        raise NotImplementedError


class Number(Option):
    """A dynamic number, or a schedule. None acts as zero."""

    width = 1

    def __init__(self, default: Any, optional: bool, bounds: dict[str, float]) -> None:
        super().__init__(lambda name, value: checks.real(name, value, **bounds), default, optional)

    def check(self, name: str, value: Any) -> Any:
        is_schedule = callable(value) and not hasattr(value, "shape")
        return value if is_schedule else super().check(name, value)

    def structure(self, value: Any) -> Any:
        return None

    def encode(self, value: Any) -> tuple[Any, ...]:
        """The numbers to store in the hyperparameter variable. A schedule may give a tensor."""
        return (0.0 if value is None else value,)

    def decode(self, numbers: Sequence[float]) -> Any:
        return numbers[0]

    def for_step(self, numbers: Sequence[Node]) -> Any:
        return numbers[0]


class LikeDecay(Number):
    """A number that is 0 for the weights that are excluded from weight decay."""


class Switch(Number):
    def structure(self, value: Any) -> Any:
        return bool(value)


class DecayRate(Number):
    width = 2

    def encode(self, value: Any) -> tuple[Any, ...]:
        return (value, 1 - value)

    def decode(self, numbers: Sequence[float]) -> Any:
        return numbers[0] if numbers[0] < 0.5 else 1 - numbers[1]

    def for_step(self, numbers: Sequence[Node]) -> Any:
        return Decay(*numbers)


class Correction(Option):
    """Which moments are corrected. A step sees one flag, 0 or 1, for each."""

    width = 2

    def __init__(self, modes: tuple[str, ...], default: Any) -> None:
        super().__init__(self._as_mode, default)
        self.modes = modes

    def _as_mode(self, name: str, value: Any) -> str:
        value = checks.one_of(name, value, (True, False, *CORRECTIONS))
        mode = {True: self.modes[0], "both": self.modes[0], False: "none"}.get(value, value)
        if mode not in self.modes:
            raise ValueError(
                f"`{name}={value!r}` makes no sense here: this optimizer has no such moment to "
                f"correct. Use True, False or one of {', '.join(map(repr, self.modes))}."
            )
        return mode

    def structure(self, value: Any) -> Any:
        return None

    def encode(self, value: Any) -> tuple[float, ...]:
        return CORRECTIONS[value]

    def decode(self, numbers: Sequence[float]) -> Any:
        return next(mode for mode, flags in CORRECTIONS.items() if flags == tuple(numbers))

    def for_step(self, numbers: Sequence[Node]) -> Any:
        return list(numbers)


def declared_in(cls: type) -> dict[str, Option]:
    """The options of a class, its own first."""
    names = (name for base in cls.__mro__ for name in vars(base))
    return {
        name: getattr(cls, name) for name in names if isinstance(getattr(cls, name, None), Option)
    }


# These return `Any` because on an instance, the attribute holds the argument's value.


def number(optional: bool = False, *, default: Any = NO_DEFAULT, **bounds: float) -> Any:
    """A dynamic number: at least 0, or as bounded by `above`, `at_least`, `below` and `at_most`."""
    return Number(default, optional, bounds)


def like_decay(*, default: Any = NO_DEFAULT) -> Any:
    """A dynamic number that is 0 for the weights that are excluded from weight decay."""
    return LikeDecay(default, False, {})


def switch(*, default: Any = None, **bounds: float) -> Any:
    """A dynamic number that turns a feature on, or None."""
    return Switch(default, True, bounds)


def decay_rate(*, default: Any = NO_DEFAULT, **bounds: float) -> Any:
    """A dynamic `β` in [0, 1), which a step sees as an `ops.Decay`."""
    return DecayRate(default, False, bounds if "at_most" in bounds else {"below": 1.0, **bounds})


def correction(*modes: str, default: Any = True) -> Any:
    """A dynamic bias-correction mode. True stands for the first of `modes`."""
    return Correction(modes or tuple(CORRECTIONS), default)


def constant(optional: bool = False, *, default: Any = NO_DEFAULT, **bounds: float) -> Any:
    """A number that is fixed once a step has been compiled."""
    return Option(lambda name, value: checks.real(name, value, **bounds), default, optional)


def count(at_least: int = 1, *, default: Any = None) -> Any:
    """An integer, or None if that is the default."""
    return Option(lambda name, value: checks.integer(name, value, at_least=at_least), default)


def choice(*choices: Any) -> Any:
    """One of `choices`. The first is the default."""
    return Option(lambda name, value: checks.one_of(name, value, choices), choices[0])


def flag(*, default: bool = False) -> Any:
    return choice(default, not default)


def patterns() -> Any:
    """A list of regular expressions, or None."""
    return Option(check_patterns, None)


def check_patterns(name: str, value: Any) -> list[str]:
    try:
        listed = [value] if isinstance(value, str) else list(value)
        return [re.compile(pattern).pattern for pattern in listed]
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`{name}` must be regular expressions ({error}). Received: {name}={value!r}"
        ) from None
