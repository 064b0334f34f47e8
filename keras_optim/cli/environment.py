"""Choosing a backend."""

import contextlib
import importlib.util
import json
import os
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
