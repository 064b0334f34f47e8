"""Losses of two weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Landscape(NamedTuple):
    loss: Callable
    start: tuple[float, float]
    limits: tuple[tuple[float, float], tuple[float, float]]

    def gradient(self, weights):
        """By a complex step, which is exact to rounding."""
        return [self.loss(weights + 1e-20j * axis).imag / 1e-20 for axis in np.eye(2)]

    def lowest(self):
        return self.loss(np.meshgrid(*(np.linspace(*ends, 1001) for ends in self.limits))).min()


RAVINE = Landscape(
    lambda w: 0.5 * (w[0] ** 2 / 2 + 50 * w[1] ** 2), (-4, 1), ((-4.5, 2), (-1.5, 1.5))
)
SADDLE = Landscape(
    lambda w: w[0] ** 2 / 2 + (w[1] ** 2 - 1) ** 2 / 4, (-2, 1e-4), ((-2.2, 1.2), (-1.5, 1.6))
)
#: A bowl with a dent on the way down.
SHALLOW_MINIMUM = Landscape(
    lambda w: (w[0] ** 2 + w[1] ** 2) / 4 - 0.6 * np.exp(-((w[0] + 2) ** 2) / 0.18),
    (-4, 1),
    ((-4.5, 1.8), (-1.5, 1.5)),
)
