"""Saved state: a JSON header that says what it is, and named arrays.

The header has the optimizer's description, and an entry for each weight. An entry says where
each of its arrays is. Small arrays share an HDF5 dataset, because each dataset is slow to write.
"""

import collections
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import path_of
from keras_optim.state import migrations, pairing, storage
from keras_optim.state.settings import Membership
from keras_optim.state.spec import LAST_WEIGHT, WEIGHT, WeightSpec
from keras_optim.state.state import (
    HAS_BEGUN,
    HAS_GRADIENT,
    OptimizerState,
    Parameter,
    as_array,
    set_counter,
)

FORMAT_VERSION = 3
_SMALL, _DATASET = 1 << 16, 1 << 22

Arrays = dict[str, np.ndarray]


class CheckpointError(ValueError):
    def __init__(self, mismatch: str) -> None:
        super().__init__(
            f"The saved optimizer state can't be loaded: {mismatch}. The optimizer is unchanged. "
            "To load only the model's weights, call `model.load_weights(path)` before `compile`, "
            "or `keras.saving.load_model(path, compile=False)`."
        )


def _write(store: Any, header: dict[str, Any], arrays: Iterable[Arrays]) -> None:
    keys: list[str] = []

    def put(key: str, array: np.ndarray) -> None:
        """A sharded file limits a dataset's size, so the rest goes into `key+1` and so on."""
        parts = math.ceil(array.nbytes / (getattr(store, "max_shard_size", math.inf) / 2))
        for number, part in enumerate(
            np.array_split(array.ravel(), parts) if parts > 1 else [array]
        ):
            keys.append(f"{key}+{number}" if number else key)
            store[keys[-1]] = part

    shared: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    sizes: collections.Counter[str] = collections.Counter()
    totals: collections.Counter[str] = collections.Counter()
    entries = []
    for index, (entry, own) in enumerate(zip(header["weights"], arrays, strict=True)):
        locations: dict[str, Any] = {}
        for name, array in own.items():
            if array.size > _SMALL:
                put(key := f"{index}.{len(locations)}", array)
            else:
                key = f"{array.dtype}.{totals[array.dtype.name] // _DATASET}"
                totals[array.dtype.name] += array.size
                shared[key].append(array.ravel())
            locations[name] = [key, sizes[key], list(array.shape)]
            sizes[key] += array.size
        entries.append(entry | {"arrays": locations})
    for key, parts in shared.items():
        put(key, np.concatenate(parts))
    text = json.dumps(header | {"format_version": FORMAT_VERSION, "weights": entries})
    put("header", np.frombuffer(text.encode(), np.uint8))
    # One of Keras' optimizers would load this file by position if it had as many datasets as that
    # optimizer has variables. Pad the file to a count that none of them has.
    theirs = {own + slots * len(entries) for own in (1, 2, 3) for slots in range(6)}
    for count in itertools.takewhile(theirs.__contains__, itertools.count(len(keys))):
        store[f"padding.{count}"] = np.zeros(1, np.uint8)


def _read(store: Any) -> Arrays:
    parts: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for key in store.keys():  # noqa: SIM118  A store is no dict.
        name, _, number = key.partition("+")
        parts[name][int(number or 0)] = np.asarray(store[key])
    return {
        name: np.concatenate([each[n] for n in range(len(each))]) if len(each) > 1 else each[0]
        for name, each in parts.items()
    }


def save(store: Any, description: dict[str, Any], state: OptimizerState) -> None:
    starts = as_array(state.starts).tolist()
    flags = {name: as_array(variable).tolist() for name, variable in state.flags.items()}
    kept = {name: as_array(variable).tolist() for name, variable in state.kept.items()}
    checksums = as_array(state.checksums).tolist() if state.checksums is not None else None
    entries = [
        {
            "path": path_of(each.weight),
            "shape": list(each.spec.weight.shape),
            "dtype": each.spec.dtype,
            "checksum": pairing.checksum(each.weight),
            "trainable": bool(each.weight.trainable),
            **each.membership._asdict(),
            "sparse": each.is_sparse,
            "start": starts[each.column],
            "flags": {name: bool(values[each.column]) for name, values in flags.items()},
            "kept": {} if state.shares_kept else {n: v[each.column] for n, v in kept.items()},
            "average_checksum": checksums[each.column] if checksums else 0,
        }
        for each in state.parameters
    ]
    header = description | {
        "batches": int(as_array(state.counter)),
        "applied_rate": float(as_array(state.applied_rate)),
        "kept": {name: each if state.shares_kept else each[0] for name, each in kept.items()},
        "guard": {name: float(as_array(variable)) for name, variable in state.guard.items()},
        "weights": entries,
    }
    arrays = (
        {key: as_array(variable) for key, variable in each.variables.items() if key != WEIGHT}
        for each in state.parameters
    )
    _write(store, header, arrays)


