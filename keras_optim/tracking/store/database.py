"""Checks a SQL database's schema version before MLflow opens, and perhaps migrates, it."""

import concurrent.futures
import shlex
import threading

import mlflow
import sqlalchemy

from keras_optim.tracking.store import mlflow_internals
from keras_optim.tracking.store import uri as uris

ANSWER_SECONDS = 10.0


def check(uri: str, create: bool) -> None:
    """Raise unless MLflow can use the database as it is. It would upgrade an old one unasked."""
    address, revision = uris.redact(uri), _revision_in_time(uri)
    if revision is None:
        if not create:
            raise uris.TrackingError(
                f"There is no MLflow store at {address}. Log a fit or run a study first."
            )
        return
    current, *earlier = mlflow_internals.schema_revisions()
    if revision in earlier:
        raise uris.TrackingError(
            f"The database at {address} has an older schema than MLflow {mlflow.__version__} "
            "uses, and was left as it is. Use the MLflow that made it, or that MLflow's server. Or "
            f"back it up and run `mlflow db upgrade {shlex.quote(address)}`, after which older "
            "versions can't open it."
        )
    if revision != current:
        raise uris.TrackingError(
            f"The database at {address} has a schema that MLflow {mlflow.__version__} does not "
            "know, and was left as it is. If a later MLflow made it, upgrade MLflow."
        )


def _revision_in_time(uri: str) -> str | None:
    """The schema revision. A thread enforces the timeout, since drivers' own options differ."""
    if uris.database_path(uri):
        return _revision(uri)
    answer: concurrent.futures.Future[str | None] = concurrent.futures.Future()

    def ask() -> None:
        try:
            answer.set_result(_revision(uri))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    if not concurrent.futures.wait([answer], ANSWER_SECONDS).done:
        raise TimeoutError(f"no answer within {ANSWER_SECONDS:g} seconds")
    return answer.result()


def _revision(uri: str) -> str | None:
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
        if not sqlalchemy.inspect(connection).has_table("alembic_version"):
            return None
        return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
