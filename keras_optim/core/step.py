"""The shared step: accumulate, unscale, clip, decay, apply the rule, constrain and average."""

import itertools
from typing import TYPE_CHECKING, Any

from keras_optim.backends.active import backend
from keras_optim.backends.base import Job, Kernel, Rows, Scalars, Tensor, Variable
from keras_optim.core import averaging, clipping, ops, sparse
from keras_optim.core.recipe import narrow, widen, working_dtype
from keras_optim.core.rule import Step
from keras_optim.core.state import Parameter, Selection, State

if TYPE_CHECKING:
    from keras_optim.core.optimizer import Optimizer


def take(optimizer: "Optimizer", state: State, selection: Selection, gradients: list[Any]) -> None:
    """Apply or accumulate one batch's gradients, which are already summed over replicas."""
    gradients = backend.standardize(gradients, selection.weights)
    if optimizer.gradient_accumulation_steps:
        _accumulate(optimizer, state, selection, gradients)
    else:
        _update(optimizer, state, selection, gradients, conditions={})
    backend.add(optimizer._iterations, 1)


def scalars_for(optimizer: "Optimizer", state: State, count: Tensor, rate: Tensor) -> Scalars:
    """What `prepare` starts from, for update number `count`."""
    scalars = optimizer._settings.for_step(state.hyperparameters)
    scalars["count"] = backend.cast(count, state.dtype)
    scalars["learning_rate"] = backend.cast(backend.scalar(rate), state.dtype)
    scalars["shrinkage"] = scalars["learning_rate"] * scalars["weight_decay"]
    for name, variable in state.carried.items():
        scalars[name] = backend.scalar(backend.read(variable))
    return scalars


def _accumulate(
    optimizer: "Optimizer", state: State, selection: Selection, gradients: list[Any]
) -> None:
    arrived = [0.0] * len(state.parameters)
    for parameter, gradient in zip(selection.parameters, gradients, strict=True):
        arrived[parameter.index] = 1.0
        parameter.is_sparse = isinstance(gradient, Rows)
        total, dtype = parameter.gradient_sum, working_dtype(parameter.dtype)
        values = backend.cast(clipping.values_of(gradient), dtype)
        if parameter.is_overwritten:
            backend.write(total, ops.maximum(backend.read(total), values))
        elif isinstance(gradient, Rows):
            values = backend.read_rows(total, gradient.indices) + values
            backend.write_rows(total, Rows(gradient.indices, values))
        else:
            backend.add(total, values)
    received = ops.maximum(backend.read(state.received), backend.vector(arrived, state.dtype))
    backend.write(state.received, received)

    def update_from_sums() -> None:
        # A weight with no gradient now is updated only if an earlier micro-batch brought one.
        conditions = {i: received[i] > 0 for i, flag in enumerate(arrived) if not flag}
        sums = [backend.read(parameter.gradient_sum) for parameter in state.parameters]
        _update(optimizer, state, state.everything, sums, conditions)
        for variable in (state.received, *(p.gradient_sum for p in state.parameters)):
            backend.clear(variable)

    steps = optimizer.gradient_accumulation_steps
    is_due = (backend.scalar(backend.read(optimizer._iterations)) + 1) % steps == 0
    backend.when(is_due, update_from_sums, [*optimizer.variables, *state.everything.weights])


def _update(
    optimizer: "Optimizer",
    state: State,
    selection: Selection,
    gradients: list[Any],
    conditions: dict[int, Tensor],
) -> None:
    """One update. A parameter whose index is in `conditions` takes part if its condition holds."""
    finished = backend.scalar(backend.read(optimizer._iterations))
    if optimizer.gradient_accumulation_steps:
        finished = finished // optimizer.gradient_accumulation_steps
    given = scalars_for(optimizer, state, finished + 1, optimizer._rate.at(finished))
    if selection.has_overwritten:
        selection, gradients = _overwrite(state, selection, gradients)
    if gradients:
        gradients = _unscale_and_clip(optimizer, state, gradients, given)
    update = _Update(optimizer, state, given)

    if conditions or optimizer.lazy or Rows in map(type, gradients):
        dense = []
        for parameter, gradient in zip(selection.parameters, gradients, strict=True):
            if not optimizer.gradient_accumulation_steps:
                parameter.is_sparse = isinstance(gradient, Rows)
            if parameter.index in conditions:
                update.one_if(conditions[parameter.index], parameter, gradient)
            elif parameter.is_sparse:
                update.one(parameter, gradient)
            else:
                dense.append((parameter, gradient))
        selection = state.select([parameter for parameter, _ in dense])
        gradients = [gradient for _, gradient in dense]
    update.dense(selection, gradients)

    backend.write(state.applied_rate, given["learning_rate"])
    for name, variable in state.carried.items():
        backend.write(variable, update.scalars[name])
    if optimizer.use_ema:
        averaging.update(optimizer, state, given["ema_momentum"], finished)


