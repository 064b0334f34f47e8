"""Conversion to `keras.optimizers`."""

import inspect
import math
from typing import Any, NoReturn

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from keras_optim import schedules
from keras_optim.backends.base import path_of
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import adoption, keras_conventions, keras_internals
from keras_optim.optimizers import BY_NAME
from keras_optim.rules.operations import HALVES
from keras_optim.state.schedule import takes_step
from keras_optim.state.spec import slot_key
from keras_optim.state.state import OptimizerState, as_array

#: For each of our options that Keras lacks, the values under which that makes no difference.
_NEUTRAL = {
    "bias_correction": ("both",),
    "lazy": (False,),
    "learning_rate_placement": ("inside",),
    "weight_decay_mode": ("decoupled",),
    "momentum_decay": (1.0,),
    "state_dtype": (None, "float32"),
    "groups": (),
}
#: Without steps to judge by, an ε up to Keras' default is taken to make no difference.
_SMALL_EPSILON = 1e-7


def to_keras(optimizer: keras.Optimizer, tolerance: float = 1e-4) -> keras.Optimizer:
    """Return the equivalent `keras.optimizers` optimizer, with the same options and state.

    Ours is left as it is. A wrapper comes back as the same wrapper. What Keras can't compute
    raises a `ValueError` that names it.

    Args:
        optimizer: One of ours.
        tolerance: Keras adds ε in another place than our defaults do. That is accepted if it
            changes the size of a step, judged by the slots, by no more than this share.
    """
    if wrapper := keras_conventions.rewrapped(optimizer, lambda each: to_keras(each, tolerance)):
        return wrapper
    if not isinstance(optimizer, Optimizer):
        return optimizer
    if optimizer.engine.stepper is None and as_array(keras_internals.batch_counter(optimizer)):
        _refuse("loaded state", "call `optimizer.build(model.trainable_weights)` first")
    config, algorithm = optimizer.get_config(), _algorithm(optimizer)
    weights = keras_internals.weights(optimizer)
    _check_options(algorithm, config)
    keras_conventions.refuse_differences(algorithm, optimizer, weights)
    cls = getattr(keras.optimizers, algorithm)
    known = {
        *inspect.signature(cls).parameters,
        *inspect.signature(keras.Optimizer.__init__).parameters,
    }
    known |= {"loss_scale_factor", "gradient_accumulation_steps"}
    arguments = {name: value for name, value in config.items() if name in known}
    if "epsilon" in arguments:
        arguments["epsilon"] = _epsilon(optimizer, algorithm, tolerance)
    converted = cls(**arguments | {"learning_rate": _learning_rate(optimizer, config)})
    if not keras_internals.is_current(converted):
        _refuse("Muon", f"that of Keras {keras.__version__} has no `rms_rate`")
    exclusions = config.get("weight_decay_exclusions", {})
    if optimizer.engine.stepper is None:
        if exclusions.get("paths"):
            _refuse(
                "exclusions by `var_list`", "call `optimizer.build(model.trainable_weights)` first"
            )
        converted.exclude_from_weight_decay(var_names=exclusions.get("patterns"))
        return converted
    state = optimizer.engine.stepper.state
    excluded = [each.weight for each in state.parameters if not each.membership.decays]
    converted.exclude_from_weight_decay(excluded, exclusions.get("patterns"))
    _copy_state(state, converted, algorithm)
    return converted


def _refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"Can't convert {what} to Keras' optimizer: {reason}.")


def _algorithm(optimizer: Optimizer) -> str:
    name = type(optimizer).__name__
    is_ours = BY_NAME.get(name.lower()) is type(optimizer)
    if name in ("Momentum", "Nesterov") or (name == "AdamW" and optimizer.weight_decay is None):
        name = "Adam" if name == "AdamW" else "SGD"
    if not is_ours or name not in keras_internals.SLOT_LISTS:
        _refuse(optimizer.algorithm, "Keras has no class that computes the same")
    return name


def _check_options(algorithm: str, config: dict[str, Any]) -> None:
    is_idle = {
        "bias_correction": algorithm == "Adamax" and config["bias_correction"] == "first",
        "learning_rate_placement": not config.get("momentum"),
        "weight_decay_mode": not config["weight_decay"],
    }
    for name, value in config.items():
        if isinstance(value, dict) and "class_name" in value and name != "learning_rate":
            _refuse(f"the schedule of `{name}`", "Keras takes a schedule only for the rate")
    for name, values in _NEUTRAL.items():
        if name in config and config[name] not in values and not is_idle.get(name):
            what = "`groups`" if name == "groups" else f"`{name}={config[name]!r}`"
            _refuse(what, f"Keras' {algorithm} has nothing like it")


