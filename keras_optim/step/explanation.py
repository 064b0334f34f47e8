"""Builds the text that `Optimizer.explain` returns."""

from keras_optim.backends.active import backend
from keras_optim.backends.base import path_of
from keras_optim.backends.job import Way
from keras_optim.state.state import Parameter
from keras_optim.step.stepper import Stepper

_NAMED = 2


def of(stepper: Stepper) -> str:
    """One line for each set of weights that share a device and a way of being updated."""
    parameters = {id(each.weight): each for each in stepper.state.parameters}
    sets: dict[tuple[str, Way], list[Parameter]] = {}
    for job in stepper.plan.update:
        way = job.cache.get("latest way") or backend.way(job)
        if not (job.lowered.is_flat or way.reason):
            way = Way(f"{way.name}, with the backend's products and axis sums between them")
        for weight in job.weights:
            parameter = parameters[id(weight)]
            sets.setdefault((parameter.device, way), []).append(parameter)
    for each in stepper.plan.rows:
        way = Way("the backend's operations, on just the rows that a sparse gradient touches")
        sets.setdefault((each.parameter.device, way), []).append(each.parameter)
    return "\n".join(_line(members, *key) for key, members in sets.items())


def _line(parameters: list[Parameter], device: str, way: Way) -> str:
    count, numbers = len(parameters), sum(each.size for each in parameters)
    names = ", ".join(path_of(each.weight) for each in parameters[:_NAMED])
    names += ", ..." * (count > _NAMED)
    subject = f"{count} weight{'s' * (count != 1)} with {numbers:,} numbers ({names})"
    reason = f", because {way.reason}" if way.reason else ""
    return f"{subject} on {device or backend.device_name()}: {way.name}{reason}."