class Checkpoint:
    """Saved state. It is read whole and checked for damage before any variable changes."""

    def __init__(self, store: Any) -> None:
        try:
            datasets = _read(store)
            self.header = header = json.loads(datasets.pop("header").tobytes())
            #: The format that the file was written in. Its contents are migrated to the current
            #: one.
            self.version: int = header["format_version"]
            if self.version > FORMAT_VERSION:
                raise CheckpointError(
                    f"it has format {self.version}, and this release reads up to "
                    f"{FORMAT_VERSION}, so upgrade keras-optim"
                )
            if self.version == 1:
                migrations.from_format_1(header, datasets)
            self.entries: list[pairing.Entry] = header["weights"]
            self.arrays = [_arrays_of(entry, datasets) for entry in self.entries]
            if self.version <= 2:
                migrations.from_format_2(header, self.arrays)
        except CheckpointError:
            raise
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise CheckpointError(f"it is damaged ({type(error).__name__}: {error})") from error

    def save(self, store: Any, description: dict[str, Any]) -> None:
        _write(store, self.header | description, self.arrays)

    def membership(self, index: int) -> Membership:
        return Membership(self.entries[index]["group"], self.entries[index]["decays"])

    def misfit(self, index: int, spec: WeightSpec) -> str | None:
        """Why the saved state at this index does not fit such a weight, or None if it fits."""
        arrays = self.arrays[index]
        for name in spec.values.keys() - {LAST_WEIGHT}:
            for key, node in storage.of_arrays(name, spec.values[name], arrays).inputs.items():
                if key != WEIGHT and (key not in arrays or arrays[key].shape != node.shape):
                    path, slot = self.entries[index]["path"], key.removeprefix("slot.")
                    return f"it has no `{slot}` of shape {node.shape} for '{path}'"
        return None

    def restore(self, state: OptimizerState, indices: Sequence[int | None]) -> None:
        """Copy the saved state into the variables. A weight whose index is None starts afresh."""
        header = self.header
        updates = header["batches"] // (header["options"]["gradient_accumulation_steps"] or 1)
        entries = [None if index is None else self.entries[index] for index in indices]
        set_counter(state.counter, header["batches"])

        def assign(variable: Any, own: float, of_entry: Any = None, fresh: float = 0) -> None:
            each = [of_entry(entry) if entry else fresh for entry in entries] if of_entry else None
            backend.assign(
                variable, np.array(own if each is None else [own, *each], variable.dtype)
            )

        assign(state.applied_rate, header["applied_rate"])
        assign(state.starts, 0, lambda entry: entry["start"], updates)
        for name, variable in state.flags.items():
            # Format 1 has no record of these two, which any update sets.
            unknown = bool(updates) and name in (HAS_BEGUN, HAS_GRADIENT)
            assign(variable, 0, lambda entry, n=name, u=unknown: entry["flags"].get(n, u))
        for name, variable in state.guard.items():
            assign(variable, header["guard"].get(name, 0.0))
        for name, variable in state.kept.items():
            if (own := header["kept"].get(name)) is not None:
                of_entry = lambda entry, n=name, own=own: entry["kept"].get(n, own)  # noqa: E731
                assign(variable, own, None if state.shares_kept else of_entry, own)
        if state.checksums is not None:
            sums = map(migrations.average_checksum, entries, (x.weight for x in state.parameters))
            backend.assign(state.checksums, np.array([0, *sums], "int32"))
            state.may_hold_average = True
        for parameter, index in zip(state.parameters, indices, strict=True):
            if index is None:
                parameter.restart()
            else:
                parameter.is_sparse = self.entries[index]["sparse"]
                _restore_arrays(parameter, self.arrays[index])


def _restore_arrays(parameter: Parameter, arrays: Mapping[str, np.ndarray]) -> None:
    """Restore one weight's state, converting it if it was saved under another `state_dtype`."""
    for name, stored in parameter.spec.values.items():
        keys = stored.inputs.keys() - {WEIGHT}
        if not keys or (name != WEIGHT and name not in arrays):
            continue
        saved, own = storage.of_arrays(name, stored, arrays), arrays
        if type(saved) is not type(stored):
            weight = {WEIGHT: as_array(parameter.weight)} if name == WEIGHT else {}
            own = storage.encode(stored, storage.decode(saved, {**arrays, **weight}))
        parameter.assign({key: own[key] for key in keys})


def _arrays_of(entry: pairing.Entry, datasets: Arrays) -> Arrays:
    arrays = {}
    for name, (key, start, shape) in entry["arrays"].items():
        size = math.prod(shape)
        flat = datasets[key].ravel()[start : start + size] if key in datasets else None
        if flat is None or flat.size != size:
            raise CheckpointError(
                f"the `{name.removeprefix('slot.')}` of '{entry['path']}' is missing or damaged"
            )
        arrays[name] = flat.reshape(shape)
    return arrays
