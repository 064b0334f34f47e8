"""Loads a logged Keras model for `mlflow.pyfunc`. A copy of this file travels with each model."""

import importlib.util
import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

SETTINGS, CUSTOM_OBJECTS = "serving.json", "custom_objects.pkl"


class _Served:
    def __init__(self, model: Any) -> None:
        self.model = model

    def get_raw_model(self) -> Any:
        return self.model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        if not isinstance(data, pd.DataFrame):
            return self.model.predict(_as_keras_takes_it(data), verbose=0)
        named = getattr(self.model, "input", None)
        if isinstance(named, dict) and named.keys() <= set(data.columns):
            inputs = {name: _as_keras_takes_it(data[name]) for name in named}
        else:
            inputs = _as_keras_takes_it(data.to_numpy())
        result = self.model.predict(inputs, verbose=0)
        return pd.DataFrame(result, data.index) if getattr(result, "ndim", 3) <= 2 else result


def _as_keras_takes_it(data: Any) -> Any:
    """Convert strings to a flat object array, and a column of arrays to a single array."""
    is_texts = isinstance(data, list) and all(isinstance(each, str) for each in data)
    if not (is_texts or isinstance(data, np.ndarray | pd.Series)):
        return data
    array = np.asarray(data)
    if array.dtype.kind not in "OUS" or not array.size:
        return array
    array = array[:, 0] if array.shape[1:] == (1,) else array
    return (
        array.astype(object) if isinstance(array.flat[0], str | bytes) else np.array(array.tolist())
    )


def _load_pyfunc(path: str) -> _Served:
    data = Path(path, "data")
    backend = json.loads((data / SETTINGS).read_text())["backend"]
    # Keras would ask for TensorFlow, which the model's requirements may not include.
    if "keras" not in sys.modules and importlib.util.find_spec(backend):
        os.environ.setdefault("KERAS_BACKEND", backend)
    import keras

    objects = {}
    if (data / CUSTOM_OBJECTS).exists():
        if os.environ.get("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "").lower() in ("false", "0"):
            raise RuntimeError(
                "This model's own classes are pickled, and MLFLOW_ALLOW_PICKLE_DESERIALIZATION "
                "forbids loading them."
            )
        objects = pickle.loads((data / CUSTOM_OBJECTS).read_bytes())
    # Turn safe mode off only if the model has custom code, which includes any `Lambda` layer.
    return _Served(keras.saving.load_model(data / "model.keras", objects, safe_mode=not objects))
