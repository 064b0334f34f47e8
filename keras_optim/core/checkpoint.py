"""Saved state: a JSON header that says what it is, and one named array for each variable."""

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.core.exclusions import Exclusions, short_path
from keras_optim.core.options import Number
from keras_optim.core.recipe import LOW_PRECISION
from keras_optim.core.state import path_of

if TYPE_CHECKING:
    from keras_optim.core.optimizer import Optimizer

FORMAT_VERSION = 1

#: These change how a step is computed or how the slots started, not what the state means.
_FREE_OPTIONS = ("fused", "initial_accumulator_value")


class CheckpointError(ValueError):
    def __init__(self, mismatch: str) -> None:
        super().__init__(
            f"The saved optimizer state does not fit: {mismatch}. The optimizer is unchanged. To "
            "load only the model's weights, call `model.load_weights(path)` before `compile`, or "
            "`keras.saving.load_model(path, compile=False)`."
        )


def save(optimizer: "Optimizer", store: Any) -> None:
    if optimizer._pending is not None:
        header, arrays = optimizer._pending.header, optimizer._pending.arrays
        for key, array in arrays.items():
            store[key] = array
    elif optimizer._state is not None:
        header = _describe(optimizer)
        state = optimizer._state
        for name, variable in state.scalars().items():
            store[name] = variable.numpy()
        for parameter in state.parameters:
            for name, variable in parameter.saved.items():
                store[f"{parameter.index}.{name}"] = variable.numpy()
    else:
        return
    store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)


def _describe(optimizer: "Optimizer") -> dict[str, Any]:
    state = optimizer._built_state()
    optimizer._store(optimizer._settings.changed_in(state.hyperparameters))
    received = state.received.numpy() if state.received is not None else None
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": type(optimizer).__name__,
        "options": optimizer._settings.values,
        "learning_rate": None if optimizer._rate.variable is None else optimizer._rate.number(),
        "batches": int(optimizer._iterations.numpy()),
        "slots": list(state.slot_names),
        "required_slots": list(optimizer.initial_slots()),
        "weights": [
            {
                "path": path_of(parameter.weight),
                "shape": [int(size) for size in parameter.weight.shape],
                "dtype": parameter.dtype,
                "trainable": bool(parameter.weight.trainable),
                "decays": parameter.decays,
                "received": received is not None and bool(received[parameter.index]),
                "sparse": parameter.is_sparse,
                "arrays": list(parameter.saved),
            }
            for parameter in state.parameters
        ],
    }


def load(optimizer: "Optimizer", store: Any) -> None:
    keys = set(store.keys())
    if "header" not in keys:
        # Keras saves a step count and a rate even for an optimizer that was never built.
        if keys <= {"0", "1"} and not (keys and np.asarray(store["0"]).any()):
            return
        raise CheckpointError(
            f"it comes from one of Keras' own optimizers, not from {type(optimizer).__name__} of "
            "keras-optim (to keep it, load it into that optimizer and use `keras_optim.from_keras`)"
        )
    header = json.loads(np.asarray(store["header"]).tobytes())
    saved = Checkpoint(header, {key: np.asarray(store[key]) for key in keys - {"header"}})
    saved.check_options(optimizer)
    if optimizer.built:
        saved.restore_state(optimizer, saved.match(optimizer, optimizer._trainable_variables))
    else:
        # `build` restores the rest, once there are weights to match.
        optimizer._pending = saved
    saved.restore_options(optimizer)


