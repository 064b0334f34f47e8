"""The variables that a built optimizer holds."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable, path_of
from keras_optim.state.form import AVERAGE, WEIGHT, Form, slot_key
from keras_optim.state.settings import RATE_MULTIPLIER, Membership, Settings

#: Keras' `Optimizer.add_variable`.
AddVariable = Callable[..., Variable]


def as_array(variable: Variable) -> np.ndarray:
    """It may be a view of the variable's memory."""
    return backend.view(backend.read(variable))


class Parameter:
    """A weight with everything that the optimizer keeps for it."""

    def __init__(self, weight: Variable, form: Form, place: int, add_variable: AddVariable) -> None:
        self.weight = weight
        self.form = form
        self.size = math.prod(form.weight.shape)
        #: In the table of settings, and in every vector that has a number for each weight.
        self.place = place
        self.device = backend.device_of(weight)
        self.membership = Membership()
        #: Whether its latest gradient was sparse, which is what `lazy` goes by.
        self.is_sparse = False
        self.variables = {WEIGHT: weight}
        for key, node in form.variables.items():
            if key == WEIGHT:
                continue
            # A distribution shards by name, so only what has the weight's shape gets its name.
            is_alike = node.shape == form.weight.shape
            owner = path_of(weight).replace("/", "_").replace(":", "_") if is_alike else place
            with backend.beside(weight):
                self.variables[key] = add_variable(
                    node.shape,
                    self._initializer(key),
                    node.dtype,
                    layout=getattr(weight, "_layout", None) if is_alike else None,
                    name=f"{owner}_{key.removeprefix('slot.').replace('.', '_').replace('/', '_')}",
                )

    def _initializer(self, key: str) -> Callable[..., Tensor]:
        if key == AVERAGE and backend.is_readable(self.weight):
            # So that a swap before the first update does not zero the model.
            return lambda shape, dtype: backend.copy(backend.read(self.weight))
        start = {slot_key(name): slot.start for name, slot in self.form.slots.items()}.get(key)
        if (
            not start
            or callable(start)
            or self.form.variables[key].dtype != self.form.compute_dtype
        ):
            return keras.initializers.Zeros()
        # Keras' `Constant` would round a float64 value to float32.
        return lambda shape, dtype: keras.ops.convert_to_tensor(np.full(shape, start, dtype), dtype)

    def restart(self) -> None:
        for key, variable in self.variables.items():
            if key != WEIGHT:
                backend.assign(variable, self._initializer(key)(variable.shape, variable.dtype))

    def read(self, name: str) -> np.ndarray:
        """One of the form's values, in full precision."""
        keys = self.form.values[name].inputs
        return self.form.decode(name, {key: as_array(self.variables[key]) for key in keys})

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The variables may take over the arrays' memory."""
        for key, array in arrays.items():
            variable = self.variables[key]
            backend.adopt(variable, np.asarray(array).astype(variable.dtype, copy=False))


class Needs(NamedTuple):
    """What a rule needs besides its slots."""

    #: The starting value of each scalar that it keeps.
    kept: Mapping[str, float]
    #: Whether those come from sums over all weights, and so are one set, on the weights' device.
    shares_kept: bool
    #: Whether it asks which update is a weight's first.
    first_update: bool


class State:
    """Held in one plain object, which neither Keras nor TensorFlow walks and wraps.

    All-zero variables are a fresh state: the first update puts in any other starting values.
    """

    def __init__(
        self,
        weights: list[Variable],
        forms: list[Form],
        memberships: list[Membership],
        settings: Settings,
        needs: Needs,
        counter: Variable,
        add_variable: AddVariable,
    ) -> None:
        self.settings = settings
        self.dtype = dtype_for(forms)
        #: Counts micro-batches.
        self.counter = counter
        self.is_traced = self.has_stepped = False
        #: The weights to train with, while the model holds others to evaluate with.
        self.set_aside: list[dict[str, Any]] | None = None
        places = (1 + len(weights),)

        def add(name: str, value: Any, dtype: str = self.dtype, is_scalar: bool = True) -> Variable:
            array = np.asarray(value, dtype)
            with backend.scalar_scope() if is_scalar else backend.beside(weights[0]):
                return add_variable(
                    array.shape,
                    lambda shape, dtype: keras.ops.convert_to_tensor(array.copy(), dtype),
                    dtype,
                    aggregation="only_first_replica",
                    name=name,
                )

        #: What a step goes by if it finds the hyperparameters zeroed.
        self.fallback = self._fallback(settings.encode(memberships))
        self.hyperparameters = add("hyperparameters", settings.encode(memberships))
        self.applied_rate = add("applied_learning_rate", 0.0)
        #: For each weight, the updates that there had been when it joined.
        self.starts = add("starts", np.zeros(places), counter.dtype)
        self.shares_kept = shares_kept = needs.shares_kept
        self.kept = {
            name: add(
                name, np.full(() if shares_kept else places, value), is_scalar=not shares_kept
            )
            for name, value in needs.kept.items()
        }
        #: Numbers that are 1 or 0 for each weight.
        self.flags: dict[str, Variable] = {}
        if needs.first_update:
            self.flags["has_begun"] = add("has_begun", np.zeros(places))
        if settings.values["gradient_accumulation_steps"]:
            self.flags["has_gradient"] = add("has_gradient", np.zeros(places))
        self.parameters = [
            Parameter(weight, form, place, add_variable)
            for place, (weight, form) in enumerate(zip(weights, forms, strict=True), 1)
        ]
        for parameter, membership in zip(self.parameters, memberships, strict=True):
            parameter.membership = membership

    def _fallback(self, numbers: np.ndarray) -> np.ndarray:
        numbers[self.settings.lines.index(RATE_MULTIPLIER)] /= self.settings.rate_scale or 1
        return numbers.astype(self.dtype)

    def variables(self) -> list[Variable]:
        """All that a step may write to."""
        own = (variable for each in self.parameters for variable in each.variables.values())
        return [self.applied_rate, *self.kept.values(), *self.flags.values(), *own]

    def write_settings(self) -> None:
        numbers = self.settings.encode(parameter.membership for parameter in self.parameters)
        backend.assign(self.hyperparameters, numbers.astype(self.dtype))
        self.fallback = self._fallback(numbers)

    def holds_settings(self) -> bool:
        numbers = self.settings.encode(parameter.membership for parameter in self.parameters)
        return np.array_equal(as_array(self.hyperparameters), numbers.astype(self.dtype))

    def read_settings(self) -> None:
        """Bring the options up to date with a variable that was written from outside."""
        if not backend.is_readable(self.hyperparameters):
            return
        stored = as_array(self.hyperparameters)[:, 0]
        if stored[0]:
            self.settings.follow(stored)
        else:
            self.settings.rate_scale = 1.0
            self.write_settings()

    def restart(self) -> None:
        self.set_aside = None
        for variable in (self.counter, self.applied_rate, self.starts, *self.flags.values()):
            backend.assign(variable, np.zeros(variable.shape, variable.dtype))
        for parameter in self.parameters:
            parameter.restart()


def set_counter(counter: Variable, batches: int) -> None:
    backend.assign(counter, np.asarray(min(batches, np.iinfo(counter.dtype).max), counter.dtype))


def dtype_for(forms: list[Form]) -> str:
    """Of the scalars."""
    return "float64" if any(form.dtype == "float64" for form in forms) else "float32"
