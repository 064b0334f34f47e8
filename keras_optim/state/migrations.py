"""Brings the header and arrays of an earlier checkpoint format up to the next one."""

import zlib
from typing import Any

import numpy as np

from keras_optim.backends.base import Variable
from keras_optim.lowering.arrays import NUMPY
from keras_optim.state.spec import AVERAGE, LAST_WEIGHT, WEIGHT, slot_key
from keras_optim.state.state import HAS_LAST_WEIGHT, HOLDS_AVERAGE, as_array

_SET_ASIDE = "set_aside."


def from_format_1(header: dict[str, Any], datasets: dict[str, np.ndarray]) -> None:
    """Format 1 had a dataset for each array, one set of kept scalars, and no `constructed`."""
    names = {name: slot_key(name) for name in header["slots"]}
    names |= {"compensation": f"{WEIGHT}.rest", "average_compensation": f"{AVERAGE}.rest"}
    if header["options"]["use_ema"]:
        names[AVERAGE] = AVERAGE
    scalars = {key: float(array) for key, array in datasets.items() if not key[0].isdigit()}
    header |= {"constructed": None, "applied_rate": scalars.pop("applied_learning_rate")}
    header |= {"kept": scalars, "groups": [], "rate_scale": 1.0}
    for index, entry in enumerate(header["weights"]):
        entry |= {"group": None, "start": 0, "kept": {}}
        entry["flags"] = {"has_gradient": entry.pop("received")}
        entry["arrays"] = {
            names.get(name, name): [f"{index}.{name}", 0, entry["shape"]]
            for name in entry["arrays"]
        }


def from_format_2(header: dict[str, Any], arrays: list[dict[str, np.ndarray]]) -> None:
    """Format 2 saved the training weights as extra arrays while the model held its average."""
    header["guard"] = {}
    for entry, own in zip(header["weights"], arrays, strict=True):
        aside = {
            key.removeprefix(_SET_ASIDE): own.pop(key)
            for key in list(own)
            if key.startswith(_SET_ASIDE)
        }
        entry["average_checksum"] = 0
        if not aside:
            continue
        entry["average_crc"] = int(aside.pop("checksum"))
        entry["flags"][HOLDS_AVERAGE] = True
        if header["options"]["use_ema"]:
            own |= {key.replace(WEIGHT, AVERAGE): array for key, array in aside.items()}
        else:
            own |= {key if key != WEIGHT else LAST_WEIGHT: array for key, array in aside.items()}
            entry["flags"][HAS_LAST_WEIGHT] = True


def average_checksum(entry: dict[str, Any] | None, weight: Variable) -> int:
    """The checksum that shows whether a weight still holds the average that it was saved with.

    Format 2 saved a CRC instead. If that matches, this returns the weight's checksum, and otherwise
    a wrong one, so that the weight counts as reassigned.
    """
    if entry is None or "average_crc" not in entry:
        return entry["average_checksum"] if entry else 0
    values = as_array(weight)
    is_unchanged = zlib.crc32(values.ravel().view(np.uint8).data) == entry["average_crc"]
    return int(NUMPY.checksum(values)) ^ (not is_unchanged)
