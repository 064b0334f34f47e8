"""Batches kept on disk until a store takes them."""

import contextlib
import dataclasses
import json
import os
import shlex
import uuid
from pathlib import Path
from typing import NamedTuple

import mlflow

from keras_optim.tracking.store import uri as uris
from keras_optim.tracking.store.batch import Batch
from keras_optim.tracking.store.client import RejectedError, Store
from keras_optim.tracking.store.series import Point

FORMAT_VERSION = 1
ROOT = uris.DEFAULT_DATABASE.parent / "unsent"


class Saved(NamedTuple):
    batch: Batch
    address: str
    workspace: str | None


def new_folder(run_id: str) -> Path:
    return (ROOT / f"{run_id[:8]}-{uuid.uuid4().hex[:8]}").resolve()


def save(batch: Batch, path: Path, store: Store) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"format_version": FORMAT_VERSION, "address": store.address, **vars(batch)}
    if store.workspace:
        content["workspace"] = store.workspace
    path.with_suffix(".partial").write_text(json.dumps(content))
    path.with_suffix(".partial").replace(path)


def load(path: Path) -> Saved:
    try:
        content = json.loads(path.read_bytes())
        if content.pop("format_version") > FORMAT_VERSION:
            raise uris.TrackingError(f"{path} is from a later release. Upgrade keras-optim.")
        address, workspace = content.pop("address"), content.pop("workspace", None)
        points = [Point(*point) for point in content.pop("points")]
        return Saved(Batch(points=points, **content), address, workspace)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise uris.TrackingError(f"{path} is not a batch that MLflowLogger saved.") from None


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
        if folder.parent.name == ROOT.name:
            folder.parent.rmdir()


def command(folder: Path) -> str:
    return f"keras-optim deliver {shlex.quote(str(folder))}"


def deliver(folder: Path, tracking_uri: str | None = None) -> int:
    """Send the batches in `folder` or in its subfolders, deleting each once it is stored.

    Returns the number of points sent. A batch that is refused stays, and holds up no other.
    """
    paths = sorted([*folder.glob("*.json"), *folder.glob("*/*.json")])
    if not paths:
        raise uris.TrackingError(f"{folder} holds nothing to deliver.")
    stores: dict[tuple[str, str | None], Store] = {}
    count, refusals = 0, []
    for path in paths:
        batch, address, workspace = load(path)
        if workspace:
            mlflow.set_workspace(workspace)
        if (address, workspace) not in stores:
            stores[address, workspace] = Store(tracking_uri or _with_credentials(address), False)
        try:
            stores[address, workspace].send(batch, retry=True)
        except RejectedError as error:
            refusals.append(f"{path} was refused, and is kept. {error}")
            continue
        path.unlink(missing_ok=True)
        remove_if_empty(path.parent)
        count += len(batch.points)
    if refusals:
        raise RejectedError(f"Delivered {count:,} points. {refusals[0]}")
    return count


def _with_credentials(address: str) -> str:
    """Add credentials to a saved address, if `MLFLOW_TRACKING_URI` names the same server."""
    configured = os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
    return configured if uris.redact(configured) == address else address


def catch_up(store: Store, run_id: str) -> None:
    """Before a run resumes, send the batches that an earlier process saved for it."""
    for path in sorted(ROOT.glob(f"{run_id[:8]}-*/*.json")):
        with contextlib.suppress(uris.TrackingError, OSError):  # It stays for `deliver`.
            batch = load(path).batch
            if batch.run_id == run_id:
                store.send(dataclasses.replace(batch, end=None), retry=True)
                path.unlink()
                remove_if_empty(path.parent)
