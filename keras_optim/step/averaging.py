"""Swaps a model's training weights with their averages, without leaving the device.

Under `use_ema`, each weight swaps values with its moving average. If the rule has its own average,
as Schedule-Free does, that is written into the weight, and `LAST_WEIGHT` keeps the training value.
Either way, a flag marks the weight as holding its average. A checksum then shows whether the user
has assigned another value since.
"""

from collections.abc import Callable, Sequence

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.rules.graph import Graph
from keras_optim.state.spec import AVERAGE, LAST_WEIGHT, WEIGHT, WeightSpec
from keras_optim.state.state import HAS_LAST_WEIGHT, HOLDS_AVERAGE, Parameter, as_array
from keras_optim.step.stepper import Stepper, run_all

_EXCHANGE = ((WEIGHT, AVERAGE), (AVERAGE, WEIGHT))


def put_in(stepper: Stepper) -> bool:
    """Swap the averages into the model. False if they are already in, or don't exist yet."""
    state, tracer = stepper.state, stepper.tracer
    if not _has_updated(stepper) or _holding(stepper):
        return False
    parameters = state.parameters
    if tracer.options["use_ema"]:
        _copy(stepper, parameters, *_EXCHANGE)
    else:
        _run(stepper, "own average", tracer.put_in_own_average, parameters)
        if HAS_LAST_WEIGHT in state.flags:
            _set_flag(stepper, HAS_LAST_WEIGHT, parameters)
        for weight in (each.weight for each in parameters if each.weight.constraint is not None):
            backend.assign(weight, weight.constraint(backend.read(weight)))
    _note_holding(stepper, parameters)
    return True


def overwrite(stepper: Stepper, parameters: list[Parameter]) -> None:
    """Overwrite the training weights with their moving averages, as Keras does after `fit`."""
    if _has_updated(stepper) and not _holding(stepper):
        _copy(stepper, parameters, (WEIGHT, AVERAGE))
        _note_holding(stepper, parameters)


def take_out(stepper: Stepper) -> None:
    """Swap the training weights back into the model."""
    if holding := _holding(stepper):
        moves = _EXCHANGE if stepper.tracer.options["use_ema"] else [(WEIGHT, LAST_WEIGHT)]
        _copy(stepper, [each for each in holding if moves[0][1] in each.spec.values], *moves)
        _set_flag(stepper, HOLDS_AVERAGE, [])
    stepper.state.may_hold_average = False


def restart(stepper: Stepper, parameters: list[Parameter]) -> None:
    """Reset these weights' moving averages to the weights' current values."""
    if stepper.tracer.options["use_ema"]:
        _copy(stepper, parameters, (AVERAGE, WEIGHT))


def start_slots(stepper: Stepper, names: frozenset[str]) -> None:
    """Set the named slots to their initial values, computed from the current weights."""
    _run(stepper, names, lambda spec: stepper.tracer.start(spec, names), stepper.state.parameters)


def _has_updated(stepper: Stepper) -> bool:
    return int(as_array(stepper.state.counter)) >= stepper.batches_per_update


def _holding(stepper: Stepper) -> list[Parameter]:
    """The weights that still hold their average.

    A weight that was assigned since the swap loses its flag here, and its moving average is reset.
    """
    state = stepper.state
    flags = as_array(state.flags[HOLDS_AVERAGE])
    flagged = [each for each in state.parameters if flags[each.column]]
    if not flagged:
        return []
    noted, now = as_array(state.checksums), _checksums(stepper, flagged)
    holding = [each for each in flagged if noted[each.column] == now[each.column]]
    if len(holding) < len(flagged):
        restart(stepper, [each for each in flagged if noted[each.column] != now[each.column]])
        _set_flag(stepper, HOLDS_AVERAGE, holding)
    return holding


def _note_holding(stepper: Stepper, parameters: list[Parameter]) -> None:
    backend.assign(stepper.state.checksums, _checksums(stepper, parameters))
    _set_flag(stepper, HOLDS_AVERAGE, parameters)
    stepper.state.may_hold_average = True


def _checksums(stepper: Stepper, parameters: list[Parameter]) -> np.ndarray:
    tensors = (backend.read(each.weight) for each in parameters)
    # Queue all checksums before reading any, so that we wait for the device only once.
    started = [backend.arrays_beside(each).checksum(each) for each in tensors]
    checksums = np.zeros(1 + len(stepper.state.parameters), "int32")
    checksums[[each.column for each in parameters]] = list(map(backend.view, started))
    return checksums


def _set_flag(stepper: Stepper, name: str, parameters: list[Parameter]) -> None:
    values = np.zeros(1 + len(stepper.state.parameters), stepper.state.dtype)
    values[[each.column for each in parameters]] = 1
    backend.assign(stepper.state.flags[name], values)


def _copy(stepper: Stepper, parameters: list[Parameter], *moves: tuple[str, str]) -> None:
    _run(stepper, moves, lambda spec: stepper.tracer.copy(spec, *moves), parameters)


@backend.entry_point
def _run(
    stepper: Stepper,
    name: object,
    graph_of: Callable[[WeightSpec], Graph],
    parameters: Sequence[Parameter],
) -> None:
    key = (name, tuple(each.column for each in parameters))
    if key not in stepper.cache:  # Reuse the jobs, because they cache the compiled code.
        stepper.cache[key] = stepper.planner.jobs((graph_of(x.spec), x, None) for x in parameters)
    finished = backend.read_for_host(stepper.state.counter) // stepper.batches_per_update
    run_all(stepper.cache[key], [], stepper.tables.at(finished)[0])
