"""Addresses in MLflow's web interface."""

import contextlib
import json
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from keras_optim.tracking.store import uri as uris

DEFAULT_PORT = 5000


def remember_port(database: Path | None, port: int) -> None:
    """Note beside a local store where `keras-optim ui` shows it, so that reports link there."""
    if database and port != last_port(database):
        with contextlib.suppress(OSError):
            Path(f"{database}.port").write_text(str(port))


def last_port(database: Path | None) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(Path(f"{database}.port").read_text()) if database else DEFAULT_PORT
    return DEFAULT_PORT


def base(address: str, port: int = DEFAULT_PORT) -> str:
    """A service's own address, or where `keras-optim ui` shows any other store."""
    return address if uris.has_own_pages(address) else f"http://127.0.0.1:{port}"


def _link(base: str, page: str, **query: str) -> str:
    from keras_optim.tracking.store import mlflow_internals

    if uris.is_databricks(base):
        from mlflow.utils.databricks_utils import get_databricks_host_creds

        return _with_query(f"{get_databricks_host_creds(base).host.rstrip('/')}/ml/{page}", query)
    if workspace := mlflow_internals.workspace():
        query["workspace"] = workspace
    # Without the workflow type, MLflow opens its view for language models.
    return _with_query(f"{base}/#/{page}", query | {"workflowType": "machine_learning"})


def _with_query(page: str, query: dict[str, str]) -> str:
    text = urllib.parse.urlencode(query, quote_via=urllib.parse.quote)
    return f"{page}?{text}" if text else page


def _in_azure(base: str, page: str, identifier: str) -> str:
    """Azure's studio has pages of its own, and names a workspace by the end of its URI."""
    workspace = "/subscriptions/" + base.partition("/subscriptions/")[2].rstrip("/")
    page = f"https://ml.azure.com/{page}/{urllib.parse.quote(identifier)}"
    return _with_query(page, {"wsid": workspace})


def curves(base: str, experiment_id: str, run_ids: Sequence[str], metric: str = "loss") -> str:
    def compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    if uris.is_azure(base) or uris.is_databricks(base):  # Neither documents a page for this.
        return table(base, experiment_id)
    return _link(
        base,
        "metric",
        runs=compact(list(run_ids)),
        metric=compact(metric),
        experiments=compact([experiment_id]),
        plot_metric_keys=compact([metric]),
        x_axis="step",
    )


def table(base: str, experiment_id: str, **query: str) -> str:
    if uris.is_azure(base):
        return _in_azure(base, "experiments/id", experiment_id)
    page = f"experiments/{urllib.parse.quote(experiment_id)}"
    return _link(base, page if uris.is_databricks(base) else f"{page}/runs", **query)


def run(base: str, experiment_id: str, run_id: str) -> str:
    if uris.is_azure(base):
        return _in_azure(base, "runs", run_id)
    return _link(
        base, "/".join(map(urllib.parse.quote, ("experiments", experiment_id, "runs", run_id)))
    )
