"""Matches each weight to its saved state.

Names alone are unreliable: Keras numbers unnamed layers per process, so `dense_1` may be the second
layer of the saved model and the first of this one. Positions are unreliable too, since they count
only trainable weights. But Keras loads the weights before the optimizer, so a checksum of a
weight's values identifies it.
"""

import collections
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable, path_of
from keras_optim.rules.operations import HALVES
from keras_optim.state.adapters import is_adapter
from keras_optim.state.groups import short_path
from keras_optim.state.state import as_array

Entry = dict[str, Any]
_SAMPLES = 4_096


def checksum(weight: Variable) -> int | None:
    """A checksum of a sample of the weight's values, or None if they can't be read now."""
    if not backend.is_readable(weight):
        return None
    values = as_array(weight).ravel()
    return zlib.crc32(values[:: values.size // _SAMPLES | 1].astype(np.float32).tobytes())


def _unnumbered(path: str) -> str:
    return re.sub(r"_\d+(?=/|:|$)", "", short_path(path))


def _fits(weight: Variable, entry: Entry) -> bool:
    dtypes = {backend.dtype_of(weight), entry["dtype"]}
    is_alike = len(dtypes) == 1 or not dtypes & set(HALVES)
    return is_alike and list(weight.shape) == entry["shape"]


def pair_up(weights: Sequence[Variable], saved: list[Entry], are_loaded: bool) -> list[int | None]:
    """For each weight, the index of its saved state, or None.

    `are_loaded` says whether the weights are known to have been loaded with this state. If not,
    or if the state has no checksums, weights that are named alike pair up by position.
    """
    paths = list(map(path_of, weights))
    sums = [checksum(each) if saved and "checksum" in saved[0] else None for each in weights]
    pairs: dict[int, int] = {}

    def join(own: Callable[[int], Any], theirs: Callable[[Entry], Any]) -> None:
        """Pair unmatched weights and entries by key, in order, if as many of each have that key."""
        taken = set(pairs.values())
        here, there = collections.defaultdict(list), collections.defaultdict(list)
        for index in range(len(weights)):
            if index not in pairs and (key := own(index)) is not None:
                here[key].append(index)
        for index, entry in enumerate(saved):
            if index not in taken:
                there[theirs(entry)].append(index)
        for key, indices in here.items():
            if len(indices) == len(there[key]):
                candidates = zip(indices, there[key], strict=True)
                pairs.update({i: j for i, j in candidates if _fits(weights[i], saved[j])})

    def leaf(path: str) -> str:
        return _unnumbered(path).rpartition("/")[2]

    join(
        lambda i: None if sums[i] is None else (sums[i], leaf(paths[i]), tuple(weights[i].shape)),
        lambda entry: (entry.get("checksum"), leaf(entry["path"]), tuple(entry["shape"])),
    )
    confirmed = dict(pairs)
    if not (are_loaded and any(each is not None for each in sums)):
        trainable = [index for index, entry in enumerate(saved) if entry["trainable"]]
        for indices in (list(range(len(saved))), trainable):
            names = [_unnumbered(saved[index]["path"]) for index in indices]
            is_consistent = all(indices[i : i + 1] == [j] for i, j in confirmed.items())
            is_reordered = sorted(paths) == sorted(saved[index]["path"] for index in indices)
            if names == list(map(_unnumbered, paths)) and is_consistent and not is_reordered:
                pairs |= {i: j for i, j in enumerate(indices) if _fits(weights[i], saved[j])}
                break
    # A weight that changed after loading has another checksum. Match it by name, but only if the
    # names agree in all pairs so far.
    if all(short_path(paths[i]) == short_path(saved[j]["path"]) for i, j in pairs.items()):
        for name in (str, short_path):
            join(lambda i, name=name: name(paths[i]), lambda entry, name=name: name(entry["path"]))  # type: ignore[misc]
    return [
        None
        if is_adapter(paths[i]) and sums[i] is not None and i not in confirmed
        else pairs.get(i)
        for i, weight in enumerate(weights)
    ]


def why_unpaired(weight: Variable, saved: list[Entry]) -> str:
    path, dtype = path_of(weight), backend.dtype_of(weight)
    for entry in saved:
        if short_path(entry["path"]) == short_path(path) and not _fits(weight, entry):
            return (
                f"'{path}' has shape {tuple(weight.shape)} and dtype {dtype}, but its state was "
                f"saved for shape {tuple(entry['shape'])} and dtype {entry['dtype']}"
            )
    return f"it has no state for '{path}', which may have been frozen then"
