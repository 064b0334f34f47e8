"""A tuned arm for use outside the study: as an optimizer, as code, and as data in the store."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_optim
from keras_optim.interop import keras_internals
from keras_optim.studies.errors import blaming
from keras_optim.studies.plan import arms
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.design import RATE

_OURS = "keras_optim.schedules"
_SHAPE = ("schedule", "warmup", "corrects_rate", "loss_scaling")
_SET_BY_CALLS = ("name", "learning_rate", "weight_decay_exclusions", "groups", "wraps")


class _Expression(NamedTuple):
    function: str
    arguments: tuple[Any, ...]


class _Text(str):
    """A string that is Python code already, and needs no quotes."""


def _scheduled(arm: Arm, rate: Any) -> Any:
    """`rate` itself, or the calls of the study's schedules on it."""
    if arm.schedule in arms.SCHEDULES:
        function, *arguments = arms.SCHEDULES[arm.schedule](arm.updates)
        rate = _Expression(function, (rate, *arguments))
    if arm.warmup > 1:
        rate = _Expression(f"{_OURS}.linear_warmup", (rate, arm.warmup))
    if arm.corrects_rate:
        rate = _Expression(
            f"{_OURS}.bias_correction", (rate, arm.config["beta_1"], arm.config["beta_2"])
        )
    return rate


@functools.lru_cache(8)
def shape(arm: Arm) -> np.ndarray:
    """The multiple of a run's learning rate at each of its updates."""
    schedule, values = _evaluated(_scheduled(arm, 1.0)), np.ones(arm.updates)
    if callable(schedule):
        values = keras.ops.convert_to_numpy(schedule(np.arange(arm.updates, dtype="int32")))
    return values * (arm.own_rates / arm.own_rates.max())


def _rate(arm: Arm, rate: Any) -> Any:
    """What the arm's optimizer takes as its `learning_rate` outside the study."""
    rate = _scheduled(arm, rate)
    batches = arm.config.get("gradient_accumulation_steps")
    is_ours = issubclass(arm.optimizer_class, keras_optim.Optimizer)
    if batches and isinstance(rate, _Expression) and not is_ours:  # Keras' schedules count batches.
        rate = _Expression(f"{_OURS}.Recount", (rate, batches))
    return _Expression(f"{_OURS}.scaled", (arm.own_schedule, rate)) if arm.own_schedule else rate


def _evaluated(value: Any) -> Any:
    if not isinstance(value, _Expression):
        return value
    package, *names = value.function.split(".")
    root: Any = keras if package == "keras" else keras_optim
    function = functools.reduce(getattr, names, root)
    return function(*map(_evaluated, value.arguments))


def optimizer(arm: Arm, rate: float) -> keras.Optimizer:
    inner = dataclasses.replace(arm, config=arm.config | {"name": None})
    return inner.optimizer(_evaluated(_rate(arm, rate / float(arm.own_rates.max()))))


def _public_name(cls: type) -> str:
    places = {
        "keras_optim": keras_optim,
        "keras_optim.schedules": keras_optim.schedules,
        "keras.optimizers": keras.optimizers,
        "keras.optimizers.schedules": keras.optimizers.schedules,
    }
    # On PyTorch, Keras' optimizers are private subclasses that have their base's name.
    public = cls.__mro__ if cls.__module__.startswith("keras.src.") else (cls,)
    homes = [name for name, place in places.items() if getattr(place, cls.__name__, None) in public]
    return ".".join([*homes[:1], cls.__name__])


def _call(function: str, keywords: Mapping[str, Any], *first: str) -> str:
    return f"{function}({', '.join([*first, *(f'{k}={text(v)}' for k, v in keywords.items())])})"


