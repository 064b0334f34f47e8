"""A tuned arm for use outside the study: as an optimizer, as code, and as data in the store."""

import contextlib
import dataclasses
import functools
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

import keras_optim
from keras_optim.interop import keras_internals
from keras_optim.studies.errors import blaming
from keras_optim.studies.plan import contenders
from keras_optim.studies.plan.arms import KERAS, OURS, Arm, Expression, evaluated
from keras_optim.studies.plan.design import RATE
from keras_optim.studies.plan.ranges import Range

_SHAPE = ("schedule", "warmup", "corrects_rate", "loss_scaling")
_SET_BY_CALLS = ("name", "learning_rate", "weight_decay_exclusions", "groups", "wraps")
_Schedule = keras.optimizers.schedules.LearningRateSchedule


class _Code(str):
    """A string that is Python code already, and needs no quotes."""


def _rate(arm: Arm, rate: Any) -> Any:
    """What the arm's optimizer takes as its `learning_rate` outside the study."""
    rate, batches = arm.scheduled(rate), arm.config.get("gradient_accumulation_steps")
    is_ours = issubclass(arm.optimizer_class, keras_optim.Optimizer)
    if batches and isinstance(rate, Expression) and not is_ours:  # Keras' schedules count batches.
        rate = Expression(f"{OURS}.Recount", rate, batches)
    return Expression(f"{OURS}.scaled", arm.own_schedule, rate) if arm.own_schedule else rate


def optimizer(arm: Arm, rate: float) -> keras.Optimizer:
    unnamed = dataclasses.replace(arm, config=arm.config | {"name": None})
    return unnamed.optimizer(evaluated(_rate(arm, rate / float(arm.own_rates.max()))))


def _call(cls: Any, keywords: Mapping[str, Any], *first: str) -> str:
    """The code of a call, to a class under its public name or to a function that is named."""
    if isinstance(cls, type):
        # On PyTorch, Keras' optimizers are private subclasses that have their base's name.
        public = cls.__mro__ if cls.__module__.startswith("keras.src.") else (cls,)
        modules = ("keras_optim", OURS, "keras.optimizers", KERAS)
        homes = [m for m in modules if getattr(pkgutil.resolve_name(m), cls.__name__, 0) in public]
        cls = ".".join([*homes[:1], cls.__name__])
    return f"{cls}({', '.join([*first, *(f'{k}={text(v)}' for k, v in keywords.items())])})"


def text(value: Any) -> str:
    """A value as Python code."""
    if isinstance(value, dict) and {"class_name", "config"} <= value.keys():
        with contextlib.suppress(TypeError, ValueError):
            value = keras.saving.deserialize_keras_object(value)
    match value:
        case _Code():
            return value
        case Expression():
            return _call(value.function, {}, *map(text, value.arguments))
        case Range():
            return f"keras_optim.studies.between({value.low!r}, {value.high!r})"
        case keras.Optimizer():
            [given, *_] = keras_internals.unwrap(value)
            source, config = keras_internals.rate_source(given), given.get_config()
            rate = source if callable(source) else float(f"{config['learning_rate']:.6g}")
            return _constructor(Arm("", type(given), config, 1).classes, config, rate)
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {text(item)}" for key, item in value.items()) + "}"
        case list() | tuple() | set() | range() | np.ndarray():
            return f"[{', '.join(map(text, value))}]"
        case _Schedule():
            with contextlib.suppress(NotImplementedError):
                options = {k: v for k, v in value.get_config().items() if k != "name"}
                return _call(type(value), options)
    if callable(value):
        return name if (name := getattr(value, "__name__", "")).isidentifier() else "your_schedule"
    return repr(value.item() if isinstance(value, np.generic) else value)


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    with contextlib.suppress(TypeError):  # It may have arguments without a default.
        return dict(cls().get_config())
    return {}


def _constructor(classes: list[Any], config: Mapping[str, Any], rate: Any) -> str:
    """The calls of an optimizer and its modifiers, with the options that are not their defaults."""

    def changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if k not in defaults or defaults[k] != v}

    cls, *within = classes
    if within:
        defaults = {name: option.default for name, option in cls.declared_options().items()}
        own = {key: config[key] for key in defaults}
        return _call(cls, changed(own, defaults), _constructor(within, changed(config, own), rate))
    own = {key: value for key, value in config.items() if key not in _SET_BY_CALLS}
    return _call(cls, {"learning_rate": rate} | changed(own, _defaults(cls)))


def code(arm: Arm) -> str:
    """Statements that set `optimizer`, with `RATE` in place of the rate."""
    rate = _rate(arm, _Code(f"{RATE} / {arm.own_rates.max():.7g}" if arm.own_schedule else RATE))
    lines = [f"optimizer = {_constructor(arm.classes, arm.config, rate)}"]
    excluded = (arm.config.get("weight_decay_exclusions") or {}).get("patterns")
    if patterns := list(excluded or arm.decay_exclusions):
        lines.append(_call("optimizer.exclude_from_weight_decay", {"var_names": patterns}))
    for group in arm.config.get("groups") or ():
        options = {"var_names": group["patterns"], "rate_multiplier": group["rate_multiplier"]}
        is_named = group["name"] != " or ".join(group["patterns"])
        options |= group["options"] | ({"name": group["name"]} if is_named else {})
        lines.append(_call("optimizer.add_group", options))
    if scaling := arm.loss_scaling:
        lines.append(_call("optimizer = keras.optimizers.LossScaleOptimizer", scaling, "optimizer"))
    inner = arm.inner()
    if isinstance(inner, keras_optim.Optimizer) and (inner.use_ema or inner.has_own_average()):
        lines.append("callbacks = [keras_optim.AveragedWeights()]  # Pass these to `fit`.")
    return "\n".join(lines)


def stored(arm: Arm) -> dict[str, Any] | None:
    """None if Keras can't describe the arm's schedule, which is so for a plain function."""
    with contextlib.suppress(NotImplementedError, TypeError):
        if isinstance(source := arm.own_schedule or 1.0, float | _Schedule):
            config = json.loads(json.dumps(keras.saving.serialize_keras_object(arm.inner(source))))
            shape = {name: getattr(arm, name) for name in _SHAPE}
            return {"optimizer": config, "exclusions": list(arm.decay_exclusions), **shape}
    return None


def restored(name: str, recipe: Mapping[str, Any], steps: int) -> Arm:
    with blaming(f"Rebuilding the optimizer of '{name}'"):
        given = keras.saving.deserialize_keras_object(recipe["optimizer"])
        arm = contenders.of_optimizer(name, given, steps)
    shape = {name: recipe[name] for name in _SHAPE}
    return dataclasses.replace(arm, decay_exclusions=tuple(recipe["exclusions"]), **shape)
