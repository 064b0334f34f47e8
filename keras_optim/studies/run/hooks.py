"""Calls a problem's callbacks as `fit` would."""

from typing import Any

import keras
import numpy as np

from keras_optim.studies.plan import data
from keras_optim.studies.run.loops.base import BaseLoop

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_IDLE_HOOKS = [getattr(keras.callbacks.Callback, name) for name in _BATCH_HOOKS]


class RunCallbacks:
    def __init__(self, callbacks: list[Any], loop: BaseLoop, epochs: int, steps: int) -> None:
        self.callbacks, self._loop = callbacks, loop
        #: The metrics' variables, added up over the epoch's batches as they are over replicas.
        self.tally = np.zeros(loop.width - 2)
        hooks = (getattr(each, name) for each in callbacks for name in _BATCH_HOOKS)
        self.watch_batches = any(getattr(x, "__func__", None) not in _IDLE_HOOKS for x in hooks)
        loop.model.stop_training = False
        for each in callbacks:
            each.set_model(loop.model)
            each.set_params({"verbose": 0, "epochs": epochs, "steps": steps})

    def call(self, hook: str, *arguments: Any, logs: dict[str, Any], rate: float) -> float | None:
        """The callbacks see `rate` as the optimizer's. Returns another, if they set one."""
        arrays = {name: data.to_numpy(value) for name, value in logs.items()}
        logs = {name: array if array.ndim else array.item() for name, array in arrays.items()}
        self._loop.rate.assign(shown := np.asarray(rate, self._loop.rate.dtype))
        for each in self.callbacks:
            getattr(each, hook)(*arguments, logs)
        return None if (now := self._loop.rate.numpy()) == shown else float(now)

    def training_logs(self) -> dict[str, Any]:
        """The metrics of the epoch so far."""
        ends = np.cumsum([np.prod(each.shape) for each in self._loop.tallied], dtype=int)
        for variable, part in zip(self._loop.tallied, np.split(self.tally, ends), strict=False):
            variable.assign(part.reshape(variable.shape).astype(variable.dtype))
        return self._loop.model.get_metrics_result() if self.callbacks else {}
