"""Choosing a backend, and loading it quietly."""

import contextlib
import importlib
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

BACKENDS = ("tensorflow", "jax", "torch")


def choose_backend(requested: str | None) -> str:
    """The flag's, else `KERAS_BACKEND`, else the one in `keras.json` or any that is installed."""
    installed = [name for name in BACKENDS if importlib.util.find_spec(name)]
    requested = requested or os.environ.get("KERAS_BACKEND")
    if requested and requested not in BACKENDS:
        raise ValueError(f"KERAS_BACKEND is '{requested}'. Use one of {', '.join(BACKENDS)}.")
    if requested and requested not in installed:
        raise ValueError(f"{requested} is not installed. Install it with: pip install {requested}")
    if not installed:
        raise ValueError(
            "No backend is installed. Install one with: pip install tensorflow (or jax, or torch), "
            "or use the extra: pip install '.[tensorflow]'"
        )
    # Keras writes "tensorflow" into this file unasked, so there it is only a preference.
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    with contextlib.suppress(OSError, ValueError):
        if (configured := json.loads(settings.read_text()).get("backend")) in installed:
            return requested or configured
    return requested or installed[0]


def load_backend(requested: str | None) -> None:
    os.environ["KERAS_BACKEND"] = choose_backend(requested)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with _held_back_stderr():
        importlib.import_module("keras").ops.zeros(())  # Also looks for devices.


@contextlib.contextmanager
def _held_back_stderr() -> Iterator[None]:
    """Native libraries log to the file descriptor before any setting applies. Shown on failure."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
