"""Making a study's arms from the names, optimizers and sweeps that the user gave."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras

import keras_optim
from keras_optim import checks
from keras_optim.interop import keras_internals
from keras_optim.modifiers import MODIFIERS
from keras_optim.optimizers import BY_NAME
from keras_optim.studies.errors import StudyError, check_limit
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.design import MEANINGS, parse_value

_NAMES = ", ".join(BY_NAME)


def parse(text: str) -> keras.Optimizer:
    """`name`, `modifier+name`, or either followed by `:option=value,option=value`."""
    names, _, listed = text.lower().partition(":")
    *modifiers, name = map(str.strip, names.split("+"))
    if name not in BY_NAME:
        advice = "A modifier goes before it, as in lookahead+adamw."
        raise StudyError(f"There is no optimizer '{name}'. Choose from {_NAMES}. {advice}")
    if wrong := [each for each in modifiers if each not in MODIFIERS]:
        raise StudyError(f"There is no modifier '{wrong[0]}'. Choose from {', '.join(MODIFIERS)}.")
    options: dict[str, Any] = {}
    for item in filter(str.strip, listed.split(",")):
        key, equals, value = map(str.strip, item.partition("="))
        key = key.replace("-", "_")
        if not equals or key in options:
            raise StudyError(f"In '{text}', write each option once, as option=value,option=value.")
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
        raise StudyError(f"Each run of '{name}' has a new model, so pick weights by `var_names`.")
    scaling = ("initial_scale", "dynamic_growth_steps")
    loss_scaling = None if optimizer is own else {key: getattr(optimizer, key) for key in scaling}
    if (per_update := own.gradient_accumulation_steps or 1) > steps:
        raise StudyError(f"'{name}' accumulates {per_update} batches, but a run has only {steps}.")
    arm = Arm(name, type(own), config, steps, loss_scaling, tuple(patterns))
    if isinstance(source := keras_internals.rate_source(own), keras.Variable):
        return dataclasses.replace(arm, given_rate=float(source.numpy()))
    arm = dataclasses.replace(arm, own_schedule=source)
    return dataclasses.replace(arm, given_rate=float(arm.own_rates.max()))


def of_optimizers(steps: int, optimizers: Mapping[str, Any] | Sequence[Any]) -> list[Arm]:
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


def correction_modes(steps: int, optimizer: Any, modes: Any, controls: bool) -> list[Arm]:
    base = of_optimizer("optimizer", optimizer, steps)
    algorithm = base.parameters["optimizer"]
    if (option := getattr(base.classes[-1], "bias_correction", None)) is None:
        able = ", ".join(name for name, cls in BY_NAME.items() if hasattr(cls, "bias_correction"))
        raise StudyError(f"This {algorithm} has no `bias_correction`. Choose from {able}.")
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
    if unknown := [key for key in settings if not any(arm.has(key) for arm in arms)]:
        raise StudyError(f"None of these optimizers has a `{unknown[0]}`.")
    check_limit(len(arms) * math.prod(map(len, settings.values())), "arms")
    swept = {}
    for *values, (index, arm) in itertools.product(*settings.values(), enumerate(arms)):
        chosen = {key: value for key, value in zip(settings, values, strict=True) if arm.has(key)}
        label = " ".join(f"{key}={v}" for key, v in chosen.items() if len(settings[key]) > 1)
        if arm.warmup:  # The control with warm-up keeps its own, unless that is shorter.
            chosen["warmup"] = max(arm.warmup, chosen.get("warmup", 0))
        # An optimizer without a swept β comes out once, not once for each value.
        naming = {"name": f"{arm.name} {label}".strip(), "group": label * grouped}
        swept[index, label] = dataclasses.replace(arm.with_options(**chosen), **naming)
    names = [arm.name for arm in swept.values()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StudyError(f"'{repeated[0]}' is listed twice.")
    if any(not 0 < len(name) <= 150 for name in names):
        raise StudyError("An arm's name must have 1 to 150 characters.")
    return list(swept.values())
