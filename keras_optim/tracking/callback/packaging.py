"""Logging a model so that it can be served where keras-optim is not installed."""

import contextlib
import importlib.metadata
import io
import json
import logging
import shutil
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import keras
import mlflow

from keras_optim.interop import keras_internals
from keras_optim.tracking.callback import keras_serving
from keras_optim.tracking.store import uri as uris
from keras_optim.tracking.store.client import Store


def log(model: keras.Model, store: Store) -> str | None:
    """Log the model to the active run and return its URI. On failure, warn and return None."""
    flavor = types.SimpleNamespace(__name__="mlflow.keras", save_model=_save)
    try:
        return str(mlflow.models.Model.log(None, flavor, name="model", model=model).model_uri)
    except Exception as error:
        return give_up(uris.scrub(error, store.uri))


def give_up(reason: str) -> Any:
    warnings.warn(f"The model was not logged. {reason}", stacklevel=2)


def _save(path: str, mlflow_model: mlflow.models.Model, model: keras.Model) -> None:
    """MLflow's Keras flavor, with a loader that also knows the backend and the user's classes."""
    installed = importlib.metadata.packages_distributions()
    objects = _custom_objects(model)
    pickled, modules = _pickle(objects, set(installed))
    backend = keras.config.backend()
    names = {"keras", "numpy", backend, *(["jaxlib"] if backend == "jax" else [])}
    names |= {*modules, "cloudpickle"} if objects else set()
    requirements = {
        f"{each}=={importlib.metadata.version(each).partition('+')[0]}"
        for name in names
        for each in installed.get(name, ())
    }
    with _without_optimizers(model), _silenced("mlflow.keras.save"):
        mlflow.keras.save_model(
            model, path, mlflow_model=mlflow_model, pip_requirements=sorted(requirements)
        )
    data, code = Path(path, "data"), Path(path, "code")
    (data / keras_serving.SETTINGS).write_text(json.dumps({"backend": backend}))
    if objects:
        (data / keras_serving.CUSTOM_OBJECTS).write_bytes(pickled)
    code.mkdir()
    shutil.copy(keras_serving.__file__, code)
    mlflow_model.flavors["python_function"] |= {"loader_module": "keras_serving", "code": "code"}
    mlflow_model.save(str(Path(path, "MLmodel")))


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    """Mute a logger. MLflow warns of a missing signature, but one would reject float64 inputs."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextlib.contextmanager
def _without_optimizers(model: keras.Model) -> Iterator[None]:
    """Hide what `compile` added while the model is saved. A copy would double its memory."""
    with contextlib.ExitStack() as undo:
        for each in keras_internals.all_layers(model):
            if isinstance(each, keras.Model):
                attributes = vars(each)
                held = {k: v for k, v in attributes.items() if isinstance(v, keras.Optimizer)}
                undo.callback(attributes.update, held)
                undo.callback(attributes.pop, "get_compile_config")
                attributes |= dict.fromkeys(held) | {"get_compile_config": lambda: None}
        yield


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    """The classes and functions that the saved model names and Keras does not have."""
    found = list(keras.saving.get_custom_objects().values())
    for layer in keras_internals.all_layers(model):
        # Keras wraps some methods in attributes, whose closures hold the whole layer.
        values = [value for name, value in vars(layer).items() if not hasattr(type(layer), name)]
        found += [type(layer), *(v for v in values if isinstance(v, types.FunctionType))]
        found += [type(value) for value in values if hasattr(value, "get_config")]
    with _without_optimizers(model):
        config = json.dumps(keras.saving.serialize_keras_object(model))
    objects: dict[str, Any] = {}
    for each in set(found):
        names = {each.__name__, keras.saving.get_registered_name(each)}
        is_named = any(json.dumps(n.replace("<lambda>", "__lambda__")) in config for n in names)
        if is_named and _package(each) != "keras":
            objects |= dict.fromkeys(names, each)
    return objects


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _pickle(objects: dict[str, Any], installed: set[str]) -> tuple[bytes, set[str]]:
    """Pickle the user's code by value. Also returns the installed packages that it refers to."""
    packages: set[str] = set()

    with contextlib.ExitStack() as undo:

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, thing: Any) -> Any:
                if isinstance(thing, type | types.FunctionType | types.ModuleType):
                    note(_package(thing))
                return super().reducer_override(thing)

        def note(package: str) -> None:
            is_known = package in packages or package in cloudpickle.list_registry_pickle_by_value()
            packages.add(package)
            is_public = package in installed or package in sys.stdlib_module_names
            if not (is_known or is_public) and package in sys.modules:
                cloudpickle.register_pickle_by_value(sys.modules[package])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[package])

        Pickler(file := io.BytesIO()).dump(objects)
    return file.getvalue(), packages & installed