class Checkpoint:
    def __init__(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.header = header
        self.arrays = arrays

    def check_options(self, optimizer: "Optimizer") -> None:
        header, name = self.header, type(optimizer).__name__
        if header["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"it has format {header['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}, so upgrade keras-optim"
            )
        if header["algorithm"] != name:
            raise CheckpointError(f"it was saved by {header['algorithm']}, but this is {name}")
        slots = list(optimizer.slot_names)
        if slots not in (header["slots"], header["required_slots"]):
            raise CheckpointError(
                f"it has the slots {header['slots']}, but this {name} has {slots}"
            )
        for key, option in optimizer._settings.options.items():
            own = optimizer._settings.values[key]
            saved = header["options"].get(key, own)
            view = option.structure if isinstance(option, Number) else lambda value: value
            if key not in _FREE_OPTIONS and view(saved) != view(own):
                raise CheckpointError(f"it was saved with {key}={saved!r}, but here {key}={own!r}")

    def match(self, optimizer: "Optimizer", weights: list[Variable]) -> list[int]:
        """For each weight, the index of its saved state. Raises unless all of it can be loaded."""
        saved = self.header["weights"]
        indices = _pair_up(weights, saved)
        for weight, index in zip(weights, indices, strict=True):
            entry, path, dtype = saved[index], path_of(weight), backend.dtype_of(weight)
            if list(weight.shape) != entry["shape"]:
                raise CheckpointError(
                    f"'{path}' has shape {tuple(weight.shape)}, but its state was saved for "
                    f"shape {tuple(entry['shape'])}"
                )
            if dtype != entry["dtype"] and {dtype, entry["dtype"]} & set(LOW_PRECISION):
                raise CheckpointError(
                    f"'{path}' has dtype {dtype}, but its state was saved for {entry['dtype']}"
                )
            for name in entry["arrays"]:
                array = self.arrays.get(f"{index}.{name}")
                if array is None or list(array.shape) != entry["shape"]:
                    raise CheckpointError(f"the `{name}` of '{path}' is missing or damaged")
        state = optimizer._state
        if state is not None and state.is_traced:
            for parameter, index in zip(state.parameters, indices, strict=True):
                if parameter.decays != saved[index]["decays"]:
                    raise CheckpointError(
                        f"it differs on whether '{path_of(parameter.weight)}' is excluded from "
                        "weight decay, and the training step has been compiled"
                    )
        return indices

    def restore_options(self, optimizer: "Optimizer") -> None:
        header = self.header
        for key, option in optimizer._settings.options.items():
            if isinstance(option, Number) and key in header["options"]:
                setattr(optimizer, key, header["options"][key])
        if header["learning_rate"] is not None and optimizer._rate.variable is not None:
            optimizer.learning_rate = header["learning_rate"]
        optimizer._iterations.assign(header["batches"])

    def restore_state(self, optimizer: "Optimizer", indices: list[int]) -> None:
        state = optimizer._built_state()
        entries = [self.header["weights"][index] for index in indices]
        for name, variable in state.scalars().items():
            variable.assign(self.arrays[name])
        if state.received is not None:
            state.received.assign([float(entry["received"]) for entry in entries])
        for parameter, index, entry in zip(state.parameters, indices, entries, strict=True):
            parameter.is_sparse = entry["sparse"]
            for name, variable in parameter.saved.items():
                variable.assign(self.arrays[f"{index}.{name}"])
        if [p.decays for p in state.parameters] != [entry["decays"] for entry in entries]:
            for parameter, entry in zip(state.parameters, entries, strict=True):
                parameter.decays = entry["decays"]
            excluded = [short_path(path_of(p.weight)) for p in state.parameters if not p.decays]
            optimizer._exclusions = Exclusions(paths=excluded)
            state.plan(optimizer)


def _pair_up(weights: list[Variable], saved: list[dict[str, Any]]) -> list[int]:
    """By position, as Keras loads the weights themselves, or else by path.

    Position comes first because Keras numbers unnamed layers per process: `dense_1`
    may be the second layer of the saved model and the first of this one.
    """
    paths = [path_of(weight) for weight in weights]
    saved_paths = [entry["path"] for entry in saved]

    def by_name(name: Callable[[str], str]) -> list[int] | None:
        index = {name(path): position for position, path in enumerate(saved_paths)}
        if len(index) == len(saved) and all(name(path) in index for path in paths):
            return [index[name(path)] for path in paths]
        return None

    def unnumbered(path: str) -> str:
        return re.sub(r"_\d+(?=/|:|$)", "", short_path(path))

    named = by_name(str) or by_name(short_path)
    trainable = [index for index, entry in enumerate(saved) if entry["trainable"]]
    for indices in (list(range(len(saved))), trainable):
        if [unnumbered(saved_paths[index]) for index in indices] == list(map(unnumbered, paths)):
            if named and len(paths) == len(saved) and named != indices:
                raise CheckpointError("its weights have the same names, but in another order")
            return indices
    if named:
        return named
    unknown = next((path for path in paths if path not in saved_paths), paths[0])
    raise CheckpointError(
        f"it is for {len(saved)} weights ({', '.join(saved_paths[:4])}, ...), and has nothing for "
        f"'{unknown}', one of the {len(paths)} here. That may have been frozen during training"
    )
