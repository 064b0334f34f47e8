"""Exchanging the weights to train with for those to evaluate with."""

import zlib
from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.state.form import AVERAGE, WEIGHT
from keras_optim.state.state import Parameter, State, as_array
from keras_optim.step.stepper import Stepper


def _has_average(stepper: Stepper) -> bool:
    return int(as_array(stepper.state.counter)) >= stepper.batches_per_update


def overwrite(stepper: Stepper, parameters: list[Parameter]) -> None:
    """Put the average into these weights."""
    if not _has_average(stepper):
        return
    table, _ = stepper.tables.at(backend.read_for_host(stepper.state.counter))
    key = f"average of {[each.place for each in parameters]}"
    if key not in stepper.cache:  # A backend keeps what it has compiled in the job.
        graphs = ((stepper.recipe.evaluation_weight(each.form), each) for each in parameters)
        stepper.cache[key] = stepper.planner.jobs((g, each, None) for g, each in graphs if g)
    for job in stepper.cache[key]:
        stage = job.lowered.whole
        inputs = backend.read_inputs(job, stage, [])
        for name, values in backend.evaluate(job.lowered, stage, inputs, table).items():
            for variable, value in zip(job.variables[name], values, strict=True):
                backend.assign(variable, value)


def put_in(stepper: Stepper) -> bool:
    """Set the weights aside, on the host, for their average. Returns whether that was needed."""
    state = stepper.state
    forget_changed(state)
    if state.set_aside is not None or not _has_average(stepper):
        return False
    aside: list[dict[str, Any]] = [
        {key: as_array(each.variables[key]).copy() for key in each.form.values[WEIGHT].inputs}
        for each in state.parameters
    ]
    overwrite(stepper, state.parameters)
    for own, parameter in zip(aside, state.parameters, strict=True):
        own["checksum"] = np.asarray(_checksum(parameter), "float64")
    state.set_aside = aside
    return True


def _checksum(parameter: Parameter) -> int:
    return zlib.crc32(as_array(parameter.weight).ravel().view(np.uint8).data)


def forget_changed(state: State) -> None:
    """A weight that was assigned to while it held the average keeps what it was given."""
    if state.set_aside is None:
        return
    for own, parameter in zip(state.set_aside, state.parameters, strict=True):
        if own and own["checksum"] != _checksum(parameter):
            own.clear()
            if (
                flag := state.flags.get("has_begun")
            ) is not None and AVERAGE not in parameter.variables:
                # Slots that start from the weight, as Schedule-Free's does, start from it anew.
                has_begun = as_array(flag).copy()
                has_begun[parameter.place] = 0
                backend.assign(flag, has_begun)
    state.set_aside = state.set_aside if any(state.set_aside) else None


def take_out(state: State) -> None:
    for own, parameter in zip(state.set_aside or (), state.parameters, strict=False):
        parameter.assign({key: array for key, array in own.items() if key != "checksum"})
    state.set_aside = None
