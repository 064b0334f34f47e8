"""Making a run MLflow's active one, so that its own calls go there too."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ClassVar

import mlflow

from keras_optim.tracking.store import mlflow_internals
from keras_optim.tracking.store.client import Store


class Activation:
    """A context in which `run` is MLflow's active run.

    It edits MLflow's stack of runs directly, because `mlflow.end_run` blocks for minutes in an
    outage, prints the URI's password, and works only in the thread that started the run.
    """

    _entered: ClassVar[list["Activation"]] = []

    def __init__(self, store: Store, run: mlflow.ActiveRun) -> None:
        self._store, self.run = store, run
        self._stack: list[mlflow.ActiveRun] = []
        self._undo: Callable[[], None] = lambda: None

    def __enter__(self) -> None:
        self._stack = mlflow_internals.active_runs()
        if not (mlflow.is_tracking_uri_set() and self._store.is_mlflows()):
            self._undo = mlflow_internals.point_at(self._store.uri)
        self._stack.append(self.run)
        self._entered.append(self)

    def __exit__(self, *error: object) -> None:
        self._entered.remove(self)
        if self.run in self._stack:  # Unless the user has ended it.
            self._stack.remove(self.run)
        self._undo()

    @classmethod
    @contextlib.contextmanager
    def set_aside(cls) -> Iterator[None]:
        """Deactivate another logger's run for a while, so it isn't mistaken for the user's run."""
        active = mlflow.active_run()
        other = next((each for each in cls._entered if each.run is active), None)
        if other:
            other.__exit__()
        try:
            yield
        finally:
            if other:
                other.__enter__()


def start_run(store: Store, experiment_id: str | None, name: str | None) -> mlflow.ActiveRun:
    """Start a run as MLflow does, with its tags and system metrics, but leave it inactive."""
    undo = mlflow_internals.point_at(store.uri)
    try:
        with store.guarded():
            mlflow.start_run(experiment_id=experiment_id, run_name=name)
        return mlflow_internals.active_runs().pop()
    finally:
        undo()
