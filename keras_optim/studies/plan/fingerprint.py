"""A hash of all that decides a study's results, so that changed work never reuses old ones.

Keras' configs won't do: they hold names that are numbered per process, and leave out code.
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
import stat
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
from keras_optim.studies.plan import data, sources
from keras_optim.studies.plan.problem import Problem

_LIBRARIES = (sysconfig.get_paths()["stdlib"], os.path.dirname(keras_optim.__file__) + os.sep)
#: These libraries keep a pipeline's stages in private attributes, beside what matches the pattern.
_PIPELINES = ("tensorflow.python.data.", "torch.utils.data.", "grain.")
_BOOKKEEPING = re.compile("seed|graph|variant|_function$|iterator|metadata|_self_|options|^_name$")


def of(*parts: Any, reads_files: bool = False) -> str:
    hasher = hashlib.sha256()
    for described in _Describer(reads_files).describe_all(parts):
        hasher.update(json.dumps(described).encode())
    return hasher.hexdigest()[:12]


def of_problem(problem: Problem) -> str:
    """A hash of the problem without its model, which only the training process builds."""
    given = [
        (each.given, each.is_function and each.open(0), each.steps, each.batch_size)
        for each in problem.sources.values()
    ]
    fit = (problem.name, problem.class_weight, problem.new_callbacks())
    return of(of(given, reads_files=True), fit)


def of_model(model: keras.Model, compile_arguments: dict[str, Any]) -> str:
    return of(
        [data.digest(variable.numpy()) for variable in model.variables],
        [(bool(w.trainable), w.constraint, w.regularizer) for w in model.weights],
        (model, compile_arguments, model.jit_compile, keras.config.backend(), keras.__version__),
    )


def of_first_batches(source: sources.Source) -> str | None:
    """A hash of the first batches, or None if they differ each time the source is read."""
    first, again = (of(source.sample(2)) for _ in range(2))
    return first if first == again else None


def _is_library_file(path: str) -> bool:
    is_usual = path.startswith(_LIBRARIES) or re.search(r"[/\\](site|dist)-packages[/\\]", path)
    return bool(is_usual) or any(path in _installed_in(folder) for folder in sys.path)


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """The files that `pip install --target` put in this folder. The user's own may be there too."""
    is_usual = folder.endswith(("site-packages", "dist-packages"))
    found = [] if is_usual else importlib.metadata.distributions(path=[folder])
    recorded = (each.files or () for each in found if each.read_text("RECORD"))
    return {os.path.abspath(file.locate()) for files in recorded for file in files}


def _is_installed(module_name: str | None) -> bool:
    """Whether this is a library. Its code is identified by name and version, and not hashed."""
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return module_name in sys.builtin_module_names or _is_library_file(path)


@functools.cache
def _keras_attributes() -> frozenset[str]:
    """Keras' bookkeeping on any layer or model, such as names, caches and compile state."""
    model = keras.Model(inputs := keras.Input((1,)), keras.layers.Identity()(inputs))
    model.compile(None, "mse", metrics=["mse"])
    sequential = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    return frozenset({*vars(model), *vars(sequential)} - {"activity_regularizer"})


