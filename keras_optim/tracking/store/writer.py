"""Writes one run from the background, so that training never waits for the store."""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from keras_optim.tracking.store import spool
from keras_optim.tracking.store.batch import Batch, cut
from keras_optim.tracking.store.client import RejectedError, Store
from keras_optim.tracking.store.series import Point, Series
from keras_optim.tracking.store.uri import TrackingError

#: Points are sent every `FLUSH_SECONDS`, and saved to disk if still unsent after `GRACE_SECONDS`.
#: The sum of the two bounds what a killed process loses.
FLUSH_SECONDS, GRACE_SECONDS = 1.4, 0.3
RETRY_SECONDS = 1.0
#: At the end, how long to wait for one batch, and for all.
STALL_SECONDS, CLOSE_SECONDS = 10.0, 60.0


@dataclasses.dataclass
class _Waiting:
    path: Path
    #: None once it is saved at `path`.
    batch: Batch | None

    def read(self) -> Batch:
        return self.batch or spool.load(self.path).batch


class Writer:
    """Sends one run's data in the background. Add points to `series`, and call `close` at the end.

    One thread sends requests. Since a request may hang, a second thread queues new points and saves
    unsent ones to disk. That thread first calls `gather`, so that pending points can be added.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        self.run_id = run_id
        self.series = Series()
        self.gather: Callable[[], None] = lambda: None
        #: Called with the new points each time that some are queued.
        self.observe: Callable[[list[Point]], None] = lambda points: None
        self.folder = spool.new_folder(run_id)
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._refused: list[_Waiting] = []
        self._paths = (self.folder / f"{number:09d}.json" for number in itertools.count())
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._progress = 0.0
        self._error: Exception | None = None
        self._has_reported_outage = False
        for job in (self._keep_sending, self._keep_queueing_and_saving):
            context = contextvars.copy_context()  # MLflow keeps the workspace there.
            threading.Thread(None, context.run, "keras-optim writer", [job], daemon=True).start()

    def write(
        self,
        params: Mapping[str, object] = {},
        tags: Mapping[str, object] = {},
        status: str | None = None,
    ) -> None:
        """Queue these, with the points so far."""
        with self._changed:
            self.observe(points := self.series.drain())
            for batch in cut(self.store.limits, self.run_id, points, params, tags, status):
                if not self._join_last(batch):
                    self._queue.append(_Waiting(next(self._paths), batch))
            self._changed.notify_all()

    def _join_last(self, batch: Batch) -> bool:
        """Merge points into the last queued batch, so that an outage leaves few files to send."""
        if batch.points and len(self._queue) > 1:
            with contextlib.suppress(TrackingError, OSError):
                earlier = self._queue[-1].read().points
                if 0 < len(earlier) <= self.store.limits.points - len(batch.points):
                    self._queue[-1].batch = Batch(self.run_id, [*earlier, *batch.points])
                    return True
        return False

    def _keep_queueing_and_saving(self) -> None:
        while not self._stopped.wait(FLUSH_SECONDS):
            self.gather()
            self.write()
            with self._changed:
                if not self._changed.wait_for(lambda: not self._queue, GRACE_SECONDS):
                    with contextlib.suppress(OSError):  # A full disk must not stop the training.
                        self._save()
                        self._tell_of_outage()

    def _save(self) -> None:
        for waiting in (*self._refused, *self._queue):
            if waiting.batch:
                spool.save(waiting.batch, waiting.path, self.store)
                waiting.batch = None

    def _tell_of_outage(self) -> None:
        if self._error and not self._has_reported_outage and not self._stopped.is_set():
            self._has_reported_outage = True
            print(f"{self._error}\nPoints wait in {self.folder} meanwhile.", file=sys.stderr)

    def _keep_sending(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._stopped.is_set())
                if self._stopped.is_set():
                    return
                waiting = self._queue[0]
            try:
                self.store.send(waiting.read())
            except RejectedError as error:
                self._error = error
                self._pop_first(is_refused=True)
            except FileNotFoundError:  # Someone has delivered it meanwhile.
                self._pop_first()
            except (TrackingError, OSError) as error:
                self._error = error
                self._stopped.wait(RETRY_SECONDS)
            else:
                self._pop_first()

    def _pop_first(self, is_refused: bool = False) -> None:
        with self._changed:
            if self._stopped.is_set():
                return
            waiting, self._progress = self._queue.popleft(), time.monotonic()
            if is_refused:
                self._refused.append(waiting)
            else:
                with contextlib.suppress(OSError):
                    waiting.path.unlink()
            self._changed.notify_all()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait while the store makes progress, and say whether it has answered everything."""
        start = time.monotonic()
        end = start + (seconds or CLOSE_SECONDS)
        with self._changed:
            while self._queue:
                stall = max(start, self._progress) + STALL_SECONDS
                if (left := min(stall, end) - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            return not self._queue

    def flush(self, seconds: float | None = None) -> bool:
        """Like `wait`, but then saves what is unsent, and prints the command that delivers it."""
        with self._changed:
            try:
                return self.wait(seconds)
            finally:
                self._save_the_rest()

    def close(self, seconds: float | None = None) -> bool:
        with self._changed:
            try:
                return self.flush(seconds)
            finally:
                self._stopped.set()
                self._changed.notify_all()

    def _save_the_rest(self) -> None:
        if not (self._queue or self._refused):
            spool.remove_if_empty(self.folder)
            return
        reason = self._error or f"{self.store.address} is not answering."
        try:
            self._save()
            advice = f"They are saved. To deliver them, run:\n  {spool.command(self.folder)}"
        except OSError as error:
            advice = f"They could not be saved either: {error}"
        print(f"Some points have not reached MLflow. {reason}\n{advice}", file=sys.stderr)
