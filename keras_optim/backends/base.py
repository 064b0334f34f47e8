"""The interface between the shared step and a backend."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras

Tensor = Any
Variable = Any
Scalars = dict[str, Any]


class Rows(NamedTuple):
    """A sparse gradient: distinct indices along the first axis, and one slice for each."""

    indices: Tensor
    values: Tensor


class Kernel(NamedTuple):
    """A rule in the terms of a fused kernel. A backend that lacks the kernel runs the rule."""

    name: str
    arguments: Scalars


class Recipe(Protocol):
    """The pure function from one weight's values and gradient to its next values."""

    dtype: str
    compensated: bool
    elementwise: bool
    alters_gradient: bool
    shrinks: bool
    cache: dict[str, Any]

    def expects_decay(self) -> bool: ...

    def gradient(self, gradient: Tensor, weight: Tensor, scalars: Scalars) -> Tensor: ...

    def advance(
        self, values: dict[str, Tensor], gradient: Tensor, scalars: Scalars
    ) -> dict[str, Tensor]: ...


@dataclass
class Job:
    """Dense updates of weights that share a recipe.

    Each member of `variables` maps "weight" and the slot names to one weight's variables.
    """

    recipe: Recipe
    variables: list[dict[str, Variable]]
    gradients: list[Tensor]
    scalars: Scalars
    kernel: Callable[[], Kernel | None]
    fused: bool


class Backend(ABC):
    """Defaults suit a backend whose compiler does the fusing; the others override them."""

    #: Whether fused kernels derive `1 − β` from a `β` in the weight's precision.
    kernels_round_decay_rates = False

    # Arithmetic

    @abstractmethod
    def call(self, function: str, *arguments: Any) -> Tensor:
        """Apply the elementwise function that NumPy has under this name."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    def dtype_of(self, tensor: Tensor) -> str:
        return keras.backend.standardize_dtype(tensor.dtype)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        """Cast down in a way that no compiler cancels against a later cast up."""
        return self.cast(tensor, dtype)

    def divide(self, tensor: Tensor, scalar: Tensor) -> Tensor:
        # XLA would store a quotient that is used twice, where it recomputes a product.
        return tensor * (1 / scalar)

    def average(self, old: Tensor, new: Tensor, decay: Any) -> Tensor:
        return decay.keep * old + decay.complement * (new - decay.drop * old)

    @abstractmethod
    def squared_norms(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        """A vector with each tensor's sum of squares."""

    @abstractmethod
    def choose(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor: ...

    def scalar(self, tensor: Tensor) -> Tensor:
        """A 0-d tensor in the form that is cheapest to compute with, without waiting for it."""
        return tensor

    def total(self, vector: Tensor) -> Tensor:
        return vector.sum()

    def vector(self, numbers: list[float], dtype: str) -> Tensor:
        with self.scalar_scope():
            return keras.ops.convert_to_tensor(numbers, dtype)

    def unstack(self, vector: Tensor) -> list[Tensor]:
        return list(vector)

    def cast_scalars(self, scalars: Scalars, dtype: str) -> Scalars:
        return keras.tree.map_structure(lambda scalar: self.cast(scalar, dtype), scalars)

    # Variables

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def add(self, variable: Variable, amount: Tensor) -> None:
        self.write(variable, self.read(variable) + amount)

    def clear(self, variable: Variable) -> None:
        self.write(variable, self.call("zeros_like", self.read(variable)))

    def read_all(self, variables: Mapping[str, Variable]) -> dict[str, Tensor]:
        return {name: self.read(variable) for name, variable in variables.items()}

    def write_all(self, variables: Mapping[str, Variable], values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.write(variables[name], value)

    @abstractmethod
    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def write_rows(self, variable: Variable, rows: Rows) -> None: ...

    @abstractmethod
    def when(
        self, condition: Tensor, action: Callable[[], None], variables: Iterable[Variable]
    ) -> None:
        """Run `action`, which touches only `variables`, if `condition` holds."""

    def beside(self, weight: Variable) -> contextlib.AbstractContextManager[Any]:
        """A scope that creates variables on the device of `weight`."""
        return contextlib.nullcontext()

    def scalar_scope(self) -> contextlib.AbstractContextManager[Any]:
        """A scope for counters, hyperparameters and schedules."""
        return contextlib.nullcontext()

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """A scope that steps out of any trace."""
        return contextlib.nullcontext()

    def device_of(self, weight: Variable) -> str:
        """A label shared by weights that one kernel call may update together."""
        return ""

    def is_lent(self, variable: Variable) -> bool:
        """Whether a running `fit` holds the value, so that the variable can't be used."""
        return False

    # The step

    def entry_point(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the method through which every step passes."""
        return method

    @abstractmethod
    def is_tracing(self, counter: Variable) -> bool:
        """Whether this step is being frozen into a program that won't notice later changes."""

    @abstractmethod
    def is_sparse(self, gradient: Any) -> bool: ...

    @abstractmethod
    def standardize(self, gradients: list[Any], weights: list[Variable]) -> list[Tensor | Rows]:
        """Turn each gradient into a dense tensor or `Rows`, with duplicate rows summed."""

    @abstractmethod
    def densify(self, rows: Rows, weight: Variable) -> Tensor: ...

    def on_replicas(
        self,
        step: Callable[[list[Any]], None],
        gradients: list[Any],
        weights: list[Variable],
        counter: Variable,
        skip_overflow: bool,
    ) -> None:
        """Sum the gradients over replicas, then call `step` once for each copy of the state."""
        step(gradients)

    def fuse(self, function: Callable[..., Any], cache: dict[str, Any]) -> Callable[..., Any]:
        """A pure part of the step, in the form that runs best. `cache` lives as long as it does."""
        return function

    def over_list(self, function: Callable[..., Any], cache: dict[str, Any]) -> Callable[..., Any]:
        """Like `fuse`, for a function that maps its first argument, a list, member by member."""
        return function

    def update(self, job: Job) -> None:
        for variables, gradient in zip(job.variables, job.gradients, strict=True):
            values = job.recipe.advance(self.read_all(variables), gradient, job.scalars)
            self.write_all(variables, values)

    # Observing

    @abstractmethod
    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        """Make a function that reads `variables`, and writes none, cheap to call many times."""

    def copy(self, tensor: Tensor) -> Tensor:
        """A tensor that later steps neither change nor free."""
        return keras.ops.copy(tensor)

    @abstractmethod
    def watch(self, model: keras.Model, variables: Sequence[Variable]) -> Callable[[], list[float]]:
        """A cheap reader of scalar metric and optimizer variables, for use during `fit`."""

    @abstractmethod
    def is_chief(self, model: keras.Model) -> bool:
        """Whether this is the one process of a distributed job that should write."""

    @abstractmethod
    def device_name(self) -> str: ...