def _overwrite(
    state: State, selection: Selection, gradients: list[Any]
) -> tuple[Selection, list[Any]]:
    """Assign the weights that take their gradient as their value, and return the others."""
    trained = [not parameter.is_overwritten for parameter in selection.parameters]
    for parameter, gradient in zip(selection.parameters, gradients, strict=True):
        if parameter.is_overwritten:
            backend.write(parameter.weight, backend.cast(gradient, parameter.dtype))
    parameters = list(itertools.compress(selection.parameters, trained))
    return state.select(parameters), list(itertools.compress(gradients, trained))


def _unscale_and_clip(
    optimizer: "Optimizer", state: State, gradients: list[Any], scalars: Scalars
) -> list[Any]:
    """A factor common to all gradients goes into `scalars`, so that no copy of them is made."""
    scale = 1 / (optimizer.gradient_accumulation_steps or 1)
    if optimizer.loss_scale_factor:
        scale = scale / scalars["loss_scale_factor"]
    scale = scalars["gradient_scale"] = backend.cast(scale, state.dtype)
    if optimizer.clipnorm:

        def clip(gradients: list[Any], scale: Tensor, limit: Tensor) -> list[Any]:
            return clipping.clip_each(gradients, scale, limit, state.dtype)

        return backend.over_list(clip, state.cache)(gradients, scale, scalars["clipnorm"])
    if optimizer.global_clipnorm:
        factors, divisors = clipping.norm_factors(
            gradients, scale, scalars["global_clipnorm"], state.dtype, together=True
        )
        scalars["gradient_scale"] = backend.scalar(factors[0])
        scalars["clip_divisor"] = backend.scalar(divisors[0])
    return gradients


class _Update:
    """Applies the rule and the constraints, with this update's scalars."""

    def __init__(self, optimizer: "Optimizer", state: State, given: Scalars) -> None:
        self.optimizer = optimizer
        self.state = state

        def complete(given: Scalars) -> Scalars:
            carried = {**given, **optimizer.carry(Step(given))}
            return {**carried, **optimizer.prepare(Step(carried))}

        self.scalars = backend.fuse(complete, state.cache)(given)

    def _scalars_in(self, dtype: str) -> Scalars:
        return (
            self.scalars if dtype == self.state.dtype else backend.cast_scalars(self.scalars, dtype)
        )

    def _kernel(self, dtype: str) -> Kernel | None:
        if not self.optimizer._may_use_kernel(dtype):
            return None
        scalars = self._scalars_in(dtype)
        if backend.kernels_round_decay_rates:
            # Correct for the decay rates that the kernel will really use.
            scalars = {
                name: value._replace(complement=1 - value.value)
                if isinstance(value, ops.Decay)
                else value
                for name, value in scalars.items()
            }
            scalars |= self.optimizer.prepare(Step(scalars))
        return self.optimizer.kernel(Step(scalars))

    def dense(self, selection: Selection, gradients: list[Tensor]) -> None:
        is_alone = len(selection.groups) == 1
        for group in selection.groups:
            recipe = group.recipe
            backend.update(
                Job(
                    recipe,
                    group.variables,
                    gradients if is_alone else [gradients[place] for place in group.positions],
                    self._scalars_in(recipe.dtype),
                    lambda dtype=recipe.weight_dtype: self._kernel(dtype),  # type: ignore[misc]
                    self.optimizer.fused,
                )
            )
        for parameter in selection.parameters:
            if parameter.weight.constraint is not None:
                _constrain(parameter)

    def one(self, parameter: Parameter, gradient: Tensor | Rows) -> None:
        recipe = self.state.recipe(parameter)
        if parameter.is_sparse and sparse.applies(self.optimizer, recipe, gradient):
            sparse.update(recipe, parameter, gradient, self._scalars_in(recipe.dtype))
            if parameter.weight.constraint is not None:
                _constrain(parameter)
            return
        if isinstance(gradient, Rows):
            gradient = backend.densify(gradient, parameter.weight)
        self.dense(self.state.select([parameter]), [gradient])

    def one_if(self, condition: Tensor, parameter: Parameter, gradient: Tensor) -> None:
        touched: list[Variable] = list(parameter.variables.values())
        backend.when(condition, lambda: self.one(parameter, gradient), touched)


def _constrain(parameter: Parameter) -> None:
    weight = parameter.weight.constraint(widen(backend.read_all(parameter.value)))
    weight = backend.cast(weight, working_dtype(parameter.dtype))
    backend.write_all(parameter.value, narrow(weight, parameter.dtype))
