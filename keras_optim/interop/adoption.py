"""Taking over the state of an optimizer from another library, or of one that is wrapped."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.core.optimizer import Optimizer
from keras_optim.state.checkpoint import Checkpoint
from keras_optim.state.spec import AVERAGE, SUM, slot_key
from keras_optim.state.state import HAS_BEGUN, HAS_GRADIENT, set_counter
from keras_optim.step import averaging


def value_key(name: str) -> str:
    """Our key for a named piece of state: a slot, the accumulated gradient or the weight's EMA."""
    return name if name in (SUM, AVERAGE) else slot_key(name)


def adopt(
    optimizer: Optimizer,
    weights: Sequence[Variable],
    batches: int,
    arrays: Iterable[Mapping[str, np.ndarray]],
    scalars: Mapping[str, Any],
    starts: Sequence[int] | None = None,
) -> None:
    """Build on `weights` and copy in the state: arrays by name for each weight, and kept scalars.

    `starts` has, for each weight, how many updates there had been before its first.
    """
    optimizer.build(weights)
    stepper = optimizer.engine.built_stepper()
    state = stepper.state

    def assign(variable: Variable, values: Any) -> None:
        own = np.broadcast_to(values, len(weights))
        backend.assign(variable, np.array([own.max(), *own], variable.dtype))

    set_counter(state.counter, batches)
    backend.assign(state.starts, np.array([0, *(starts or [0] * len(weights))], state.starts.dtype))
    state.has_stepped = batches > 0
    for name, values in scalars.items():
        assign(state.kept[name], values)
    updates, waiting = divmod(batches, stepper.batches_per_update)
    for name, is_set in {HAS_BEGUN: updates, HAS_GRADIENT: waiting}.items():
        if name in state.flags:
            assign(state.flags[name], bool(is_set))
    for parameter, named in zip(state.parameters, arrays, strict=True):
        for name, array in named.items():
            if held := parameter.spec.values.get(value_key(name)):
                parameter.write(held.name, array.reshape(held.main.shape).copy())


def continue_from(wrapper: Optimizer, wrapped: Optimizer) -> None:
    """Build a modifier on the wrapped optimizer's weights, and copy in its state."""
    wrapped.resume_training()
    state, store = wrapped.engine.built_stepper().state, dict[str, Any]()
    wrapped.loader.save(store)
    wrapper.build([parameter.weight for parameter in state.parameters])
    stepper = wrapper.engine.built_stepper()
    Checkpoint(store).restore(stepper.state, range(len(state.parameters)))
    stepper.state.has_stepped = state.has_stepped
    averaging.start_slots(stepper, frozenset(wrapper.slot_names) - set(wrapped.slot_names))
