"""Argument checks whose errors name the argument, the value and what is allowed."""

import math
import numbers
from typing import Any


def real(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float = 0.0,
    below: float = math.inf,
    at_most: float | None = None,
) -> float:
    """Return `value` as a finite float within the bounds."""
    low = f"[{at_least:g}" if above is None else f"({above:g}"
    high = f"{below:g})" if at_most is None else f"{at_most:g}]"
    message = f"`{name}` must be a finite number in {low}, {high}. Received: {name}={value!r}"
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar:
        raise ValueError(message)
    number = float(value)
    fits_low = number >= at_least if above is None else number > above
    fits_high = number < below if at_most is None else number <= at_most
    if not (fits_low and fits_high):
        raise ValueError(message)
    return number


def integer(name: str, value: Any, *, at_least: int = 1) -> int:
    """Return `value` as an int of at least `at_least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < at_least:
        raise ValueError(f"`{name}` must be an integer ≥ {at_least}. Received: {name}={value!r}")
    return int(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """Return the member of `choices` that equals `value`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}")
    return choices[choices.index(value)]
