"""What we need of MLflow that it does not make public. Tested with 3.1 and 3.19."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import mlflow
from mlflow import environment_variables
from mlflow.tracking import fluent
from mlflow.tracking._tracking_service import utils as tracking_service


def backend_of(client: mlflow.MlflowClient) -> Any:
    """The store behind a client. The client's writes copy every point, and print the password."""
    return client._tracking_client.store


@functools.cache
def schema_revisions() -> list[str]:
    """The database schemas that this MLflow knows, starting with the one that it uses."""
    from alembic.script import ScriptDirectory
    from mlflow.store.db.utils import _get_alembic_config

    scripts = ScriptDirectory.from_config(_get_alembic_config(db_url=""))
    return [script.revision for script in scripts.walk_revisions()]


def allows_file_store() -> bool:
    switch = getattr(environment_variables, "MLFLOW_ALLOW_FILE_STORE", None)
    return switch is None or switch.get()


def workspace() -> str | None:
    """The server's workspace that requests go to."""
    if not hasattr(mlflow, "set_workspace"):
        return None
    from mlflow.utils.workspace_context import get_request_workspace

    return get_request_workspace()


def chosen_experiment_id() -> str | None:
    """What `mlflow.set_experiment` chose."""
    return fluent._active_experiment_id


def point_at(uri: str) -> Callable[[], None]:
    """Send MLflow's calls to `uri`, and return what undoes that.

    `set_tracking_uri` would also reset tracing, and put the URI's password in the environment.
    """
    before, tracking_service._tracking_uri = tracking_service._tracking_uri, uri

    def undo() -> None:
        if tracking_service._tracking_uri is uri:
            tracking_service._tracking_uri = before

    return undo


def active_runs() -> list[mlflow.ActiveRun]:
    """This thread's live stack of runs."""
    return fluent._active_run_stack.get()


def note_last_active(run_id: str) -> None:
    fluent._last_active_run_id.set(run_id)


def stop_system_metrics(run_id: str, wait: bool) -> None:
    """Stop MLflow's system metrics without their last write, which hangs in an outage."""
    if monitor := fluent.run_id_to_system_metrics_monitor.pop(run_id, None):
        (thread := threading.Thread(target=monitor.finish, daemon=True)).start()
        thread.join(10 if wait else 0)


_before_lookup: list[Callable[[], None]] = []


@contextlib.contextmanager
def before_each_lookup(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` whenever MLflow is about to look for the active run."""
    variable = fluent._active_run_stack

    def get() -> list[mlflow.ActiveRun]:
        for each in _before_lookup[:]:
            each()
        return type(variable).get(variable)

    _before_lookup.append(action)
    variable.get = get
    try:
        yield
    finally:
        _before_lookup.remove(action)
        if not _before_lookup:
            vars(variable).pop("get", None)
