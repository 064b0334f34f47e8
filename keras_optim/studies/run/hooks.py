"""Calls a problem's callbacks as `fit` would."""

from typing import Any

import keras
import numpy as np

from keras_optim.studies.run.loops.base import BaseLoop, to_numpy

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class RunCallbacks:
    def __init__(self, callbacks: list[Any], loop: BaseLoop, epochs: int, steps: int) -> None:
        self._callbacks = callbacks
        self._loop = loop
        self._tally = np.zeros(loop.width - 2)
        self.watch_batches = any(
            getattr(getattr(each, name), "__func__", None)
            is not getattr(keras.callbacks.Callback, name)
            for each in callbacks
            for name in _BATCH_HOOKS
        )
        loop.model.stop_training = False
        for each in callbacks:
            each.set_model(loop.model)
            each.set_params({"verbose": 0, "epochs": epochs, "steps": steps})

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call(self, hook: str, *arguments: Any, rate: float) -> float | None:
        """The callbacks see `rate` as the optimizer's. Returns another, if they set one."""
        variable = self._loop.rate
        variable.assign(shown := np.asarray(rate, variable.dtype))
        for each in self._callbacks:
            getattr(each, hook)(*arguments)
        return None if (now := variable.numpy()) == shown else float(now)

    def count(self, results: np.ndarray) -> None:
        """Metrics' variables add up over batches, as they do over replicas."""
        self._tally += results[:, 2:].sum(axis=0, dtype="float64")

    def new_epoch(self) -> None:
        self._tally[:] = 0

    def training_logs(self) -> dict[str, Any]:
        """The metrics of the epoch so far."""
        start = 0
        for variable in self._loop.tallied:
            end = start + int(np.prod(variable.shape))
            variable.assign(self._tally[start:end].reshape(variable.shape).astype(variable.dtype))
            start = end
        return plain(self._loop.model.get_metrics_result())


def plain(logs: dict[str, Any]) -> dict[str, Any]:
    arrays = {name: to_numpy(value) for name, value in logs.items()}
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}
