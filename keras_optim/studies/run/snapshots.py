"""Values of variables, kept on disk so that a large model is in memory only once."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable, Sequence

import keras
import numpy as np

#: For each variable, where its value lies in the file.
Snapshot = list[int]


class Snapshots:
    """Equal values are kept once, such as a backbone under every seed, or slots of zeros."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[bytes, int] = {}

    def take(self, variables: Iterable[keras.Variable]) -> Snapshot:
        return [self._keep(np.asarray(each.numpy(), each.dtype)) for each in variables]

    def _keep(self, value: np.ndarray) -> int:
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        if (key := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[key] = self._file.seek(0, 2)
            self._file.write(content)
        return self._offsets[key]

    def _read(self, like: keras.Variable, offset: int) -> np.ndarray:
        value = np.empty(tuple(like.shape), like.dtype)
        self._file.seek(offset)
        self._file.readinto(value.reshape(-1).view(np.uint8).data)
        return value

    def restore(self, variables: Sequence[keras.Variable | None], snapshot: Snapshot) -> None:
        for variable, offset in zip(variables, snapshot, strict=True):
            if variable is not None:
                variable.assign(self._read(variable, offset))

    @np.errstate(all="ignore")
    def distance(self, variables: Sequence[keras.Variable], snapshot: Snapshot) -> float:
        """The squared L2 distance of the variables from the snapshot's first values."""
        pairs = ((x.numpy(), self._read(x, at)) for x, at in zip(variables, snapshot, strict=False))
        return sum(float(np.sum((np.float64(now) - np.float64(then)) ** 2)) for now, then in pairs)
