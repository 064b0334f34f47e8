"""Taking over the state of an optimizer from another library."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optim.backends.base import Variable
from keras_optim.core.exclusions import Exclusions
from keras_optim.core.optimizer import Optimizer


def exclude(optimizer: Optimizer, patterns: list[str], keys: set[Any]) -> None:
    """Leave weights out of decay that are known only by the keys Keras has for them."""
    optimizer._exclusions = Exclusions(patterns, keys=keys)


def adopt(
    optimizer: Optimizer,
    weights: Sequence[Variable],
    batches: int,
    arrays: Iterable[Mapping[str, np.ndarray]],
    scalars: Mapping[str, Any],
) -> None:
    """Build on `weights` and copy in the state: for each weight, arrays by checkpoint name."""
    optimizer.build(weights)
    state = optimizer._built_state()
    optimizer._iterations.assign(batches)
    for name, value in scalars.items():
        state.carried[name].assign(np.asarray(value, state.dtype))
    for parameter, named in zip(state.parameters, arrays, strict=True):
        for name in named.keys() & parameter.saved.keys():
            variable = parameter.saved[name]
            variable.assign(np.array(named[name], variable.dtype))
    if state.received is not None and batches % optimizer.gradient_accumulation_steps:
        state.received.assign(np.ones(len(weights), state.dtype))
