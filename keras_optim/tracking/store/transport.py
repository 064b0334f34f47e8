"""How a batch reaches each kind of store."""

import dataclasses
import math
from typing import Any

from mlflow.entities import Metric, Param, RunStatus, RunTag
from mlflow.utils.rest_utils import http_request, verify_rest_response

from keras_optim.tracking.store.batch import Batch

_WRITE_SECONDS = 30


def request(credentials: Any, verb: str, endpoint: str, **options: Any) -> Any:
    response = http_request(credentials, f"/api/2.0/{endpoint}", verb, **options)
    return verify_rest_response(response, f"/api/2.0/{endpoint}").json()


def to_server(credentials: Any, batch: Batch, retry: bool) -> None:
    """Send a batch over HTTP.

    This bypasses MLflow's client, which always retries for four minutes. Its long pauses would also
    delay sending once the server is back.
    """
    body: dict[str, Any] = {"run_id": batch.run_id}
    if batch.end:
        body |= {"status": batch.end[0], "end_time": batch.end[1]}
    else:
        body["metrics"] = [
            point._asdict() | ({"value": "NaN"} if math.isnan(point.value) else {})
            for point in batch.points
        ]
        for field, pairs in (("params", batch.params), ("tags", batch.tags)):
            body[field] = [{"key": key, "value": value} for key, value in pairs.items()]
    endpoint = "mlflow/runs/update" if batch.end else "mlflow/runs/log-batch"
    patience = {} if retry else {"max_retries": 0, "timeout": _WRITE_SECONDS}
    request(credentials, "POST", endpoint, json=body, **patience)


def to_backend(backend: Any, batch: Batch) -> None:
    if batch.end:
        status = RunStatus.from_string(batch.end[0])
        backend.update_run_info(batch.run_id, status, batch.end[1], None)
    else:
        backend.log_batch(
            batch.run_id,
            [Metric(*point) for point in batch.points],
            [Param(*pair) for pair in batch.params.items()],
            [RunTag(*pair) for pair in batch.tags.items()],
        )


def to_sqlite(backend: Any, batch: Batch) -> None:
    """Insert points with two SQL statements, which is faster than MLflow's `log_batch`.

    `python -m benchmarks logger` measures the difference.
    """
    rows = [
        (batch.run_id, key, value, 0, time, step)
        if value == value
        else (batch.run_id, key, 0.0, 1, time, step)
        for key, value, time, step in batch.points
    ]
    columns = "(run_uuid, key, value, is_nan, timestamp, step) VALUES (?, ?, ?, ?, ?, ?)"
    if rows:
        with backend.engine.begin() as connection:
            stage = "SELECT lifecycle_stage FROM runs WHERE run_uuid = ?"
            if connection.exec_driver_sql(stage, (batch.run_id,)).scalar() == "active":
                connection.exec_driver_sql(f"INSERT OR IGNORE INTO metrics {columns}", rows)
                connection.exec_driver_sql(
                    f"INSERT INTO latest_metrics {columns} ON CONFLICT (key, run_uuid) "
                    "DO UPDATE SET "
                    "(value, is_nan, timestamp, step) = "
                    "(excluded.value, excluded.is_nan, excluded.timestamp, excluded.step) "
                    "WHERE (excluded.step, excluded.timestamp) > (step, timestamp)",
                    list({row[1]: row for row in rows}.values()),
                )
                batch = dataclasses.replace(batch, points=())
    # For a run that is gone, MLflow gives the error.
    if batch.points or batch.params or batch.tags or batch.end:
        to_backend(backend, batch)
