"""What Keras offers no public way to read, and what differs between its versions."""

import contextlib
import functools
import importlib
import random
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.random.seed_generator import global_seed_generator
from keras.src.trainers.data_adapters import get_data_adapter

from keras_optim.backends.base import Variable
from keras_optim.core.keras_hooks import is_multi, optimizers_of, unwrap  # noqa: F401

_ADAM = {"first_moment": "_momentums", "second_moment": "_velocities"}

#: For each class, our slot names and the attributes that list Keras' variables for them.
SLOT_LISTS = {
    "SGD": {"velocity": "momentums"},
    "Adagrad": {"accumulator": "_accumulators"},
    "RMSprop": {
        "second_moment": "_velocities",
        "first_moment": "_average_gradients",
        "velocity": "_momentums",
    },
    "Adam": {**_ADAM, "max_second_moment": "_velocity_hats"},
    "AdamW": {**_ADAM, "max_second_moment": "_velocity_hats"},
    "Adamax": {"first_moment": "_m", "infinity_norm": "_u"},
    "Nadam": _ADAM,
    "Lamb": _ADAM,
    "Adadelta": {"second_moment": "_accumulated_grads", "update_moment": "_accumulated_delta_vars"},
    "Lion": {"first_moment": "_momentums"},
    "Ftrl": {"accumulator": "_accumulators", "linear": "_linears"},
    "Adafactor": {"row_moment": "_r", "column_moment": "_c", "second_moment": "_v"},
    "Muon": {
        "velocity": "momentums",
        "first_moment": "momentums",
        "second_moment": "adam_velocities",
    },
}


def algorithm(optimizer: Any) -> str | None:
    """The name of one of the classes above, or None for any other, subclasses included."""
    cls = type(optimizer)
    return (
        cls.__name__ if cls.__module__.startswith("keras.") and cls.__name__ in SLOT_LISTS else None
    )


def is_current(optimizer: keras.Optimizer) -> bool:
    """False for an early Muon, which had neither `rms_rate` nor a decay for its Adam."""
    return algorithm(optimizer) != "Muon" or hasattr(optimizer, "rms_rate")


