"""Chooses the updates at which to log the costlier metrics: moments, and norms by layer."""

import math

import numpy as np

#: Bias correction matters most in these first updates, so each of them is measured.
EARLY_UPDATES = 50


def next_measured(update: int) -> int:
    """The first update after this one at which the moments are measured."""
    if update < EARLY_UPDATES:
        return update + 1
    return min(math.ceil(update * 1.2), update + 1000)


def next_by_layer(update: int) -> int:
    """The first update after this one that is logged for each layer and group."""
    return update + min(1 + update // 8, 500)


def measured_batches(steps: int, batches_per_update: int) -> np.ndarray:
    """For each of a run's batches, whether it ends an update that is measured."""
    flags, update = np.zeros(steps, bool), 1
    while update * batches_per_update <= steps:
        flags[update * batches_per_update - 1] = True
        update = next_measured(update)
    return flags
