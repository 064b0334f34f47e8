"""Lets one process of a machine at a time train an arm, so that no run is trained twice."""

import contextlib
import getpass
import hashlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from keras_optim.studies.records.runs import Records


@contextlib.contextmanager
def held(records: Records) -> Iterator[None]:
    """The locks are files, which even `kill -9` releases."""
    store, design = records.store, records.design
    private = Path(tempfile.gettempdir(), f"keras-optim-{getpass.getuser()}")
    folder = store.database.parent / "locks" if store.database else private
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        for arm in sorted(design.arms):
            name = repr((store.address, records.experiment_id, design.work, arm))
            lock = filelock.FileLock(folder / hashlib.sha256(name.encode()).hexdigest()[:10])
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                print("Waiting for another process, which trains the same runs.", file=sys.stderr)
                stack.enter_context(lock.acquire())
        yield
