"""A hash of all that decides a study's results, so that changed work never reuses old ones.

Keras' configs won't do: they hold names that are numbered per process, and leave out code. The
user's own code is hashed by its bytecode, and a library's by its name and version.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import json
import logging
import os
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import pandas as pd

import keras_optim
from keras_optim.interop import keras_internals
from keras_optim.studies.plan import sources
from keras_optim.studies.plan.problem import Problem

_LIBRARIES = (sysconfig.get_paths()["stdlib"], os.path.dirname(keras_optim.__file__) + os.sep)
#: Data pipelines. Their private attributes are hashed too, except those that match `_BOOKKEEPING`.
_PIPELINES = ("tensorflow.python.data.", "torch.utils.data.", "grain.")
_BOOKKEEPING = re.compile("seed|graph|variant|_function$|iterator|metadata|_self_|options|^_name$")
#: A seed generator's state is among the model's variables, and the others don't affect a result.
_IGNORED = keras.random.SeedGenerator | logging.Logger | io.IOBase | threading.Thread


def of(*parts: Any, reads_files: bool = False) -> str:
    """`reads_files` also hashes the size and the date of each file that a string names."""
    # The objects met so far are kept alive, so that no `id` is used twice.
    objects, numbers = list[Any](), dict[int, int]()

    def plain(value: Any) -> Any:
        """The value as JSON. An object becomes its number, so cycles and long chains are safe."""
        match value:
            case str() | bytes() | os.PathLike() if reads_files:
                return [repr(value), _file_version(value)]
            case None | int() | float() | str() | bytes() | np.generic():
                return repr(value)
            case list() | tuple() | dict():
                return list(map(plain, value.items() if isinstance(value, dict) else value))
            case set() | frozenset():
                return sorted(map(of, value))
        if numbers.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return numbers[id(value)]

    hasher = hashlib.sha256(json.dumps(plain(parts)).encode())
    for each in objects:  # The list grows as objects lead to others.
        hasher.update(json.dumps(plain(_parts_of(each))).encode())
    return hasher.hexdigest()[:12]


def of_problem(problem: Problem) -> str:
    """A hash of the problem without its model, which only the training process builds."""
    data = problem.sources.values()
    given = [(x.given, x.is_function and x.open(0), x.steps, x.batch_size) for x in data]
    data_hash = of(given, reads_files=True)
    return of(data_hash, problem.name, problem.class_weight, problem.new_callbacks())


def of_model(model: keras.Model, compile_arguments: dict[str, Any]) -> str:
    values = [of(variable.numpy()) for variable in model.variables]
    weights = [(bool(each.trainable), each.constraint, each.regularizer) for each in model.weights]
    versions = keras.config.backend(), keras.__version__
    return of(values, weights, model, compile_arguments, model.jit_compile, versions)


def of_first_batches(source: sources.Source) -> str | None:
    """A hash of the first batches, or None if they differ each time the source is read."""
    first, again = (of(source.sample(2)) for _ in range(2))
    return first if first == again else None


def _parts_of(value: Any) -> Any:
    """What tells an object apart from others, in the same way in every process."""
    match value:
        case keras.Variable():
            return list(value.shape), value.dtype
        case np.memmap() if value.filename:
            return value.shape, value.offset, _file_version(value.filename), np.array(value[:1])
        case np.ndarray() if value.dtype == object:
            return value.tolist()
        case np.ndarray():
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            return value.dtype.name, value.shape, hashlib.sha256(content).hexdigest()
        case pd.DataFrame() | pd.Series() | pd.Index():
            return pd.util.hash_pandas_object(value).to_numpy(), list(getattr(value, "columns", ()))
        case type():
            return list(map(_parts_of_class, value.__mro__))
        case types.ModuleType():
            return value.__name__
        case types.CodeType():
            return value.co_code, value.co_names, value.co_consts
        case types.MethodType():
            return value.__func__, value.__self__
        case types.FunctionType():
            return _parts_of_function(value)
        case functools.partial():
            return value.func, value.args, value.keywords
        case property():
            return value.fget
        case keras.Operation():
            return _parts_of_layer(value)
        case object(row_splits=splits, values=values):  # A ragged tensor.
            return splits, values
        case object(__array__=_, dtype=dtype):
            with contextlib.suppress(Exception):  # A symbolic tensor or a handle has no value.
                convert = keras.ops.convert_to_numpy if keras.ops.is_tensor(value) else np.asarray
                return _parts_of(np.asarray(convert(value)))
            return str(dtype)
        case object(__wrapped__=wrapped):
            return wrapped
    return type(value), getattr(value, "__name__", None), _state_of(value)


def _parts_of_class(cls: type) -> Any:
    if _is_installed(cls):
        package = sys.modules.get(cls.__module__.partition(".")[0])
        return cls.__qualname__, str(getattr(package, "__version__", ""))
    members = vars(cls).items()
    return {k: v for k, v in members if type(v) is types.FunctionType or not re.match("__|_abc", k)}


def _parts_of_function(function: types.FunctionType) -> Any:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if _is_library_file(function.__code__.co_filename):
        return getattr(function, "__wrapped__", (function.__module__, function.__qualname__, cells))
    names, pending = list[str](), [function.__code__]
    while pending:
        names += (code := pending.pop()).co_names
        pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    # For `helpers.SCALE`, also hash `SCALE` from the user's module `helpers`.
    own = [each for each in used if isinstance(each, types.ModuleType) and not _is_installed(each)]
    used += [vars(module)[name] for module in own for name in names if name in vars(module)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, used


def _parts_of_layer(layer: keras.Operation) -> Any:
    own = {k: v for k, v in vars(layer).items() if k not in keras_internals.bookkeeping()}
    parts: list[Any] = [type(layer), _settings(own) if _is_installed(type(layer)) else own]
    parts += [getattr(getattr(layer, "dtype_policy", None), "name", None)]
    if isinstance(layer, keras.Sequential):
        return parts, layer.layers
    return parts, isinstance(layer, keras.Function) and keras_internals.wiring(layer)


def _state_of(value: Any) -> Any:
    state = getattr(value, "__dict__", {})
    if isinstance(value, keras.Metric | keras.Loss):
        return {k: v for k, v in state.items() if k not in ("name", "_tracker")}
    if type(value).__module__.startswith(_PIPELINES):
        return {k: v for k, v in state.items() if not _BOOKKEEPING.search(k)}
    if isinstance(value, _IGNORED | Iterator):
        return None
    if state:
        return _settings(state) if _is_installed(type(value)) else object.__getstate__(value)
    with contextlib.suppress(Exception):  # A path or a date shows its content only to `pickle`.
        return [list(x) if isinstance(x, Iterator) else x for x in value.__reduce_ex__(2)[1:]]
    return None


def _settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """A library's attributes without its caches, which are private and hold its own objects."""
    return {name: each for name, each in attributes.items() if name[:1] != "_" or _is_setting(each)}


def _is_setting(value: Any) -> bool:
    items = keras.tree.flatten(value) if isinstance(value, list | tuple) else [value]
    kinds = int | float | keras.Layer | keras.Regularizer
    return all(isinstance(item, kinds) or not _is_installed(item) for item in items)


def _file_version(path: Any) -> tuple[float, ...] | None:
    return (os.path.getsize(path), os.path.getmtime(path)) if os.path.isfile(path) else None


def _is_installed(value: Any) -> bool:
    """Whether a module, or the module that an object comes from, is a library."""
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else getattr(value, "__module__", type(value).__module__)
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.builtin_module_names or _is_library_file(path)


def _is_library_file(path: str) -> bool:
    is_usual = path.startswith(_LIBRARIES) or re.search(r"[/\\](site|dist)-packages[/\\]", path)
    return bool(is_usual) or any(path in _installed_in(folder) for folder in sys.path)


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """The files that `pip install --target` put in this folder. The user's own may be there too."""
    found = [] if folder.endswith("-packages") else importlib.metadata.distributions(path=[folder])
    recorded = (each.files or () for each in found if each.read_text("RECORD"))
    return {os.path.abspath(file.locate()) for files in recorded for file in files}
