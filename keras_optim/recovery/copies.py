"""Copies of everything that training changes. They stay on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import keras_internals
from keras_optim.state import owners


class Copy(NamedTuple):
    #: By the `id` of each variable.
    values: dict[int, Tensor]
    #: The paths of the variables that hold a NaN or an infinity.
    not_finite: set[str]


def _optimizer_variables(model: keras.Model) -> list[Variable]:
    """The optimizer variables to roll back.

    Learning rates, options and logging state are left out, so that a rollback does not undo a
    callback's changes.
    """
    kept: list[Any] = []
    for each in keras_internals.optimizers_of(model):
        kept.append(keras_internals.rate_source(each))
        if isinstance(each, Optimizer) and (state := each.engine.state):
            kept += [state.hyperparameters, state.history, state.measured_updates]
            kept.append(state.guard.get("skipped_updates"))
    held = (x for _, each in owners.attributes(model, keras.Optimizer) for x in each.variables)
    left_out = set(map(id, kept))
    return [variable for variable in held if id(variable) not in left_out]


class Copier:
    """Copies and restores a model's state.

    Frozen weights, which may be most of it, are left out.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables: list[Variable] = []
        self._read: Callable[[], Any]

    def _find_variables(self) -> None:
        model = self._model
        found = [*model.trainable_variables, *keras_internals.statistics(model)]
        found += [*model.metrics_variables, *_optimizer_variables(model)]
        variables = list({id(each): each for each in found}.values())
        if list(map(id, variables)) == list(map(id, self._variables)):
            return

        def read() -> Any:
            values = [backend.copy(backend.read(each)) for each in variables]
            flags = [keras.ops.all(keras.ops.isfinite(each)) for each in values]
            return values, keras.ops.stack(flags)

        self._variables, self._read = variables, backend.compile_reader(read, variables)

    def take(self, may_have_changed: bool) -> Copy:
        """Copy the state. Set `may_have_changed` if a step may have created new variables."""
        if may_have_changed:
            self._find_variables()
        values, flags = self._read()
        pairs = zip(self._variables, backend.view(flags).tolist(), strict=True)
        by_id = dict(zip(map(id, self._variables), values, strict=True))
        return Copy(by_id, {variable.path for variable, is_finite in pairs if not is_finite})

    def restore(self, copy: Copy) -> bool:
        """Restore a copy, and zero any variables that were created after it was taken.

        Returns False, and changes nothing, if the copy was taken before the model was built.
        """
        self._find_variables()
        if not all(id(each) in copy.values for each in self._model.trainable_variables):
            return False
        for each in self._variables:
            is_known = id(each) in copy.values
            value = copy.values[id(each)] if is_known else keras.ops.zeros(each.shape, each.dtype)
            backend.assign(each, value)
        return True
