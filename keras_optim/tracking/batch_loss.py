"""Each batch's own loss, from the running mean that Keras reports."""

import math
from typing import Any

import keras
import numpy as np

from keras_optim.backends.base import Variable

#: Once a batch adds less than this share to the float32 total, its last three digits are lost.
_SMALLEST_SHARE = 2.0**-14


class BatchLoss:
    """Takes differences of the total and the count of the `Mean` behind `logs["loss"]`.

    When the total has grown too large for that, or is no longer finite, it is set aside for the
    length of one batch and then put back, so Keras ends with the sum that it would have had.
    """

    def __init__(self, model: keras.Model, loss: float) -> None:
        means = [each for each in model.metrics if isinstance(each, keras.metrics.Mean)]
        matching = [
            each
            for each in means
            if float(each.count.numpy())
            and np.isclose(float(keras.ops.convert_to_numpy(each.result())), loss, equal_nan=True)
        ]
        matching.sort(key=lambda metric: "loss" not in metric.name)
        #: Empty if the model's own `train_step` reports a loss that is no running mean.
        self.variables: list[Variable] = [v for m in matching[:1] for v in (m.total, m.count)]
        self.restart()

    def restart(self) -> None:
        self._total = self._count = 0.0
        self.is_crowded = self.is_aside = False

    def set_aside(self) -> None:
        self.variables[0].assign(0.0)
        self.is_aside = True

    def of_batch(self, reported: float, values: list[float]) -> float:
        if not self.variables:
            return reported
        total, count = values
        if count <= self._count:  # Someone reset the metrics.
            self._total = self._count = 0.0
        added = total if self.is_aside else total - self._total
        loss = added / (count - self._count) if count else reported
        self._total, self._count = self._total + added, count
        self.is_crowded = not abs(added) >= _SMALLEST_SHARE * abs(self._total) or math.isinf(added)
        return loss

    def put_back(self, logs: dict[str, Any]) -> None:
        """Undo `set_aside`, in the metric and in the logs that later callbacks get."""
        self.variables[0].assign(self._total)
        self._total = float(self.variables[0].numpy())
        logs["loss"] = self._total / self._count
        self.is_aside = False
