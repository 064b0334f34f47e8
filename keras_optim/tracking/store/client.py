"""An MLflow store that fails fast, and whose errors never show credentials."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking.context.registry import resolve_tags
from mlflow.utils.credentials import get_default_host_creds

from keras_optim.tracking.store import database, local, mlflow_internals, transport
from keras_optim.tracking.store import uri as uris
from keras_optim.tracking.store.batch import Batch, Limits, cut
from keras_optim.tracking.store.series import Series
from keras_optim.tracking.store.uri import TrackingError

DEFAULT_EXPERIMENT = "keras-optim"
#: How many results of a search are fetched at a time.
PAGE = 1000
#: Four tries in three seconds outlast a burst of refusals, and still fail fast.
_FIRST_CONTACT = {"timeout": 3, "max_retries": 3, "backoff_factor": 0.5, "backoff_jitter": 0}
#: These metrics exist both for the whole model and, below that name, for its parts.
_NESTED = (
    "gradient_norm/",
    "update_norm/",
    "update_ratio/",
    "learning_rate/",
    "by_batch/learning_rate/",
)
_PROBE = "keras_optim.probe"


class RejectedError(TrackingError):
    """The store answered and refused, so trying again won't help."""


class Store:
    """Opens the store at `uri`, else the one set for MLflow, else the current folder's.

    Raises `TrackingError` within seconds if it can't be reached, if opening it would change its
    schema, or if it is a database that holds no store and `create` is false.
    """

    def __init__(self, uri: str | Path | None = None, create: bool = True) -> None:
        is_default = uri is None and not mlflow.is_tracking_uri_set()
        self.uri = uris.resolve(uri) if uri is not None else local.configured_uri()
        #: The URI without credentials.
        self.address = uris.redact(self.uri)
        self.database = uris.database_path(self.uri)
        #: Whether it can be browsed without `keras-optim ui`.
        self.has_own_pages = uris.has_own_pages(self.address)
        self._has_files: bool | None = None
        self.limits = Limits.of(self.uri)
        self.workspace = mlflow_internals.workspace()
        if not create and (path := uris.local_path(self.uri)) and not path.exists():
            raise TrackingError(f"There is no store at {path}. Log a fit or run a study first.")
        with self.guarded():
            if is_default and self.database:
                local.share_default(self.database, create)
            is_new = self.database is not None and local.create(self.database)
            if uris.is_http(self.uri):
                credentials, query = get_default_host_creds(self.uri), {"max_results": 1}
                endpoint = "mlflow/experiments/search"
                transport.request(credentials, "POST", endpoint, json=query, **_FIRST_CONTACT)
            elif uris.is_sql(self.uri) and not is_new:
                database.check(self.uri, create)
            self.client = mlflow.MlflowClient(self.uri)
            self._backend = mlflow_internals.backend_of(self.client)
            if self.database:
                if is_new:  # MLflow may still hold connections to a file that was here before.
                    self._backend.engine.dispose()
                local.follow_move(self.database)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn whatever a call to MLflow raises into a `TrackingError`."""
        try:
            yield
        except TrackingError:
            raise
        except Exception as error:
            status = error.get_http_status_code() if isinstance(error, MlflowException) else 500
            kind = RejectedError if status in (400, 404) else TrackingError
            reason = uris.scrub(error, self.uri)
            raise kind(f"Can't use the MLflow store at {self.address}: {reason}") from None

    def is_mlflows(self) -> bool:
        """Whether MLflow's own calls go to this store."""
        return uris.resolve(mlflow.get_tracking_uri()) == self.uri

    def experiment_name(self, name: str | None = None) -> str:
        """`name`, else what `mlflow.set_experiment` chose, else the environment's, else ours."""
        if name:
            return name
        if chosen := mlflow_internals.chosen_experiment_id():
            # An ID means something only in the store where it was chosen.
            return (self if self.is_mlflows() else Store(mlflow.get_tracking_uri())).name_of(chosen)
        if named := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            return named
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            is_elsewhere = mlflow.is_tracking_uri_set() and not self.is_mlflows()
            return (Store() if is_elsewhere else self).name_of(chosen)
        return self._databricks_default() if uris.is_databricks(self.uri) else DEFAULT_EXPERIMENT

    def name_of(self, experiment_id: str) -> str:
        with self.guarded():
            return str(self.client.get_experiment(experiment_id).name)

    def _databricks_default(self) -> str:
        """The notebook's experiment, or else one in the user's folder. Names must be paths here."""
        from mlflow.tracking.default_experiment.registry import get_experiment_id

        if (of_notebook := get_experiment_id()) not in (None, "0"):
            return self.name_of(of_notebook)
        with self.guarded():
            user = transport.request(self._backend.get_host_creds(), "GET", "preview/scim/v2/Me")
            return f"/Users/{user['userName']}/{DEFAULT_EXPERIMENT}"

    def experiment_id(self, name: str | None = None) -> str:
        """The experiment that `experiment_name` picks, which is created if need be."""
        name = self.experiment_name(name)
        with self.guarded():
            if (experiment := self.client.get_experiment_by_name(name)) is None:
                folder = self.database and local.experiment_folder(self.database)
                try:
                    self.client.create_experiment(
                        name, folder, folder and {local.FOLDER_TAG: folder}
                    )
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another process was first.
                        raise
                experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage != "active":
            raise TrackingError(f"The experiment '{name}' is deleted. Restore it or name another.")
        return str(experiment.experiment_id)

    @functools.cached_property
    def _context_tags(self) -> dict[str, str]:
        return dict(resolve_tags())

    def create_run(
        self,
        experiment_id: str,
        name: str | None,
        tags: Mapping[str, str] = {},
        start: int | None = None,
    ) -> str:
        """A run with the user, source and git tags that `mlflow.start_run` gives its own.

        `start` is in milliseconds since 1970, and is by default now.
        """
        with self.guarded():
            tags = {**self._context_tags, **tags}
            run_tags = [RunTag(key, value) for key, value in tags.items()]
            user, start = tags.get("mlflow.user", "unknown"), start or int(time.time() * 1000)
            run = self._backend.create_run(experiment_id, user, start, run_tags, name)
        return str(run.info.run_id)

    def log_run(
        self,
        experiment_id: str,
        name: str,
        series: Series,
        params: Mapping[str, object] = {},
        tags: Mapping[str, str] = {},
        status: str = "FINISHED",
    ) -> str:
        """Store a whole run, with MLflow's patient retries, and return its ID."""
        run_id = self.create_run(experiment_id, name, tags)
        series.close_levels()
        for batch in cut(self.limits, run_id, series.drain(), params, status=status):
            self.send(batch, retry=True)
        return run_id

    def log_figure(self, run_id: str, figure: Any, name: str = "figure.png") -> None:
        with self.guarded():
            self.client.log_figure(run_id, figure, name)

    def search(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
        """All the results of one of the client's searches, page after page."""
        token, options = None, {"max_results": PAGE} | options
        while True:
            with self.guarded():
                page = method(*arguments, page_token=token, **options)
            yield from page
            if not (token := page.token):
                return

    def history(self, run_id: str, key: str) -> dict[int, float]:
        """A metric's value at each step, in the order of the steps."""
        with self.guarded():
            points = self.client.get_metric_history(run_id, key)
        return dict(sorted({point.step: point.value for point in points}.items()))

    def send(self, batch: Batch, retry: bool = False) -> None:
        try:
            self._send(batch, retry)
        except RejectedError:
            # MLflow 3.1 rejects a NaN point that it already has, so retry without the NaNs.
            numbers = [point for point in batch.points if not math.isnan(point.value)]
            if len(numbers) == len(batch.points):
                raise
            self._send(dataclasses.replace(batch, points=numbers), retry)

    def _is_file_store(self, run_id: str) -> bool:
        """Whether this is a file store, in which the metrics `a` and `a/b` can't both exist."""
        if not uris.is_http(self.uri):
            return self.uri.startswith("file:")
        if self._has_files is None:
            # A server doesn't report its kind of store. Tags have the same limit, so try with two.
            credentials, body = self._backend.get_host_creds(), {"run_id": run_id}

            def post(endpoint: str, **more: str) -> None:
                options = {"json": body | more, "max_retries": 0, "timeout": 30}
                transport.request(credentials, "POST", f"mlflow/runs/{endpoint}", **options)

            post("set-tag", key=_PROBE, value="")
            try:
                post("set-tag", key=f"{_PROBE}/below", value="")
                self._has_files = False
            except MlflowException:
                post("set-tag", key=_PROBE, value="")  # This raises if the server has just gone.
                self._has_files = True
            for key in (_PROBE, f"{_PROBE}/below")[: 2 - self._has_files]:
                with contextlib.suppress(MlflowException):
                    post("delete-tag", key=key)
        return self._has_files

    def _send(self, batch: Batch, retry: bool) -> None:
        with self.guarded():
            nested = {x.key for x in batch.points if x.key.startswith(_NESTED)}
            if nested and self._is_file_store(batch.run_id):
                points = [
                    x._replace(key=x.key.replace("/", ".")) if x.key in nested else x
                    for x in batch.points
                ]
                batch = dataclasses.replace(batch, points=points)
            if uris.is_http(self.uri):
                transport.to_server(self._backend.get_host_creds(), batch, retry)
            elif self.database:
                transport.to_sqlite(self._backend, batch)
            else:
                transport.to_backend(self._backend, batch)