def weights(optimizer: keras.Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def batch_counter(optimizer: keras.Optimizer) -> Variable:
    """The variable that counts micro-batches. `iterations` counts updates instead."""
    return optimizer._iterations


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def decays(optimizer: keras.Optimizer, weight: Variable) -> bool:
    patterns, keys = exclusions(optimizer)
    is_named = any(re.search(pattern, weight.name) for pattern in patterns)
    return not (is_named or optimizer._var_key(weight) in keys)


def exclusions(optimizer: keras.Optimizer) -> tuple[list[str], set[Any]]:
    """The name patterns and the weights' keys that `exclude_from_weight_decay` was given."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = set(getattr(optimizer, "_exclude_from_weight_decay", ()))
    return [pattern.pattern] if pattern else [], keys


def state(optimizer: keras.Optimizer) -> dict[str, list[Variable]]:
    """Lists of variables, one for each weight, under the names that our checkpoints use."""
    attributes = {
        **SLOT_LISTS.get(algorithm(optimizer) or "", {}),
        "gradient_sum": "_accumulated_gradients",
        "average": "_model_variables_moving_average",
    }
    lists = {
        name: list(getattr(optimizer, each, ())) if is_current(optimizer) else []
        for name, each in attributes.items()
    }
    return {name: variables for name, variables in lists.items() if variables}


def scalars(optimizer: keras.Optimizer) -> dict[str, Variable]:
    return {"momentum_product": optimizer._u_product} if algorithm(optimizer) == "Nadam" else {}


def optimizer_map(optimizer: keras.Optimizer) -> Any:
    return optimizer._optimizer_map


def worker_environment() -> dict[str, str]:
    """The variables that give Keras in another process the settings that it has in this one."""
    environment = {"KERAS_BACKEND": keras.config.backend()}
    if hasattr(keras.config, "x64_mode"):  # Since 3.16.
        environment["KERAS_X64_MODE"] = keras.config.x64_mode()
    return environment


def batches_of(x: Any, **arguments: Any) -> Iterator[Any]:
    """One pass over data as `fit` takes it, in batches (x,), (x, y) or (x, y, sample_weight)."""
    yield from get_data_adapter(x, **arguments).get_numpy_iterator()


def batch_count(x: Any, **arguments: Any) -> int | None:
    return get_data_adapter(x, **arguments).num_batches


def loss_of(model: keras.Model, x: Any, y: Any, sample_weight: Any, training: bool = False) -> Any:
    """The model's loss on one batch, as `test_step` or `train_step` computes it."""
    predictions = model(x, training=training) if model._call_has_training_arg else model(x)
    return model._compute_loss(x, y, predictions, sample_weight, training=training)


def assign_all(variables: list[Variable], values: list[Any]) -> None:
    """Assign a compiled step's results, without converting and checking each of them again."""
    is_traced = in_stateless_scope()
    for variable, value in zip(variables, values, strict=True):
        (variable.assign if is_traced else variable._direct_assign)(value)


def has_keras_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__module__", "").startswith("keras.")


def statistics(model: keras.Model) -> list[Variable]:
    """What layers that train keep besides their weights, as batch normalisation does."""
    layers = (layer for layer in all_layers(model) if layer.trainable)
    return [x for layer in layers for x in layer._non_trainable_variables if "float" in x.dtype]


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """The model and every layer within it."""
    return list(model._flatten_layers())


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    """Afterwards the global generators are as they were. Keras' dropout draws from PyTorch's."""
    python, numpy = random.getstate(), np.random.get_state()
    seeds = global_seed_generator().state
    own = np.array(seeds.numpy())
    is_torch = keras.config.backend() == "torch"
    try:
        with (
            importlib.import_module("torch").random.fork_rng()
            if is_torch
            else contextlib.nullcontext()
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        seeds.assign(own)


def has_call(model: keras.Model) -> bool:
    """Whether the model defines `call`, which one with its own `train_step` need not."""
    return type(model).call is not keras.Model.call


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the weights, metrics and optimizer state as `fit` would, without running a step."""
    if has_call(model):
        model._symbolic_build(data_batch=batch)
    elif not all(layer.built for layer in model.layers):
        raise ValueError("A model without `call` needs layers that are built already.")
    elif model.optimizer is not None:
        model.optimizer.build(model.trainable_variables)
    if hasattr(model, "_enforce_jax_state_sharding"):  # Older steps on JAX read what this records.
        model._record_training_state_sharding_spec()


def compiled_with(model: keras.Model) -> dict[str, Any]:
    """The loss and the metrics of a compiled model, as arguments of `compile`."""
    loss, metrics = (getattr(model, name, None) for name in ("_compile_loss", "_compile_metrics"))
    return {
        "loss": model.loss,
        "loss_weights": getattr(loss, "_user_loss_weights", None),
        "metrics": getattr(metrics, "_user_metrics", None),
        "weighted_metrics": getattr(metrics, "_user_weighted_metrics", None),
    }


def metric_modes(model: keras.Model) -> dict[str, str]:
    """For each metric that says so, whether "min" or "max" is better."""
    metrics = [each for metric in model.metrics for each in getattr(metric, "metrics", [metric])]
    directions = {metric.name: getattr(metric, "_direction", None) for metric in metrics}
    return {name: "max" if way == "up" else "min" for name, way in directions.items() if way}


@functools.cache
def bookkeeping() -> frozenset[str]:
    """The attributes that Keras adds to any layer or model: names, caches and compile state."""
    model = keras.Model(inputs := keras.Input((1,)), keras.layers.Identity()(inputs))
    model.compile(None, "mse", metrics=["mse"])
    sequential = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    return frozenset({*vars(model), *vars(sequential), "_auto_config"} - {"activity_regularizer"})


def wiring(function: keras.Function) -> list[Any]:
    """Each call in a functional model, with the tensors that it takes as numbers."""
    numbers = {id(tensor): number for number, tensor in enumerate(function.inputs)}

    def numbered(value: Any) -> Any:
        is_tensor = isinstance(value, keras.KerasTensor)
        return f"tensor {numbers.setdefault(id(value), len(numbers))}" if is_tensor else value

    calls = [
        [node.operation, node.arguments.args, node.arguments.kwargs, node.outputs]
        for _, nodes in sorted(function._nodes_by_depth.items(), reverse=True)
        for node in nodes
    ]
    return keras.tree.map_structure(numbered, [calls, function.outputs])


def reader_of(dataset: keras.utils.PyDataset, shuffle: bool) -> Any:
    """What `fit` reads a `PyDataset` through, with its workers and its hooks for each epoch."""
    return get_data_adapter(dataset, shuffle=shuffle)