def text(value: Any) -> str:
    """A value as Python code."""
    if isinstance(value, _Text):
        return value
    if isinstance(value, _Expression):
        return f"{value.function}({', '.join(map(text, value.arguments))})"
    if isinstance(value, dict) and {"class_name", "config"} <= value.keys():
        with contextlib.suppress(TypeError, ValueError):
            value = keras.saving.deserialize_keras_object(value)
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        with contextlib.suppress(NotImplementedError):
            config = {key: each for key, each in value.get_config().items() if key != "name"}
            return _call(_public_name(type(value)), config)
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "your_schedule"
    return repr(value)


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    try:
        return dict(cls().get_config())
    except TypeError:  # It has arguments without a default.
        return {}


def _constructor(classes: list[Any], config: Mapping[str, Any], learning_rate: Any) -> str:
    """The calls of an optimizer and its modifiers, with the options that are not their defaults."""

    def changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if k not in defaults or defaults[k] != v}

    cls, *within = classes
    if within:
        defaults = {name: option.default for name, option in cls.declared_options().items()}
        own = {key: config[key] for key in defaults}
        inner = _constructor(within, changed(config, own), learning_rate)
        return _call(_public_name(cls), changed(own, defaults), inner)
    options = {"learning_rate": learning_rate} if learning_rate is not None else {}
    own = {key: value for key, value in config.items() if key not in _SET_BY_CALLS}
    return _call(_public_name(cls), options | changed(own, _defaults(cls)))


def expression(given: keras.Optimizer) -> str:
    """An optimizer that was handed to a study."""
    source, config = keras_internals.rate_source(given), given.get_config()
    rate = source if callable(source) else float(f"{config['learning_rate']:.6g}")
    return _constructor(Arm("", type(given), config, 1).classes, config, rate)


def code(arm: Arm) -> str:
    """Statements that set `optimizer`, with `RATE` in place of the rate."""
    rate = _rate(arm, _Text(f"{RATE} / {arm.own_rates.max():.7g}" if arm.own_schedule else RATE))
    lines = [f"optimizer = {_constructor(arm.classes, arm.config, rate)}"]
    excluded = (arm.config.get("weight_decay_exclusions") or {}).get("patterns")
    if patterns := list(excluded or arm.decay_exclusions):
        lines.append(_call("optimizer.exclude_from_weight_decay", {"var_names": patterns}))
    for group in arm.config.get("groups") or ():
        options = {"var_names": group["patterns"], "rate_multiplier": group["rate_multiplier"]}
        is_named = group["name"] != " or ".join(group["patterns"])
        options |= group["options"] | ({"name": group["name"]} if is_named else {})
        lines.append(_call("optimizer.add_group", options))
    if arm.loss_scaling:
        wrapping = {"inner_optimizer": _Text("optimizer"), **arm.loss_scaling}
        lines.append(f"optimizer = {_call('keras.optimizers.LossScaleOptimizer', wrapping)}")
    inner = arm.inner()
    if isinstance(inner, keras_optim.Optimizer) and (inner.use_ema or inner.has_own_average()):
        lines.append("callbacks = [keras_optim.AveragedWeights()]  # Pass these to `fit`.")
    return "\n".join(lines)


def stored(arm: Arm) -> dict[str, Any] | None:
    """None if Keras can't describe the arm's schedule, which is so for a plain function."""
    source = arm.own_schedule or 1.0
    if not isinstance(source, float | keras.optimizers.schedules.LearningRateSchedule):
        return None
    try:
        described = json.loads(json.dumps(keras.saving.serialize_keras_object(arm.inner(source))))
    except (NotImplementedError, TypeError):
        return None
    shape = {name: getattr(arm, name) for name in _SHAPE}
    return {"optimizer": described, "exclusions": list(arm.decay_exclusions), **shape}


def restored(name: str, recipe: Mapping[str, Any], steps: int) -> Arm:
    with blaming(f"Rebuilding the optimizer of '{name}'"):
        arm = arms.of_optimizer(
            name, keras.saving.deserialize_keras_object(recipe["optimizer"]), steps
        )
    shape = {name: recipe[name] for name in _SHAPE}
    return dataclasses.replace(arm, decay_exclusions=tuple(recipe["exclusions"]), **shape)
