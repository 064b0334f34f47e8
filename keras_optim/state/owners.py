"""Finds the layer that owns a weight, and the model that owns an optimizer.

Keras keeps no such references, so this module records every layer that is created after its import.
"""

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import keras
import wrapt

from keras_optim.backends.base import Variable

_layers: weakref.WeakValueDictionary[int, keras.Layer] = weakref.WeakValueDictionary()


@wrapt.patch_function_wrapper(keras.Layer, "_initialize_tracker")
def _note(initialize: Any, layer: keras.Layer, arguments: Any, keywords: Any) -> Any:
    _layers[id(layer)] = layer
    return initialize(*arguments, **keywords)


@functools.cache
def _note_earlier_layers() -> None:
    """Find, once, the layers that a script built before it imported this package."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # The collector doesn't list frozen objects.
    try:
        _layers.update({id(x): x for x in gc.get_objects() if issubclass(type(x), keras.Layer)})
    finally:
        if was_frozen:
            gc.freeze()


def layers_of(weights: Iterable[Variable]) -> dict[int, keras.Layer]:
    """The layer that made each weight, by the weight's `id`."""
    wanted = set(map(id, weights))

    def search() -> dict[int, keras.Layer]:
        return {
            id(weight): layer
            for layer in list(_layers.values() if wanted else ())
            for weight in vars(layer).get("_trainable_variables", ())
            if id(weight) in wanted
        }

    if len(found := search()) < len(wanted):
        _note_earlier_layers()
        return search()
    return found


def model_compiled_with(counter: Variable) -> keras.Model | None:
    """The newest model whose `optimizer` is, or wraps, the one with this counter."""

    def search() -> keras.Model | None:
        layers = reversed(list(_layers.values()))
        return next((x for x in layers if holds(vars(x).get("optimizer"), counter)), None)

    if (found := search()) is None:
        _note_earlier_layers()
        return search()
    return found


def holds(optimizer: Any, counter: Variable) -> bool:
    """Whether this is the optimizer with that counter, or a wrapper around it."""
    is_ready = isinstance(optimizer, keras.Optimizer) and "_variables" in vars(optimizer)
    return is_ready and any(variable is counter for variable in optimizer.variables)


def attributes(owner: Any, kind: type) -> list[tuple[str, Any]]:
    """The attributes of this kind with their names, also those within lists and dicts."""
    # PyTorch keeps the layers that are attributes in `_modules`.
    named = list((vars(owner).get("_modules", {}) | vars(owner)).items())
    # Keras and TensorFlow list attributes again in private containers, so those come last.
    named.sort(key=lambda pair: pair[0].startswith("_"))
    found: dict[int, tuple[str, Any]] = {}
    seen = set()
    for name, value in named:  # It grows as containers are opened.
        if isinstance(value, kind):
            found.setdefault(id(value), (name.lstrip("_"), value))
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            members = value.items() if isinstance(value, dict) else enumerate(value)
            named += [
                (f"{name}_{k}", x) for k, x in members if isinstance(x, kind | dict | list | tuple)
            ]
    return list(found.values())
