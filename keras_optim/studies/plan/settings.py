"""The settings that are tuned within each arm."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.ranges import Range

#: Each tuned option, with a list of its values or a `Range`.
Space = dict[str, Any]
_ALIASES = {"schedules": "schedule", "learning_rates": "learning_rate", "lr": "learning_rate"}


def as_list(name: str, value: Any) -> list[Any]:
    """One value or several, without repeats, and as Python's own numbers."""
    given = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    values = [each.item() if isinstance(each, np.generic) else each for each in given]
    if not values:
        raise StudyError(f"`{name}` is empty.")
    if any(isinstance(each, Range) for each in values):
        raise StudyError(f"`{name}` takes a list of values here, with no range among them.")
    return [each for index, each in enumerate(values) if each not in values[:index]]


def spaces(arms: list[Arm], keywords: Mapping[str, Any], tune: Any) -> dict[str, Space]:
    """Each arm's space. `tune` holds options for all arms, and dicts for single ones."""
    if not isinstance(tune := tune or {}, Mapping):
        raise StudyError('`tune` must be a dict, such as {"weight_decay": [0, 0.01, 0.1]}.')
    found: dict[str, Space] = {arm.name: {} for arm in arms}
    for key, value in sorted(tune.items(), key=lambda item: isinstance(item[1], Mapping)):
        is_for_one = isinstance(value, Mapping)
        chosen = _named(arms, key) if is_for_one else arms
        for typed, values in (value if is_for_one else {key: value}).items():
            option = typed if typed in keywords else _ALIASES.get(typed.lower(), typed.lower())
            if option == "learning_rate" and (not is_for_one or isinstance(values, Range)):
                raise StudyError("The rate is always tuned. To list rates, give `learning_rates`.")
            if not (able := [arm for arm in chosen if arm.has(option) or option in keywords]):
                who = f"'{key}' has no" if is_for_one else "None of these optimizers has a"
                raise StudyError(f"{who} `{option}` to tune, and `build_model` takes none.")
            for arm in able:
                found[arm.name][option] = _values(arm, option, values, keywords)
    return found


def _values(arm: Arm, option: str, given: Any, keywords: Mapping[str, Any]) -> Any:
    """A list, or a range on the option's scale. It is whole if the option refuses a fraction."""
    if not isinstance(given, Range):
        return as_list(option, given)
    is_whole = isinstance(given.low, int) and isinstance(given.high, int)
    if is_whole and arm.has(option):
        with contextlib.suppress(ValueError):
            arm.with_options(**{option: given.low + 0.5})
            is_whole = False
    return given.suiting(option, is_whole and not isinstance(keywords.get(option), float))


def _named(arms: list[Arm], name: str) -> list[Arm]:
    """The arm of that name, or else those that add options to it, as `sgd:momentum=0.9` does."""
    pattern = re.compile(rf"{re.escape(name)}([ :].*)?", re.IGNORECASE)
    found = [a for a in arms if a.name == name] or [a for a in arms if pattern.fullmatch(a.name)]
    if not found:
        names = ", ".join(f"'{arm.name}'" for arm in arms)
        raise StudyError(f"`tune` names '{name}', but the arms are {names}.")
    return found


def size(space: Space) -> float:
    return math.prod(math.inf if isinstance(v, Range) else len(v) for v in space.values())


def first(space: Space, budget: int, defaults: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination if the budget allows. Else the one that is closest to the defaults."""
    if size(space) <= budget:
        return [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]

    def closest(values: Any, default: Any) -> Any:
        if not isinstance(values, Range):
            return default if default in values else values[0]
        if isinstance(default, int | float):
            return min(max(default, values.low), values.high)
        return values.value((values.position(values.low) + values.position(values.high)) / 2)

    return [{name: closest(values, defaults.get(name)) for name, values in space.items()}]
