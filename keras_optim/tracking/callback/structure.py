"""Finds the optimizers that train a model, and chooses a metric suffix for each."""

from typing import NamedTuple

import keras

from keras_optim.interop import keras_internals
from keras_optim.state.owners import attributes


class Candidate(NamedTuple):
    optimizer: keras.Optimizer
    #: The suffix of its metrics and parameters.
    suffix: str
    #: False if the model may never use it, such as the optimizer of a teacher in distillation.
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
        # `compile` adds an RMSprop by default. Give the unsuffixed names to the model's own one.
        found[:1] = [Candidate(own[0][1], ""), Candidate(compiled, "/optimizer", False)]
    elif compiled:
        found.insert(0, Candidate(compiled, "", is_certain=not found))
    unique: dict[int, Candidate] = {}
    for each in found:
        unique.setdefault(id(each.optimizer), each)
    return list(unique.values())
