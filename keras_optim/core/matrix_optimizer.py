"""The base of optimizers that treat a weight as a matrix."""

import re
from collections.abc import Mapping
from typing import Any

from keras_optim.backends.base import Variable, path_of
from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import options
from keras_optim.rules.matrix import Matrix
from keras_optim.state import matrices


def _check_axes(name: str, value: Any) -> dict[str, list[int] | None]:
    message = f"`{name}` must map patterns to input axes or to None. Received: {name}={value!r}"
    if not isinstance(value, Mapping):
        raise ValueError(message)
    options.check_patterns(name, value.keys())
    listed = {key: [axes] if isinstance(axes, int) else axes for key, axes in value.items()}
    for axes in filter(None, listed.values()):
        if not isinstance(axes, list | tuple) or any(type(axis) is not int for axis in axes):
            raise ValueError(message)
    return {key: list(axes) if axes else None for key, axes in listed.items()}


class MatrixOptimizer(Optimizer):
    """Base class for optimizers that treat each kernel as a matrix of inputs by outputs.

    In the rule, `step.matrix` is the weight's `Matrix`, or None for a vector such as a bias.

    Args:
        input_axes: Overrides the input axes that are inferred from the layers. It maps a pattern
            for weights' paths to their input axes, or to None for a vector. A later pattern wins.
    """

    input_axes = options.Option(_check_axes, None)

    shaping_options: tuple[str, ...] = ("input_axes",)

    def matrix_shapes(self, variables: Any = None) -> dict[str, tuple[int, ...] | None]:
        """Maps each weight's path to its shape as a matrix, or to None for a vector.

        `variables` defaults to the weights that the optimizer was built with.
        """
        if variables is None:
            parameters = self.engine.built_stepper().state.parameters
            pairs = [(each.weight, each.spec.weight.matrix) for each in parameters]
        else:
            weights = list(variables)
            pairs = list(zip(weights, self.matrices(weights), strict=True))
        return {path_of(weight): matrix.shape if matrix else None for weight, matrix in pairs}

    def takes_as_matrix(self, weight: Variable) -> bool:
        """Return False to treat a matrix as a vector. `input_axes` overrides the answer."""
        return True

    def matrices(self, weights: list[Variable]) -> list[Matrix | None]:
        found = matrices.find(weights)
        found = [
            each if self.takes_as_matrix(w) else None
            for w, each in zip(weights, found, strict=True)
        ]
        for pattern, axes in (self.input_axes or {}).items():
            matching = [
                i for i, weight in enumerate(weights) if re.search(pattern, path_of(weight))
            ]
            if not (matching or self.loader.is_copy):
                raise ValueError(
                    f"The pattern {pattern!r} of `input_axes` matches no weight's path."
                )
            for index in matching:
                found[index] = axes and _with_input_axes(weights[index], axes)
        return found


def _with_input_axes(weight: Variable, axes: list[int]) -> Matrix:
    shape = tuple(weight.shape)
    distinct = {axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)}
    if not len(axes) == len(distinct) < len(shape):
        raise ValueError(
            f"`input_axes` gives the axes {axes} for '{path_of(weight)}' of shape {shape}. They "
            "must be distinct axes of it, and leave at least one for the outputs."
        )
    return Matrix(shape, tuple(sorted(distinct)))