class _Describer:
    def __init__(self, reads_files: bool) -> None:
        self._reads_files = reads_files
        #: The objects met so far. They are kept alive, so that no `id` is used twice.
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def describe_all(self, value: Any) -> Iterator[Any]:
        """The value, and then each object that it leads to, however long the chain."""
        yield self.describe(value)
        yield from map(self._describe_object, self._objects)

    def describe(self, value: Any) -> Any:
        if self._reads_files and isinstance(value, str | bytes | os.PathLike):
            return [repr(value), _file_version(value)]
        if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
            return repr(value)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, dict):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(map(of, value))
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._numbers[id(value)]

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, keras.Variable):
            return [list(value.shape), value.dtype]
        if isinstance(value, np.memmap) and value.filename:
            return [
                str(value.shape),
                value.offset,
                _file_version(value.filename),
                data.digest(value[:1]),
            ]
        if isinstance(value, np.ndarray) and value.dtype != object:
            return data.digest(value)
        if isinstance(value, np.ndarray):
            return of(value.tolist(), reads_files=self._reads_files)
        if isinstance(value, pd.DataFrame | pd.Series | pd.Index):
            hashes = pd.util.hash_pandas_object(value).to_numpy()
            return [data.digest(hashes), list(map(str, getattr(value, "columns", ())))]
        if hasattr(value, "to_list") and hasattr(value, "row_splits"):
            return self.describe([value.values, value.row_splits])
        if hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, type):
            return self._describe_tensor(value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            return self.describe([value.co_code, value.co_names, value.co_consts])
        if isinstance(value, types.MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, type):
            return [self._describe_class(base) for base in value.__mro__]
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if isinstance(value, keras.Operation):
            return self._describe_operation(value)
        if hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        return self._describe_instance(value)

    def _describe_tensor(self, tensor: Any) -> Any:
        """Describe a tensor by its values, whichever framework it comes from."""
        with contextlib.suppress(Exception):  # A symbolic tensor or a handle has no value.
            convert = keras.ops.convert_to_numpy if keras.ops.is_tensor(tensor) else np.asarray
            return self._describe_object(np.asarray(convert(tensor)))
        return str(tensor.dtype)

    def _describe_class(self, cls: type) -> Any:
        if _is_installed(cls.__module__):
            package = sys.modules.get(cls.__module__.partition(".")[0])
            return [cls.__qualname__, str(getattr(package, "__version__", ""))]
        members = {
            name: member
            for name, member in vars(cls).items()
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc"))
        }
        return self.describe(members)

    def _describe_function(self, function: types.FunctionType) -> Any:
        is_library_code = _is_library_file(function.__code__.co_filename)
        if is_library_code and hasattr(function, "__wrapped__"):
            return self.describe(function.__wrapped__)
        cells = [
            cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()
        ]
        if is_library_code:
            return self.describe([function.__module__, function.__qualname__, cells])
        names, pending = list[str](), [function.__code__]
        while pending:
            names += (code := pending.pop()).co_names
            pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        # `helpers.SCALE` shows up as two names.
        own = [m for m in used if isinstance(m, types.ModuleType) and not _is_installed(m.__name__)]
        used += [vars(module)[name] for module in own for name in names if name in vars(module)]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self.describe([function.__code__, defaults, cells, used])

    def _describe_operation(self, operation: keras.Operation) -> Any:
        is_own = not _is_installed(type(operation).__module__)
        own = {
            name: value
            for name, value in vars(operation).items()
            if name not in _keras_attributes() | {"_auto_config"}
            and (is_own or not name.startswith("_") or _is_setting(value))
        }
        parts = [
            type(operation),
            own,
            getattr(getattr(operation, "dtype_policy", None), "name", None),
        ]
        if isinstance(operation, keras.Sequential):
            parts.append(operation.layers)
        elif isinstance(operation, keras.Function):
            parts.append(keras_internals.wiring(operation))
        return self.describe(parts)

    def _describe_instance(self, value: Any) -> Any:
        if isinstance(value, keras.random.SeedGenerator):
            return None  # Its state is among the model's variables.
        state = _attributes(value)
        if isinstance(value, keras.Metric | keras.Loss):
            state = {k: v for k, v in state.items() if k not in ("name", "_tracker")}
        elif type(value).__module__.startswith(_PIPELINES):
            state = {k: v for k, v in state.items() if not _BOOKKEEPING.search(k)}
        elif isinstance(value, Iterator):
            state = {}
        elif not state:
            # A path, a date, a range or a pattern shows its content only to `pickle`.
            with contextlib.suppress(Exception):
                _, arguments, *rest = value.__reduce_ex__(2)
                state = {"arguments": arguments, "items": [list(each or ()) for each in rest[1:]]}
        elif _is_installed(type(value).__module__):
            state = {k: v for k, v in state.items() if not k.startswith("_") or _is_setting(v)}
        return self.describe([type(value), getattr(value, "__name__", None), state])


def _file_version(path: Any) -> list[int] | None:
    """Data that a pipeline reads from a file changes with the file."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return [status.st_size, status.st_mtime_ns]
    return None


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, logging.Logger | io.IOBase | threading.Thread):
        return {"plumbing": True}
    slots = [
        name
        for base in type(value).__mro__
        if not _is_installed(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return {name: getattr(value, name, None) for name in slots} | dict(
        getattr(value, "__dict__", {})
    )


def _is_setting(value: Any) -> bool:
    """Whether a library's private attribute is a setting, rather than a cache."""
    items = keras.tree.flatten(value) if isinstance(value, list | tuple) else [value]
    return all(
        isinstance(item, int | float | keras.Layer | keras.Regularizer)
        or not _is_installed(getattr(item, "__module__", type(item).__module__))
        for item in items
    )