def _epsilon(optimizer: Optimizer, algorithm: str, tolerance: float) -> float:
    """The ε for Keras' formula that best matches ours. Raises if the steps would differ."""
    default = BY_NAME[algorithm.lower()]().option("epsilon_placement")
    theirs = keras_conventions.OPTIONS.get(algorithm, {}).get("epsilon_placement", default)
    ours, epsilon = optimizer.option("epsilon_placement"), optimizer.option("epsilon")
    if not epsilon:
        _refuse("`epsilon=0`", "Keras would divide 0 by 0 for a weight with no gradient")
    if ours == theirs:
        return float(epsilon)
    closest = epsilon**2 if theirs == "inside" else epsilon
    updates = int(optimizer.iterations) if optimizer.engine.stepper else 0
    if "inside" in (ours, theirs) and ours != "outside":
        is_close = False
    elif not updates:
        is_close = epsilon <= _SMALL_EPSILON
    else:
        is_close = _drift(optimizer, theirs, closest, updates) <= tolerance
    if not is_close:
        _refuse(
            f"`epsilon_placement={ours!r}`",
            f"Keras' is {theirs!r}, and with `epsilon={epsilon}` that shows. Train with Keras' "
            "placement, or accept the difference with a larger `tolerance`",
        )
    return float(closest)


def _drift(optimizer: Optimizer, placement: str, epsilon: float, updates: int) -> float:
    """The mean relative difference of Keras' denominator from ours, where there was a gradient."""
    assert optimizer.engine.stepper is not None
    beta = getattr(optimizer, "beta_2", getattr(optimizer, "adam_beta_2", 0.0))
    root, total, count = math.sqrt(1 - beta ** (updates + 1)), 0.0, 0
    own = optimizer.option("epsilon") * (
        root if optimizer.option("epsilon_placement") == "outside" else 1
    )
    for parameter in optimizer.engine.stepper.state.parameters:
        for name in parameter.spec.slots.keys() & {"second_moment", "accumulator"}:
            squares = parameter.read(slot_key(name)).astype("float64")
            squares = squares[squares > 0]
            added = epsilon * (root if placement == "outside" else 1)
            theirs = (
                np.sqrt(squares + epsilon) if placement == "inside" else np.sqrt(squares) + added
            )
            total += np.abs((np.sqrt(squares) + own) / theirs - 1).sum()
            count += squares.size
    return total / max(count, 1)


def _learning_rate(optimizer: Optimizer, config: dict[str, Any]) -> Any:
    source, steps = keras_internals.rate_source(optimizer), optimizer.gradient_accumulation_steps
    if isinstance(source, keras.Variable):
        return config["learning_rate"]
    is_schedule = isinstance(source, LearningRateSchedule)
    if "learning_rate_scale" in config or (not is_schedule and takes_step(source)):
        source, is_schedule = schedules.scaled(source, config.get("learning_rate_scale", 1.0)), True
    # Keras' schedules count micro-batches, and ours count updates.
    return schedules.Recount(source, per=steps) if steps and is_schedule else source


def _copy_state(state: OptimizerState, target: keras.Optimizer, algorithm: str) -> None:
    for parameter, start in zip(state.parameters, as_array(state.starts)[1:], strict=True):
        what = f"the state of '{path_of(parameter.weight)}'"
        if parameter.spec.dtype in HALVES:
            _refuse(what, f"Keras would keep it in {parameter.spec.dtype}")
        if start:
            _refuse(what, "it joined later than the others, and Keras keeps one count for all")
    target.build([parameter.weight for parameter in state.parameters])
    keras_internals.batch_counter(target).assign(as_array(state.counter).copy())
    for name, variable in keras_internals.scalars(target).items():
        variable.assign(as_array(state.kept[name])[0])
    for name, variables in keras_internals.state(target).items():
        factor = keras_conventions.slot_factor(algorithm, name, target)
        for parameter, variable in zip(state.parameters, variables, strict=True):
            if variable is not None and (key := adoption.value_key(name)) in parameter.spec.values:
                variable.assign(parameter.read(key).reshape(variable.shape) / factor)
