"""The variables that a built optimizer holds."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable, path_of
from keras_optim.state import storage
from keras_optim.state.settings import RATE_MULTIPLIER, Membership, Settings
from keras_optim.state.spec import AVERAGE, LAST_WEIGHT, WEIGHT, WeightSpec, slot_key

#: Keras' `Optimizer.add_variable`.
AddVariable = Callable[..., Variable]

CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")
# Flags, which are 1 or 0 for each weight.
HAS_BEGUN, HAS_GRADIENT, HAS_LAST_WEIGHT = "has_begun", "has_gradient", "has_last_weight"
HOLDS_AVERAGE = "holds_average"
#: The names of the scalar variables that `skip_nonfinite` and `skip_spikes` need.
GUARD = ("is_accepted", "skipped_updates", "skipped_in_a_row", "usual_norm")
#: The logger's history buffer: its number of rows, and the columns before the per-weight sums.
HISTORY_LENGTH, HISTORY_SCALARS = 64, 12
#: The sums of squares that are measured for each weight.
MEASURES = ("gradient", "change", "weight")


def as_array(variable: Variable) -> np.ndarray:
    """The variable's value in NumPy. It may share the variable's memory."""
    return backend.view(backend.read(variable))


class Parameter:
    """A weight with everything that the optimizer keeps for it."""

    def __init__(
        self, weight: Variable, spec: WeightSpec, column: int, membership: Membership
    ) -> None:
        self.weight = weight
        self.spec = spec
        self.size = math.prod(spec.weight.shape)
        #: Its column in the table of settings, and its index in vectors over the weights.
        self.column = column
        self.membership = membership
        self.device = backend.device_of(weight)
        #: Whether its latest gradient was sparse. `lazy` applies only to such weights.
        self.is_sparse = False
        self.variables = {WEIGHT: weight}

    def create(self, key: str, add_variable: AddVariable) -> None:
        # `keras.distribution` shards by name, so name a slot after its weight only if shapes match.
        node, path = self.spec.variables[key], path_of(self.weight)
        is_alike = node.shape == self.spec.weight.shape
        owner = path.replace("/", "_").replace(":", "_") if is_alike else self.column
        with backend.beside(self.weight):
            self.variables[key] = add_variable(
                node.shape,
                self._initializer(key),
                node.dtype,
                layout=getattr(self.weight, "_layout", None) if is_alike else None,
                name=f"{owner}_{key.removeprefix('slot.').replace('.', '_').replace('/', '_')}",
            )

    def _initializer(self, key: str) -> Callable[..., Tensor]:
        if key == AVERAGE and backend.is_readable(self.weight):
            # So that a swap before the first update does not zero the model.
            return lambda shape, dtype: backend.copy(backend.read(self.weight))
        start = {slot_key(name): slot.start for name, slot in self.spec.slots.items()}.get(key)
        if (
            not start
            or callable(start)
            or self.spec.variables[key].dtype != self.spec.compute_dtype
        ):
            return keras.initializers.Zeros()
        # Keras' `Constant` would round a float64 value to float32.
        return lambda shape, dtype: keras.ops.convert_to_tensor(np.full(shape, start, dtype), dtype)

    def restart(self) -> None:
        for key, variable in self.variables.items():
            if key != WEIGHT:
                backend.assign(variable, self._initializer(key)(variable.shape, variable.dtype))

    def read(self, name: str) -> np.ndarray:
        """The weight or one of its slots, decoded to full precision."""
        stored = self.spec.values[name]
        return storage.decode(stored, {key: as_array(self.variables[key]) for key in stored.inputs})

    def write(self, name: str, value: np.ndarray) -> None:
        self.assign(storage.encode(self.spec.values[name], value))

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The variables may take over the arrays' memory."""
        for key, array in arrays.items():
            variable = self.variables[key]
            backend.adopt(variable, np.asarray(array).astype(variable.dtype, copy=False))


class Needs(NamedTuple):
    """What a rule needs besides its slots."""

    #: The starting value of each scalar that it keeps.
    kept: Mapping[str, float]
    #: Whether those scalars depend on sums over all weights. If so, all weights share one set,
    #: which lives on the device. Otherwise each weight has its own, on the host.
    shares_kept: bool
    #: Whether the rule needs to know if an update is a weight's first.
    first_update: bool
    has_average: bool


