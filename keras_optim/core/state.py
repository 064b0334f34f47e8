"""The variables that a built optimizer holds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.core.recipe import LOW_PRECISION, Recipe, working_dtype

if TYPE_CHECKING:
    from keras_optim.core.optimizer import Optimizer

TRAINABLE_DTYPES = (*LOW_PRECISION, "float32", "float64")


def path_of(weight: Variable) -> str:
    return getattr(weight, "path", None) or weight.name


def filled(value: Any) -> Callable[..., Any]:
    """An initializer. Keras' `Constant` would round a float64 value to float32."""

    def initialize(shape: Any, dtype: str) -> Any:
        return keras.ops.full(
            shape, keras.ops.convert_to_tensor(np.asarray(value, dtype), dtype), dtype
        )

    return initialize if value else keras.initializers.Zeros()


class Parameter:
    """A weight with everything that the optimizer keeps for it."""

    def __init__(self, optimizer: "Optimizer", weight: Variable, index: int, decays: bool) -> None:
        self.weight = weight
        self.index = index
        self.decays = decays
        self.dtype = backend.dtype_of(weight)
        self.device = backend.device_of(weight)
        #: Float8 layers use gradients to carry new values for their scales.
        self.is_overwritten = getattr(weight, "overwrite_with_gradient", False)
        #: Whether its latest gradient was sparse, which is what `lazy` goes by.
        self.is_sparse = False
        #: All of the state, by its name in a checkpoint.
        self.saved: dict[str, Variable] = {}

        def add(name: str, value: float = 0.0, dtype: str = working_dtype(self.dtype)) -> Variable:
            with backend.beside(weight):
                self.saved[name] = optimizer.add_variable(
                    tuple(weight.shape),
                    filled(value),
                    dtype,
                    layout=getattr(weight, "_layout", None),
                    name=f"{path_of(weight).replace('/', '_').replace(':', '_')}_{name}",
                )
            return self.saved[name]

        def compensated(holder: Variable, name: str) -> dict[str, Variable]:
            if self.dtype in LOW_PRECISION and not self.is_overwritten:
                return {"weight": holder, "compensation": add(name)}
            return {"weight": holder}

        initial = {} if self.is_overwritten else optimizer.initial_slots()
        self.slots = {name: add(name, value) for name, value in initial.items()}
        #: The weight as `widen` takes it.
        self.value = compensated(weight, "compensation")
        self.variables = {**self.value, **self.slots}
        self.gradient_sum = add("gradient_sum") if optimizer.gradient_accumulation_steps else None
        # The average has the weight's dtype, because `SwapEMAWeights` exchanges the two.
        self.average = (
            compensated(add("average", dtype=self.dtype), "average_compensation")
            if optimizer.use_ema
            else {}
        )


class Group:
    """Parameters that share a recipe and a device, and where they stand in a selection."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.positions: list[int] = []
        self.variables: list[dict[str, Variable]] = []


class Selection:
    """The parameters that one update touches, sorted once for what each needs."""

    def __init__(self, parameters: list[Parameter], recipes: dict[Any, Recipe]) -> None:
        self.parameters = parameters
        self.weights = [parameter.weight for parameter in parameters]
        self.has_overwritten = any(parameter.is_overwritten for parameter in parameters)
        groups: dict[Any, Group] = {}
        for position, parameter in enumerate(parameters):
            key = (parameter.dtype, parameter.decays, parameter.device)
            if key not in groups:
                groups[key] = Group(recipes[key])
            groups[key].positions.append(position)
            groups[key].variables.append(parameter.variables)
        self.groups = list(groups.values())


class State:
    """Held in one plain object, which neither Keras nor TensorFlow walks and wraps."""

    def __init__(self, optimizer: "Optimizer", weights: list[Variable], decays: list[bool]) -> None:
        self.dtype = "float64" if "float64" in map(backend.dtype_of, weights) else "float32"
        self.slot_names = tuple(optimizer.initial_slots())
        self.is_traced = False

        def add(name: str, value: Any, shape: tuple[int, ...] = ()) -> Variable:
            with backend.scalar_scope():
                return optimizer.add_variable(
                    shape, filled(value), self.dtype, aggregation="only_first_replica", name=name
                )

        numbers = optimizer._settings.encode()
        self.hyperparameters = add("hyperparameters", numbers, (len(numbers),))
        self.applied_rate = add("applied_learning_rate", 0.0)
        self.carried = {
            name: add(name, value) for name, value in optimizer.initial_scalars().items()
        }
        #: Under accumulation, a 1 for each weight that has had a gradient since the last update.
        self.received = (
            add("received", 0.0, (len(weights),)) if optimizer.gradient_accumulation_steps else None
        )
        self.parameters = [
            Parameter(optimizer, weight, index, decays[index])
            for index, weight in enumerate(weights)
        ]
        self.plan(optimizer)

    def plan(self, optimizer: "Optimizer") -> None:
        """Derive the recipes from the optimizer's current options."""
        keys = {(p.dtype, p.decays, p.device) for p in self.parameters}
        self.recipes = {key: Recipe(optimizer, key[0], key[1]) for key in keys}
        self.cache: dict[str, Any] = {}
        self.everything = Selection(self.parameters, self.recipes)

    def select(self, parameters: list[Parameter]) -> Selection:
        return Selection(parameters, self.recipes)

    def recipe(self, parameter: Parameter) -> Recipe:
        return self.recipes[parameter.dtype, parameter.decays, parameter.device]

    def scalars(self) -> dict[str, Variable]:
        """The state that belongs to no weight, other than options, by its name in a checkpoint."""
        return {"applied_learning_rate": self.applied_rate, **self.carried}


def check_trainable(weights: list[Variable]) -> None:
    for weight in weights:
        dtype = backend.dtype_of(weight)
        if dtype not in TRAINABLE_DTYPES:
            raise ValueError(
                f"Weight '{path_of(weight)}' has dtype {dtype}, but only "
                f"{', '.join(TRAINABLE_DTYPES)} can be trained. "
                "Store a complex weight as its real and imaginary parts."
            )
