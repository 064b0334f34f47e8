"""The local store: shared with MLflow, created by several processes at once, and movable."""

import contextlib
import shutil
import sqlite3
import tempfile
import warnings
from pathlib import Path

import filelock
import mlflow
import sqlalchemy
from mlflow.utils.file_utils import local_file_uri_to_path

from keras_optim.tracking.store import mlflow_internals
from keras_optim.tracking.store import uri as uris

#: An experiment tag: where the store's artifact folder was when it was last opened.
FOLDER_TAG = "keras_optim.artifact_folder"


def configured_uri() -> str:
    """The store set for MLflow. Else ours if it exists, else the one that MLflow's calls use."""
    mlflows = uris.resolve(mlflow.get_tracking_uri())
    if mlflow.is_tracking_uri_set():
        return mlflows
    if not uris.DEFAULT_DATABASE.exists():
        database = uris.database_path(mlflows)
        if database.exists() if database else mlflow_internals.allows_file_store():
            return mlflows
    return uris.resolve(uris.DEFAULT_DATABASE)


def share_default(database: Path, may_write: bool) -> None:
    """Make the file that MLflow uses by default a link to ours, so that there is one store."""
    mlflows = Path(uris.DEFAULT_DATABASE.name)
    if mlflows.resolve() == database or not mlflow.get_tracking_uri().startswith("sqlite:"):
        return
    if may_write:
        with contextlib.suppress(OSError):  # It exists, or the system has no links.
            mlflows.symlink_to(uris.DEFAULT_DATABASE)
    if mlflows.resolve() != database and (may_write or mlflows.exists()):
        warnings.warn(
            f"keras-optim uses {uris.DEFAULT_DATABASE}, but MLflow's own calls use {mlflows}. Set "
            "MLFLOW_TRACKING_URI to sqlite:/// and one of these paths, so that both use it.",
            stacklevel=3,
        )


def experiment_folder(database: Path) -> str | None:
    """Where a new experiment keeps its artifacts. In MLflow's default store, MLflow decides."""
    is_mlflows = database == Path.cwd().resolve() / uris.DEFAULT_DATABASE.name
    return None if is_mlflows else artifact_folder(database).as_uri()


def artifact_folder(database: Path) -> Path:
    return database.parent / "artifacts"


def create(database: Path) -> bool:
    """Create the database unless it exists, and say whether this call did."""
    if database.exists():
        return False
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{database}.lock"):
        if database.exists():
            return False
        # MLflow builds the schema in many transactions, and a process killed among them leaves a
        # database that never opens. So build it in a temporary folder, and rename it into place.
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft.db")
            uri = sqlalchemy.URL.create("sqlite", database=str(draft)).render_as_string()
            SqlAlchemyStore(uri, artifact_folder(database).as_uri()).engine.dispose()
            Path(shutil.copy(draft, f"{database}.new")).replace(database)
    return True


def follow_move(database: Path) -> None:
    """MLflow stores absolute artifact paths and has no call to change them. Rewrite ours."""
    folder = artifact_folder(database)
    new = folder.as_uri()
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        query = "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value != ?"
        for (old,) in connection.execute(query, (FOLDER_TAG, new)).fetchall():
            if Path(local_file_uri_to_path(old)).exists() and not folder.exists():
                continue  # Only the database moved; the artifacts are where they were.
            for table, column in [
                ("experiments", "artifact_location"),
                ("runs", "artifact_uri"),
                ("experiment_tags", "value"),
            ]:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, :length + 1) "
                    f"WHERE substr({column} || '/', 1, :length + 1) = :old || '/'",
                    {"old": old, "new": new, "length": len(old)},
                )
