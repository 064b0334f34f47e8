"""Reusing one compiled step for many hyperparameter values."""

from typing import Any

import keras

from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import options
from keras_optim.step.tracer import GradientSpec


def _dynamic_options(optimizer: keras.Optimizer) -> dict[str, options.Option]:
    declared = optimizer.engine.settings.options if isinstance(optimizer, Optimizer) else {}
    return {name: option for name, option in declared.items() if option.is_dynamic}


def signature(optimizer: keras.Optimizer) -> dict[str, Any]:
    """A cache key: optimizers with equal keys compile to the same step and initial slots."""
    config = {**optimizer.get_config(), "name": None, "learning_rate": None}
    if not isinstance(optimizer, Optimizer):
        return config
    # A schedule is compiled into the step.
    structure = {
        name: each.structure(config[name])
        for name, each in _dynamic_options(optimizer).items()
        if not isinstance(config[name], dict)
    }
    return config | structure | {"graphs": rule_keys(optimizer)}


def rule_keys(optimizer: keras.Optimizer) -> list[str]:
    """Hashes of the update graphs for a matrix and a vector. They change if the rule does."""
    if not isinstance(optimizer, Optimizer):
        return []
    samples = (optimizer.engine.sample(is_matrix) for is_matrix in (True, False))
    return [t.update(spec, GradientSpec(spec.dtype), False, False).key for t, spec in samples]


def retune(optimizer: keras.Optimizer, config: dict[str, Any]) -> None:
    """Set a built optimizer's dynamic options from a config that has the same signature."""
    for name in _dynamic_options(optimizer):
        if not isinstance(config[name], dict) and getattr(optimizer, name) != config[name]:
            setattr(optimizer, name, config[name])
