"""The values of one optimizer's options, and their copy in its hyperparameter variable."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Scalars, Variable
from keras_optim.core.options import Option


def declared_options(cls: type) -> dict[str, Option]:
    """The options of a class, inherited ones first."""
    names = (name for base in reversed(cls.__mro__) for name in vars(base))
    return {name: getattr(cls, name) for name in names if isinstance(getattr(cls, name), Option)}


class Settings:
    def __init__(self, options: dict[str, Option]) -> None:
        self.options = options
        self.values: dict[str, Any] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        start = 0
        for name, option in options.items():
            if option.width:
                self._spans[name] = (start, start + option.width)
                start += option.width

    def _live(self) -> Iterator[tuple[str, Option, slice]]:
        for name, (start, stop) in self._spans.items():
            yield name, self.options[name], slice(start, stop)

    def structure(self) -> dict[str, Any]:
        """All that a compiled step depends on."""
        return {name: option.structure(self.values[name]) for name, option in self.options.items()}

    def encode(self) -> list[float]:
        return [
            float(n) for name, option, _ in self._live() for n in option.encode(self.values[name])
        ]

    def for_step(self, variable: Variable) -> Scalars:
        numbers = backend.unstack(backend.read(variable))
        return {name: option.for_step(numbers[span]) for name, option, span in self._live()}

    def changed_in(self, variable: Variable) -> dict[str, Any]:
        """The options whose numbers were overwritten from outside, as by `set_weights`."""
        stored = variable.numpy()
        expected = np.asarray(self.encode(), stored.dtype)
        return {
            name: option.decode(stored[span].tolist())
            for name, option, span in self._live()
            if not np.array_equal(stored[span], expected[span])
        }
