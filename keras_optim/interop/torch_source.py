"""Conversion from `torch.optim`. It reads the optimizer it is given and never imports PyTorch."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optim import schedules
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import adoption
from keras_optim.optimizers import BY_NAME

_ADAM = {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
_SLOTS = {
    "SGD": {"momentum_buffer": "velocity"},
    "Adagrad": {"sum": "accumulator"},
    "RMSprop": {
        "square_avg": "second_moment",
        "grad_avg": "first_moment",
        "momentum_buffer": "velocity",
    },
    "Adam": {**_ADAM, "max_exp_avg_sq": "max_second_moment"},
    "AdamW": {**_ADAM, "max_exp_avg_sq": "max_second_moment"},
    "Adamax": {"exp_avg": "first_moment", "exp_inf": "infinity_norm"},
    "NAdam": _ADAM,
    "RAdam": _ADAM,
    "Adadelta": {"square_avg": "second_moment", "acc_delta": "update_moment"},
}
#: The options under which our optimizer of the same name computes what PyTorch's does.
_CONVENTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"learning_rate_placement": "outside"},
    "RMSprop": {"learning_rate_placement": "outside"},
    "Adamax": {"epsilon_placement": "inside"},
    "RAdam": {"epsilon_placement": "uncorrected", "threshold": 5.0},
}
_RENAMED = {"lr": "learning_rate", "eps": "epsilon", "alpha": "rho"}
_SAME = (
    "momentum",
    "nesterov",
    "centered",
    "amsgrad",
    "rho",
    "momentum_decay",
    "initial_accumulator_value",
)
_REFUSED = {
    "maximize": "negate the loss instead",
    "dampening": "keras-optim's momentum has no dampening",
    "initial_lr": "a learning-rate scheduler drives it. Delete `initial_lr` from its "
    "`param_groups` to convert the current rate, then assign a Keras schedule",
}


def from_torch(optimizer: Any, variables: Sequence[Any] | None = None) -> Optimizer:
    """Return an optimizer of ours with the numerics of a `torch.optim` optimizer.

    Args:
        optimizer: It is left as it is.
        variables: The Keras weights that match its parameters, in the order of its
            `param_groups`. Frozen ones may be left out. With them, the groups, the step counts
            and the slots are copied too. Kernels may be in Keras' layout for dense, convolutional
            and depthwise layers.

    What can't be converted exactly raises a `ValueError`.
    """
    algorithm = type(optimizer).__name__
    if not type(optimizer).__module__.startswith("torch.optim") or algorithm not in _SLOTS:
        raise ValueError(
            f"Can't convert {algorithm}: `from_torch` takes instances of torch.optim's "
            f"{', '.join(_SLOTS)}, and no subclasses."
        )
    groups = [_settings(group) for group in optimizer.param_groups]
    # The base group needs every slot that any group does. Other rates become multiples of its rate.
    base = max(groups, key=lambda group: (bool(group.get("momentum")), group["learning_rate"]))
    decaying = next((group for group in groups if group["weight_decay"]), base)
    base = base | {"weight_decay_mode": decaying["weight_decay_mode"]}
    decay = optimizer.param_groups[0].get("lr_decay")
    rate = (
        schedules.inverse_time_decay(base["learning_rate"], decay)
        if decay
        else base["learning_rate"]
    )
    converted = BY_NAME[algorithm.lower()](
        **base | {"learning_rate": rate} | _CONVENTIONS.get(algorithm, {})
    )
    if variables is None:
        if name := next((k for group in groups for k in _differences(group, base)), None):
            raise ValueError(
                f"The `param_groups` differ in `{name}`. To convert them, give `variables`."
            )
        return converted

    pairs = _pairs(optimizer, list(variables))
    for number, (theirs, group) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        own = {id(parameter) for parameter in theirs["params"]}
        members = [weight for parameter, weight in pairs if id(parameter) in own]
        if theirs.get("lr_decay") != decay:
            raise ValueError("Can't convert `param_groups` that differ in `lr_decay`.")
        if members and (differences := _differences(group, base)):
            multiplier = differences.pop("learning_rate", base["learning_rate"]) / (
                base["learning_rate"] or 1
            )
            name = theirs.get("name", f"group {number}")
            converted.add_group(members, rate_multiplier=multiplier, name=name, **differences)
    _copy_state(optimizer, pairs, converted)
    return converted


def _pairs(optimizer: Any, weights: list[Any]) -> list[tuple[Any, Any]]:
    """Each parameter that trains, with its weight."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if len(weights) not in (len(parameters), len(trainable)):
        raise ValueError(
            f"The optimizer has {len(parameters)} parameters, {len(trainable)} of which train, but "
            f"`variables` has {len(weights)}."
        )
    pairs = zip(parameters if len(weights) == len(parameters) else trainable, weights, strict=True)
    return [(p, weight) for p, weight in pairs if p.requires_grad or weight.trainable]


