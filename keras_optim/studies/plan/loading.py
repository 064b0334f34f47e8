"""Finding a problem by its name, or by the file or module and the function that returns it."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import keras

from keras_optim.studies.errors import StudyError, blaming
from keras_optim.studies.plan.problem import Problem

_FILE_MODULE = "keras_optim_problem"
BUILT_IN = {
    "digits-vae": "keras_optim.problems:digits_vae",
    "digits-classifier": "keras_optim.problems:digits_classifier",
    "text-transformer": "keras_optim.problems:text_transformer",
    "text-transformer-large": "keras_optim.problems.text:large_text_transformer",
}


def problem_from(source: Problem | str) -> Problem:
    if isinstance(source, Problem):
        return source
    text = str(source).strip().removesuffix("()")
    place, _, name = BUILT_IN.get(text.lower().replace("_", "-"), text).rpartition(":")
    if not place or not name.isidentifier():
        raise StudyError(
            f"There is no problem '{source}'. Choose {', '.join(BUILT_IN)}, or give your own as "
            "path/to/file.py:function or package.module:function."
        )
    keras.utils.set_random_seed(0)  # So that an unseeded split is the same when the study resumes.
    with blaming(f"Loading '{place}'"):
        namespace = _namespace(place)
    if name not in namespace:
        raise StudyError(f"'{place}' has no function '{name}'.")
    with blaming(f"`{name}()` in '{place}'"):
        problem = namespace[name] if isinstance(namespace[name], Problem) else namespace[name]()
    if not isinstance(problem, Problem):
        raise StudyError(f"`{name}()` must return a Problem, not {type(problem).__name__}.")
    return problem


def absolute(source: str) -> str:
    """The same problem, named so that it is found from any folder."""
    place, _, name = source.strip().rpartition(":")
    is_file = place.lower().endswith(".py")
    return f"{Path(place).expanduser().resolve()}:{name}" if is_file else source


def _namespace(place: str) -> dict[str, Any]:
    if not place.lower().endswith(".py"):
        with _importing_from(Path.cwd()):
            return vars(importlib.import_module(place))
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise StudyError(f"There is no file '{place}'.")
    with _importing_from(path.parent):
        module = sys.modules[_FILE_MODULE] = types.ModuleType(_FILE_MODULE)
        module.__file__ = str(path)
        # From source: cached bytecode would miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        cloudpickle.register_pickle_by_value(module)
    return vars(module)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Modules found in this folder travel to workers inside the problem, as they may lack them."""
    before = set(sys.modules)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    yield
    for name in set(sys.modules) - before:
        origin = Path(getattr(sys.modules[name], "__file__", None) or "/")
        top = name.partition(".")[0]
        is_beside = origin == folder / f"{top}.py" or origin.is_relative_to(folder / top)
        if is_beside and top != "keras_optim":
            cloudpickle.register_pickle_by_value(sys.modules[name])
