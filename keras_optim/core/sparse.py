"""Updates whose cost follows the rows that a sparse gradient touches."""

from typing import TYPE_CHECKING

import keras

from keras_optim.backends.active import backend
from keras_optim.backends.base import Rows, Scalars, Tensor
from keras_optim.core import ops
from keras_optim.core.recipe import Recipe, narrow, widen
from keras_optim.core.state import Parameter

if TYPE_CHECKING:
    from keras_optim.core.optimizer import Optimizer


def applies(optimizer: "Optimizer", recipe: Recipe, gradient: Tensor | Rows) -> bool:
    """Whether the untouched rows may be left out: by request, or because they would not move."""
    if optimizer.lazy:
        return True
    return isinstance(gradient, Rows) and optimizer.ignores_zeros() and recipe.decay_mode != "l2"


def update(recipe: Recipe, parameter: Parameter, gradient: Tensor | Rows, scalars: Scalars) -> None:
    lazy = recipe.optimizer.lazy
    if recipe.shrinks and not lazy:
        _shrink_all_rows(parameter, scalars["shrinkage"])
        scalars = {**scalars, "shrinkage": 0 * scalars["shrinkage"]}
    advance = _advance_touched if lazy else Recipe.advance
    if not isinstance(gradient, Rows):  # A sum of sparse gradients.
        values = backend.read_all(parameter.variables)
        backend.write_all(parameter.variables, advance(recipe, values, gradient, scalars))
        return
    indices = gradient.indices
    values = {name: backend.read_rows(each, indices) for name, each in parameter.variables.items()}
    for name, value in advance(recipe, values, gradient.values, scalars).items():
        backend.write_rows(parameter.variables[name], Rows(indices, value))


def _advance_touched(
    recipe: Recipe, values: dict[str, Tensor], gradient: Tensor, scalars: Scalars
) -> dict[str, Tensor]:
    """A row of zeros counts as untouched: once gradients are summed, nothing else tells."""
    axes = tuple(range(1, len(gradient.shape)))
    touched = keras.ops.any(gradient != 0, axes, keepdims=True) if axes else gradient != 0
    advanced = recipe.advance(values, gradient, scalars)
    return {name: ops.where(touched, value, values[name]) for name, value in advanced.items()}


def _shrink_all_rows(parameter: Parameter, shrinkage: Tensor) -> None:
    def shrink() -> None:
        weight = widen(backend.read_all(parameter.value))
        backend.write_all(parameter.value, narrow(weight - shrinkage * weight, parameter.dtype))

    backend.when(shrinkage > 0, shrink, parameter.value.values())