def _copy_state(optimizer: Any, pairs: list[tuple[Any, Any]], converted: Optimizer) -> None:
    states = [optimizer.state.get(parameter, {}) for parameter, _ in pairs]
    steps = [int(state.get("step", 0)) for state in states]
    axes = [_axes(*pair) for pair in pairs]
    arrays = (
        {
            slot: _to_numpy(state[name]).transpose(order)
            for name, slot in _SLOTS[type(optimizer).__name__].items()
            if state.get(name) is not None
        }
        for state, order in zip(states, axes, strict=True)
    )
    products = [float(state.get("mu_product", 1.0)) for state in states]
    scalars = dict.fromkeys(converted.initial_scalars(), products)
    weights, starts = [weight for _, weight in pairs], [max(steps) - each for each in steps]
    adoption.adopt(converted, weights, max(steps), arrays, scalars, starts)


def _differences(group: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    idle = () if group["weight_decay"] else ("weight_decay_mode",)
    return {
        name: value for name, value in group.items() if value != base[name] and name not in idle
    }


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Translate one of the `param_groups` to our constructor's arguments."""
    for name in filter(group.get, _REFUSED):
        raise ValueError(f"Can't convert an optimizer with `{name}`: {_REFUSED[name]}.")
    arguments = {new: float(group[old]) for old, new in _RENAMED.items() if old in group}
    arguments |= {name: group[name] for name in _SAME if name in group}
    if "betas" in group:
        arguments["beta_1"], arguments["beta_2"] = map(float, group["betas"])
    is_decoupled = group.get("decoupled_weight_decay") or not group["weight_decay"]
    return {
        **arguments,
        "weight_decay": group["weight_decay"] or None,
        "weight_decay_mode": "decoupled" if is_decoupled else "l2",
    }


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    return (tensor if tensor.element_size() == 8 else tensor.float()).numpy()


def _axes(parameter: Any, weight: Any) -> tuple[int, ...]:
    """The transposition from PyTorch's layout to the weight's."""
    same = tuple(range(parameter.ndim))
    channels_last = (*same[2:], 1, 0) if parameter.ndim > 1 else same
    shape = tuple(weight.shape)
    fitting = [
        axes
        for axes in dict.fromkeys((same, channels_last))
        if tuple(parameter.shape[axis] for axis in axes) == shape
    ]
    # A depthwise kernel has its channels and their multiples on one axis, and Keras' on two.
    is_depthwise = parameter.ndim == len(shape) > 2 and parameter.shape[1] == 1
    if not fitting and is_depthwise and (shape[-2] * shape[-1], 1, *shape[:-2]) == parameter.shape:
        return channels_last
    if len(fitting) > 1 and sum(size > 1 for size in shape) > 1:
        # A square kernel fits both ways, so only its values can tell.
        theirs, ours = _to_numpy(parameter), keras.ops.convert_to_numpy(weight).astype(float)
        distances = [float(np.linalg.norm(theirs.transpose(axes) - ours)) for axes in fitting]
        if not min(distances) < 0.1 * max(distances):
            raise ValueError(
                f"Can't tell whether '{weight.name}' of shape {shape} is its parameter or the "
                "transpose, since its values match neither or both. Copy the weights first."
            )
        return fitting[distances.index(min(distances))]
    if not fitting:
        raise ValueError(
            f"'{weight.name}' has shape {shape}, but its parameter has {tuple(parameter.shape)}."
        )
    return fitting[0]