class OptimizerState:
    """An optimizer's variables. A plain object keeps Keras and TensorFlow from wrapping them.

    Zeroing all variables resets the optimizer, because the first update sets any nonzero initial
    values itself.
    """

    def __init__(
        self,
        parameters: list[Parameter],
        settings: Settings,
        needs: Needs,
        counter: Variable,
        add_variable: AddVariable,
    ) -> None:
        self.parameters = parameters
        self.settings = settings
        self.dtype = dtype_for([each.spec for each in parameters])
        #: Counts micro-batches.
        self.counter = counter
        self.is_traced = self.has_stepped = False
        #: False if no weight can hold its average. This saves reading the flags from the device.
        self.may_hold_average = False
        columns, options = (1 + len(parameters),), settings.values

        def add(name: str, value: Any, dtype: str = self.dtype, on_host: bool = True) -> Variable:
            array = np.asarray(value, dtype)
            is_on_host = on_host or not parameters
            with backend.scalar_scope() if is_on_host else backend.beside(parameters[0].weight):
                return add_variable(
                    array.shape,
                    lambda shape, dtype: keras.ops.convert_to_tensor(array.copy(), dtype),
                    dtype,
                    aggregation="only_first_replica",
                    name=name,
                )

        def add_flags(**wanted: Any) -> None:
            self.flags |= {name: add(name, np.zeros(columns)) for name in wanted if wanted[name]}

        # `tf.train.Checkpoint` and `set_weights` go by position, so this order must stay, and any
        # new variable goes last.
        numbers = self._encoded()
        #: The values that a step uses if the user has zeroed the hyperparameter variable.
        self.fallback = self._fallback(numbers.copy())
        self.hyperparameters = add("hyperparameters", numbers)
        self.applied_rate = add("applied_learning_rate", 0.0)
        #: For each weight, the optimizer's update count when that weight began to train.
        self.starts = add("starts", np.zeros(columns), counter.dtype)
        self.shares_kept = shared = needs.shares_kept
        self.kept = {
            name: add(name, np.full(() if shared else columns, value), on_host=not shared)
            for name, value in needs.kept.items()
        }
        self.flags: dict[str, Variable] = {}
        add_flags(has_begun=needs.first_update, has_gradient=options["gradient_accumulation_steps"])
        for parameter in parameters:
            for key in parameter.spec.variables:
                if key not in (WEIGHT, LAST_WEIGHT):
                    parameter.create(key, add_variable)
        remembering = [each for each in parameters if LAST_WEIGHT in each.spec.variables]
        for parameter in remembering:
            parameter.create(LAST_WEIGHT, add_variable)
        add_flags(has_last_weight=remembering, holds_average=needs.has_average)
        #: Each weight's checksum while it holds its average. A change means that it was assigned.
        self.checksums = add("checksums", np.zeros(columns), "int32") if needs.has_average else None
        skips = options["skip_nonfinite"] or options["skip_spikes"]
        self.guard = {name: add(name, 0.0, on_host=False) for name in GUARD if skips}
        #: The latest updates' norms, newest row first. Written only while a logger is attached.
        width = HISTORY_SCALARS + len(MEASURES) * len(parameters)
        self.history = add("history", np.zeros((HISTORY_LENGTH, width)), "float32", on_host=False)
        self.measured_updates = add("measured_updates", 0, counter.dtype)
        flags = self.flags.keys() & {HAS_LAST_WEIGHT, HOLDS_AVERAGE}
        #: The number of trailing variables that format 3 added. `set_weights` allows their absence.
        self.added_in_format_3 = (
            len(remembering) + len(flags) + needs.has_average + len(self.guard) + 2
        )

    def _encoded(self) -> np.ndarray:
        return self.settings.encode(parameter.membership for parameter in self.parameters)

    def _fallback(self, numbers: np.ndarray) -> np.ndarray:
        numbers[self.settings.rows.index(RATE_MULTIPLIER)] /= self.settings.rate_scale or 1
        return numbers.astype(self.dtype)

    def variables(self) -> list[Variable]:
        """All that an update may write to."""
        own = (variable for each in self.parameters for variable in each.variables.values())
        shared = (*self.kept.values(), *self.flags.values(), *self.guard.values())
        measured = (self.history, self.measured_updates)
        return [self.counter, self.applied_rate, *measured, *shared, *own]

    def write_settings(self) -> None:
        numbers = self._encoded()
        backend.assign(self.hyperparameters, numbers.astype(self.dtype))
        self.fallback = self._fallback(numbers)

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
        scalars = (*self.flags.values(), *self.guard.values())
        for variable in (self.counter, self.applied_rate, self.starts, *scalars):
            backend.assign(variable, np.zeros(variable.shape, variable.dtype))
        for parameter in self.parameters:
            parameter.restart()


def set_counter(counter: Variable, batches: int) -> None:
    backend.assign(counter, np.asarray(min(batches, np.iinfo(counter.dtype).max), counter.dtype))


def dtype_for(specs: list[WeightSpec]) -> str:
    """The dtype that an optimizer with these weights computes its scalars in."""
    return "float64" if any(spec.dtype == "float64" for spec in specs) else "float32"
