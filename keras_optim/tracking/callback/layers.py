"""Sorts weights into the layers that are logged."""

import math
from collections.abc import Sequence

import numpy as np

from keras_optim.tracking.store.series import safe_name

#: Each layer has two metrics, and MLflow's page of charts gets slow with many more layers.
MOST_LAYERS = 64


class Layers:
    """Groups weights, by their paths, into at most `MOST_LAYERS` layers.

    If there are too many, it uses their parent blocks, and then ranges of neighbouring layers.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        parts = [path.split("/")[:-1] or [path.partition(":")[0]] for path in paths]
        while all(len(each) > 1 and each[0] == parts[0][0] for each in parts) and parts:
            parts = [each[1:] for each in parts]  # The model's own name.
        names: list[str] = []
        for depth in range(max(map(len, parts), default=0), 0, -1):
            names = ["/".join(each[:depth]) for each in parts]
            if len(set(names)) <= MOST_LAYERS:
                break
        distinct = list(dict.fromkeys(names))
        size = math.ceil(len(distinct) / MOST_LAYERS) or 1
        runs = [distinct[start : start + size] for start in range(0, len(distinct), size)]
        self.names = [safe_name(x[0] if len(x) == 1 else f"{x[0]} to {x[-1]}") for x in runs]
        numbers = {name: number for number, run in enumerate(runs) for name in run}
        self._numbers = np.array([numbers[name] for name in names], int)

    def norms(self, squares: np.ndarray) -> np.ndarray:
        """Each layer's norm, from each weight's squared norm."""
        return np.sqrt(np.bincount(self._numbers, squares))
