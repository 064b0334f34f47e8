"""Declarations of an optimizer's arguments.

A class attribute made here validates the argument of that name and puts it in the config. A
*live* option is also held in a variable, so a compiled step sees every later change.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras_optim import checks
from keras_optim.backends.base import Tensor
from keras_optim.core.ops import Decay

CORRECTIONS = {"both": (1, 1), "first": (1, 0), "second": (0, 1), "none": (0, 0)}


class Option:
    """An argument that is fixed once a step has been compiled."""

    #: How many numbers hold the value in the hyperparameter variable.
    width = 0

    def __init__(self, check: Callable[[str, Any], Any], optional: bool = False) -> None:
        self._check = check
        self.optional = optional

    def check(self, name: str, value: Any) -> Any:
        return None if value is None and self.optional else self._check(name, value)

    def structure(self, value: Any) -> Any:
        """The part of the value that a compiled step depends on."""
        return value

    def encode(self, value: Any) -> tuple[float, ...]:
        return ()

    def decode(self, numbers: Sequence[float]) -> Any:
        raise NotImplementedError

    def for_step(self, numbers: Sequence[Tensor]) -> Any:
        raise NotImplementedError


class Number(Option):
    """A live number. If `switches`, None turns a feature off; otherwise None acts as zero."""

    width = 1

    def __init__(self, optional: bool = False, switches: bool = False, **bounds: float) -> None:
        super().__init__(lambda name, value: checks.real(name, value, **bounds), optional)
        self._switches = switches

    def structure(self, value: Any) -> Any:
        return self._switches and bool(value)

    def encode(self, value: Any) -> tuple[float, ...]:
        return (value or 0.0,)

    def decode(self, numbers: Sequence[float]) -> Any:
        return numbers[0]

    def for_step(self, numbers: Sequence[Tensor]) -> Any:
        return numbers[0]


class DecayRate(Number):
    width = 2

    def encode(self, value: Any) -> tuple[float, ...]:
        return (value, 1 - value)

    def decode(self, numbers: Sequence[float]) -> Any:
        return numbers[0] if numbers[0] < 0.5 else 1 - numbers[1]

    def for_step(self, numbers: Sequence[Tensor]) -> Any:
        return Decay.of(*numbers)


class Correction(Option):
    """Which moments are corrected. A step sees one flag, 0 or 1, for each."""

    width = 2

    def __init__(self, modes: tuple[str, ...]) -> None:
        super().__init__(self._as_mode)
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

    def for_step(self, numbers: Sequence[Tensor]) -> Any:
        return list(numbers)


# These return `Any` because on an instance, the attribute holds the argument's value.


def number(optional: bool = False, **bounds: float) -> Any:
    """A live number, at least 0 unless `above`, `at_least`, `below` or `at_most` say otherwise."""
    return Number(optional, False, **bounds)


def switch(**bounds: float) -> Any:
    """A live number that turns a feature on, or None."""
    return Number(optional=True, switches=True, **bounds)


def decay_rate(**bounds: float) -> Any:
    """A live `β` in [0, 1), which a step sees as an `ops.Decay`."""
    return DecayRate(False, False, **(bounds or {"below": 1.0}))


def correction(*modes: str) -> Any:
    """A live bias-correction mode. True stands for the first of `modes`."""
    return Correction(modes or tuple(CORRECTIONS))


def constant(optional: bool = False, **bounds: float) -> Any:
    """A number that is not live."""
    return Option(lambda name, value: checks.real(name, value, **bounds), optional)


def count(at_least: int = 1) -> Any:
    """An integer, or None."""
    return Option(lambda name, value: checks.integer(name, value, at_least=at_least), True)


def choice(*choices: Any) -> Any:
    return Option(lambda name, value: checks.one_of(name, value, choices))


def flag() -> Any:
    return choice(True, False)
