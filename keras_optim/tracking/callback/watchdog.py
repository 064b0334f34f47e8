"""Detects when an exception or a signal ends a fit, which Keras does not tell its callbacks.

This is the only file that looks at stack frames.
"""

import _thread
import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, ClassVar, Protocol

import keras

from keras_optim.tracking.store import mlflow_internals

_POLL_SECONDS = 0.25
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if name in dir(signal)
]


class Watched(Protocol):
    def close(self, status: str) -> None: ...
    def before_termination(self, is_fatal: bool) -> bool: ...
    def after_survival(self, was_fatal: bool) -> None: ...


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller() -> tuple[list[keras.callbacks.Callback], FrameType | None]:
    """The live list of the callbacks that are being called, and the `fit` that calls them."""
    for frame in _frames(sys._getframe()):
        if frame.f_code is keras.callbacks.CallbackList.on_train_begin.__code__:
            fits = (each for each in _frames(frame) if each.f_code.co_name in ("fit", "minimize"))
            fit = next(fits, None)
            return frame.f_locals["self"].callbacks, fit
    return [], None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Watchdog:
    """Closes `watched` as "FAILED" or "KILLED" if `fit` or the process ends before `dismiss`.

    It checks whether `fit` is still on the call stack, so it works even if the exception is caught.
    """

    on_duty: ClassVar[list["Watchdog"]] = []

    def __init__(self, watched: Watched, fit: FrameType | None) -> None:
        self.watched = watched
        self.process = os.getpid()
        self.was_interrupted = False
        self._fit = fit
        self._thread = threading.get_ident()
        self._earlier_error = id(getattr(sys, "last_value", None))
        self._is_over = threading.Event()
        self._is_aborting = False
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()
        self.on_duty.append(self)
        _Handler.install()
        atexit.register(self._abort)
        if fit is not None:
            # Code that catches the exception must not find the failed fit's run still active.
            self._undo.enter_context(mlflow_internals.before_each_lookup(self._check_own_thread))
            threading.Thread(target=self._watch, name="keras-optim watchdog", daemon=True).start()

    def _has_left(self) -> bool:
        fit = self._fit
        return fit is not None and fit not in _frames(sys._current_frames().get(self._thread))

    def _check_own_thread(self) -> None:
        if threading.get_ident() == self._thread and self._has_left():
            self._abort()

    def _watch(self) -> None:
        while not self._is_over.wait(_POLL_SECONDS):
            # An uncaught exception takes a moment to show up in `sys.last_value`.
            if self._has_left() and not self._is_over.wait(_POLL_SECONDS):
                self._abort()

    def _abort(self) -> None:
        if self.process != os.getpid():  # A data loader's worker has inherited us.
            return
        with self._lock:  # At exit, this waits for a write that the thread has begun.
            if not (self._is_over.is_set() or self._is_aborting):
                self._is_aborting = True
                error = sys.exception() or getattr(sys, "last_value", None)
                is_new = id(error) != self._earlier_error
                was_killed = is_new and isinstance(error, KeyboardInterrupt)
                self.watched.close("KILLED" if was_killed or self.was_interrupted else "FAILED")

    def dismiss(self) -> None:
        self._is_over.set()
        self._fit = None
        self._undo.close()
        self.on_duty.remove(self)
        _Handler.remove()
        atexit.unregister(self._abort)


class _Handler:
    """A signal handler that lets each watchdog save its run, and then calls the earlier handler."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    @classmethod
    def install(cls) -> None:
        for number in _SIGNALS if _is_main_thread() else ():
            earlier = signal.getsignal(number)
            # None stands for a handler in C, which Python can't call.
            if earlier not in (None, signal.SIG_IGN) and not isinstance(earlier, cls):
                signal.signal(number, cls(earlier))

    @classmethod
    def remove(cls) -> None:
        for number in _SIGNALS if _is_main_thread() and not Watchdog.on_duty else ():
            if isinstance(handler := signal.getsignal(number), cls):
                signal.signal(number, handler.earlier)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        watchdogs = [each for each in Watchdog.on_duty if each.process == os.getpid()]
        for each in watchdogs:
            each.was_interrupted = True
        is_fatal = not callable(self.earlier)
        # Ctrl-C becomes an exception. Any other handler may end the process on the spot.
        at_risk = [] if self.earlier is signal.default_int_handler else watchdogs
        if not all(each.watched.before_termination(is_fatal) for each in at_risk):
            threading.Timer(0.01, _thread.interrupt_main, [number]).start()
            return
        if is_fatal:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # A container's first process survives this.
            signal.signal(number, self)
        else:
            self.earlier(number, frame)
        for each in at_risk:
            each.watched.after_survival(is_fatal)
