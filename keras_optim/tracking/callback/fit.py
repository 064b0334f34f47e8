"""Records one `fit`, by wrapping each call of the model's `train_function`.

The wrapper sees each step before any callback does, whatever their order. Keras also need not wait
for the step's results in order to pass them to the logger.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_optim.tracking.callback import backends, structure
from keras_optim.tracking.callback.backends import Values
from keras_optim.tracking.callback.losses import BatchLosses, scalar_losses
from keras_optim.tracking.callback.recorder import StepReport
from keras_optim.tracking.callback.session import Session
from keras_optim.tracking.callback.train_function import WatchedFunction

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def _may_run_the_model(callback: keras.callbacks.Callback) -> bool:
    """Whether code that is not Keras' own runs between two batches, and so might `evaluate`."""
    hooks = [getattr(callback, name, None) for name in _BATCH_HOOKS]
    return not all(str(getattr(hook, "__module__", "")).startswith("keras.") for hook in hooks)


class FitFollower:
    """Passes each step of one `fit` to the session's recorder.

    `params` is Keras' `Callback.params`. `others` lists the fit's other callbacks, if known.
    """

    def __init__(
        self,
        session: Session,
        model: keras.Model,
        params: Mapping[str, Any],
        others: Sequence[keras.callbacks.Callback],
    ) -> None:
        self.session = session
        self.epoch = 0
        self._model = model
        self._epoch_steps: int | None = params.get("steps")
        #: `minimize` supplies its own parameters, and uses no optimizer or `train_function`.
        self._is_minimizing = "minimizer" in params
        session.describe(params.get("minimizer", {}))
        self._has_backup = any(isinstance(c, keras.callbacks.BackupAndRestore) for c in others)
        self._has_only_keras_hooks = bool(others) and not any(map(_may_run_the_model, others))
        self._losses: BatchLosses | None = None
        self._layout = Values()
        self._function: Callable[..., Any] | None = None
        self._batch = 0
        self._is_wrapped = self._has_stepped = False
        session.at_close.callback(self._unwrap)

    def begin_batch(self, batch: int) -> None:
        model, self._batch = self._model, batch
        if self._is_minimizing:
            return
        # Set up only at the first batch, because a callback may first restore a checkpoint.
        if self._losses is None:
            recorder = self.session.recorder
            recorder.follow(structure.optimizers(model))
            # `initial_epoch` counts as resuming only if the optimizer has a step count too.
            is_resumed = recorder.batches > 0 if self.epoch else self._has_backup
            self.session.choose_first_step(is_resumed)
            self._losses = BatchLosses(model)
            if backends.BACKEND == "jax":
                self._layout = backends.layout_of(model)
        if not self._is_wrapped and model.train_function is not None:
            self._function, self._is_wrapped = model.train_function, True
            vars(model)["train_function"] = self._run_step

    def _unwrap(self) -> None:
        if vars(self._model).get("train_function") == self._run_step:
            vars(self._model)["train_function"] = self._function
        self._is_wrapped = False

    def _run_step(self, *arguments: Any) -> Any:
        was_wrapped, function, losses = self._is_wrapped, self._function, self._losses
        assert function is not None
        assert losses is not None
        if not was_wrapped:  # Another logger restored this wrapper after the fit had failed.
            return function(*arguments)
        self._unwrap()
        self._has_stepped = True
        model, recorder = self._model, self.session.recorder
        function = (watched := WatchedFunction.of(model)) or function
        is_stateless = backends.BACKEND == "jax"
        state = self._layout.holding(arguments[0] if is_stateless else ())
        recorder.prepare(state, lambda: model.trainable_weights, model.steps_per_execution)
        losses.before(state, is_undisturbed=self._has_only_keras_hooks and self._batch > 0)
        try:
            if is_stateless:
                logs, groups = function(state.groups, *arguments[1:])
                state = self._layout.holding(groups)
            else:
                logs = function(*arguments)
        except BaseException:  # Keras also raises to end an epoch when the data runs out.
            if not is_stateless:  # On JAX, Keras still has the state as it was.
                losses.restore(state, {})
            raise
        state.packed = watched.packed if watched else None
        later = losses.after(state, logs or {})
        losses.restore(state, logs)
        recorder.record(
            state, StepReport(later, losses.variables, functools.partial(self._ran, self._batch))
        )
        return (logs, state.groups) if is_stateless else logs

    def _ran(self, first_batch: int, counted: int) -> int:
        """The batches in an execution: `steps_per_execution`, or fewer if the data ran out."""
        most = self._model.steps_per_execution
        if not self._epoch_steps:
            return counted if 0 < counted < most else most
        # With `steps_per_epoch`, the last execution may also run past the end of the epoch.
        return max(1, min(most, self._epoch_steps - first_batch), min(counted, most))

    def end_batch(self, logs: Mapping[str, Any]) -> None:
        """Log the losses in `logs`, if the loop calls callbacks but never `train_function`."""
        if not self._has_stepped:
            self.session.recorder.record_losses(scalar_losses(logs))
