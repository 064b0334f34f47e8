"""Finding the parts of a model: its inner models and layers, and the optimizers that train it."""

from typing import NamedTuple

import keras

from keras_optim.interop import keras_internals
from keras_optim.state.owners import attributes


class Candidate(NamedTuple):
    optimizer: keras.Optimizer
    #: The suffix of its metrics and parameters.
    suffix: str
    #: False for one that the model may merely hold, such as a compiled teacher's.
    is_certain: bool = True


def optimizers(model: keras.Model) -> list[Candidate]:
    compiled = getattr(model, "optimizer", None)
    if keras_internals.has_keras_step(model):
        return [Candidate(compiled, "")] if compiled else []
    own = [
        (name, each) for name, each in attributes(model, keras.Optimizer) if each is not compiled
    ]
    if compiled and keras_internals.unwrap(compiled) == [compiled]:
        own += attributes(compiled, keras.Optimizer)  # JAX's `fit` carries only that one's state.
    found = [Candidate(each, f"/{name}") for name, each in own]
    found += [
        Candidate(each.optimizer, f"/{name}", is_certain=False)
        for name, each in attributes(model, keras.Model)
        if getattr(each, "optimizer", None)
    ]
    if compiled and len(own) == 1 and keras_internals.algorithm(compiled) == "RMSprop":
        # Keras adds an RMSprop unasked, which should not take the plain names from the only other.
        found[:1] = [Candidate(own[0][1], ""), Candidate(compiled, "/optimizer", False)]
    elif compiled:
        found.insert(0, Candidate(compiled, "", is_certain=not found))
    unique: dict[int, Candidate] = {}
    for each in found:
        unique.setdefault(id(each.optimizer), each)
    return list(unique.values())
