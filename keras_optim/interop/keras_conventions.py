"""How Keras' optimizers and ours correspond, for converting either way."""

from collections.abc import Callable
from typing import Any

import keras

from keras_optim.backends.base import Variable, path_of
from keras_optim.core.matrix_optimizer import MatrixOptimizer
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import keras_internals

#: The options under which our optimizer of the same name computes what Keras' does.
OPTIONS: dict[str, dict[str, Any]] = {
    "Adagrad": {"epsilon_placement": "inside"},
    "RMSprop": {"epsilon_placement": "inside"},
    **{name: {"epsilon_placement": "uncorrected"} for name in ("Adam", "AdamW")},
    "Muon": {"epsilon_placement": "uncorrected", "ns_dtype": "float32"},
    "Nadam": {"momentum_decay": 1.0},
    "Lamb": {"weight_decay_mode": "decoupled"},
}

Convert = Callable[[keras.Optimizer], keras.Optimizer]


def slot_factor(algorithm: str, name: str, optimizer: keras.Optimizer) -> float:
    """What Keras' slot is multiplied by to give ours."""
    if name == "velocity" and algorithm == "Muon":
        return float(1 - optimizer.momentum)
    return -1.0 if name == "velocity" and algorithm == "RMSprop" else 1.0


def refuse_differences(algorithm: str, ours: Optimizer, weights: list[Variable]) -> None:
    """Raise where the two libraries compute different things for these weights."""
    used = {
        "`use_ema`": ours.use_ema,
        "`gradient_accumulation_steps`": ours.gradient_accumulation_steps,
        "a weight constraint": any(weight.constraint for weight in weights),
    }
    if len(names := [name for name in used if used[name]]) > 1:
        raise ValueError(
            f"Can't convert {' together with '.join(names)} exactly: Keras averages and then "
            "constrains on every micro-batch; keras-optim constrains and then averages, once an "
            "update."
        )
    if algorithm == "Adafactor" and not ours.option("relative_step"):
        raise ValueError("Can't convert `relative_step=False`, which Keras' Adafactor ignores.")
    if not isinstance(ours, MatrixOptimizer):
        return
    for weight, matrix in zip(weights, ours.matrices(weights), strict=True):
        seen = matrix and matrix.shape
        shape = tuple(weight.shape)
        is_left_out = algorithm == "Muon" and (len(shape) > 2 or not ours.takes_as_matrix(weight))
        if seen != (None if len(shape) < 2 or is_left_out else shape):
            view = f"a matrix {seen}" if seen else "a vector"
            raise ValueError(
                f"Can't convert {algorithm} exactly: Keras goes by the rank of "
                f"'{path_of(weight)}', of shape {shape}, where keras-optim sees {view}. "
                f"Create a new {algorithm} instead."
            )


def rewrapped(wrapper: keras.Optimizer, convert: Convert) -> keras.Optimizer | None:
    """A copy of a wrapper and its state, around converted optimizers. None if it is no wrapper."""
    if isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
        inner = [wrapper.inner_optimizer]
        target = keras.optimizers.LossScaleOptimizer(
            convert(inner[0]),
            wrapper.initial_scale,
            wrapper.dynamic_growth_steps,
            name=wrapper.name,
        )
    elif keras_internals.is_multi(wrapper):
        inner = list(wrapper.optimizers)
        target = _multi(wrapper, {id(each): convert(each) for each in inner})
    else:
        return None
    if wrapper.built:
        target.build(keras_internals.weights(wrapper))
        own = len(wrapper.variables) - sum(len(each.variables) for each in inner)
        for old, new in zip(wrapper.variables[:own], target.variables[:own], strict=True):
            new.assign(old.numpy())
    return target


def _multi(multi: keras.Optimizer, converted: dict[int, keras.Optimizer]) -> keras.Optimizer:
    choose = keras_internals.optimizer_map(multi)
    if not isinstance(choose, keras.optimizers.OptimizerMap):
        raise ValueError(
            "Can't convert a MultiOptimizer whose `optimizer_map` is a function. Convert the "
            "optimizers that it returns, and make a new one."
        )
    mapping = keras.optimizers.OptimizerMap(
        converted[id(choose.default_optimizer)],
        {pattern: converted[id(inner)] for pattern, inner in choose.items()},
    )
    return keras.optimizers.MultiOptimizer(mapping, multi.loss_scale_factor, multi.name)
