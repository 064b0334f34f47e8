"""The Keras callback."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras

from keras_optim import checks
from keras_optim.tracking.callback import backends, loop, packaging, runs, watchdog
from keras_optim.tracking.callback.fit import FitFollower
from keras_optim.tracking.callback.session import Session


class MLflowLogger(keras.callbacks.Callback):
    """Logs a `fit` to MLflow: each batch's own loss, the rate, and what the optimizer's steps do.

    It writes to MLflow's active run. If there is none, it starts one and ends it with the fit.

    Args:
        tracking_uri: By default the one set for MLflow, else the current folder's store.
        experiment: The experiment of a new run. By default MLflow's, else "keras-optim".
        run_name: The name of a new run.
        params: Further parameters to log.
        log_model: Whether to log the trained model, in a form that needs no keras-optim.

    Attributes:
        run_id: The run of the latest fit.
        model_uri: The model that it logged, for `mlflow.pyfunc.load_model`.
    """

    #: Tells Keras that it need not wait for a batch's results before it calls this callback.
    async_safe = True

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        params: dict[str, Any] | None = None,
        log_model: bool = False,
    ) -> None:
        super().__init__()
        self.tracking_uri = tracking_uri
        self.experiment = experiment
        self.run_name = run_name
        self.log_model = checks.one_of("log_model", log_model, (False, True))
        self.run_id: str | None = None
        self.model_uri: str | None = None
        self._extra_params = {str(name): str(value) for name, value in (params or {}).items()}
        self._fit: FitFollower | None = None
        self._ends_itself = True
        self._last = _Last(self._finish)

    def _open(self, fit: FrameType | None = None, is_shared: bool = False) -> Session:
        run = runs.open_run(self.tracking_uri, self.experiment, self.run_name)
        run.is_shared |= is_shared
        self.run_id, self.model_uri = run.run_id, None
        return Session(run, self._extra_params, fit)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._fit, model = None, self.model
        if not backends.is_chief(model):
            return
        callbacks, frame = watchdog.caller()
        session = self._open(frame, any(map(_is_mlflow_callback, callbacks)))
        others = [each for each in callbacks if each is not self] if frame else []
        self._fit = FitFollower(session, model, self.params or {}, others)
        session.at_close.callback(setattr, self, "_fit", None)
        # End the run from a callback at the end of the list, because callbacks after this one may
        # still log to the run or restore the best weights.
        self._ends_itself = not callbacks
        if self._last in callbacks:  # The user's own `CallbackList` has served an earlier fit.
            callbacks.remove(self._last)
        callbacks.append(self._last)

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._fit:
            self._fit.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self._fit:
            self._fit.begin_batch(batch)

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if fit := self._fit:
            fit.end_batch(logs or {})

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._fit:
            self._fit.session.end_epoch(logs or {})

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        if self._ends_itself:
            self._finish()

    def _finish(self) -> None:
        if self._fit:
            session = self._fit.session
            was_cut_short = session.was_terminated and self.model.stop_training
            session.recorder.check_weights()
            if self.log_model and not was_cut_short:
                self.model_uri = session.log_model(self.model)
            session.close("KILLED" if was_cut_short else "FINISHED")

    @contextlib.contextmanager
    def track(
        self, optimizer: loop.Optimizers, model: keras.Model | None = None
    ) -> Iterator[loop.TrackedLoop]:
        """Log a hand-written loop, which calls `step` on the result after each batch.

        Args:
            optimizer: An optimizer, or a dict of them by name.
            model: Needed for `log_model`, and to measure the first update of an unbuilt optimizer.
        """
        followed = loop.candidates(optimizer)
        if self.log_model and model is None:
            raise ValueError("`log_model=True` needs the model: `track(optimizer, model)`.")
        if not backends.is_chief(model):
            yield loop.TrackedLoop(None, followed, model)
            return
        session, status = self._open(), "FAILED"
        try:
            yield (tracked := loop.TrackedLoop(session, followed, model))
            session.recorder.settle()
            if tracked.steps and not session.recorder.has_updated:
                warnings.warn(
                    "No optimizer made an update, so no rate or norm was logged. With "
                    "`stateless_apply`, give its result to `step` as `state=`.",
                    stacklevel=3,
                )
            if self.log_model and tracked.has_stale_model():
                packaging.give_up("Assign the trained values to it before the `with` block ends.")
            elif self.log_model:
                self.model_uri = session.log_model(model)
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            session.close("KILLED" if session.was_terminated and status == "FAILED" else status)


class _Last(keras.callbacks.Callback):
    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish = finish

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._finish()


def _is_mlflow_callback(callback: keras.callbacks.Callback) -> bool:
    """Whether this is MLflow's callback. It checks by name, as importing may load TensorFlow."""
    return any(
        each.__name__ == "MlflowCallback" and each.__module__.startswith("mlflow.")
        for each in type(callback).__mro__
    )
