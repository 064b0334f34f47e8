"""Many of a model's own training steps in one call, on data that stays on the device."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.base import Tensor, Variable


class RateControl(NamedTuple):
    """Before each step, the loop sets `variable` to `rates[counter // batches_per_update]`."""

    variable: Variable
    counter: Variable
    batches_per_update: int


def build(model: keras.Model, batch: Any) -> None:
    """Create the weights, metrics and optimizer state as `fit` would, without running a step."""
    model._symbolic_build(data_batch=to_device(batch))


def wiring(function: keras.Function) -> list[Any]:
    """Each call in a functional model, with the tensors that it takes as numbers."""
    numbers = {id(tensor): number for number, tensor in enumerate(function.inputs)}

    def numbered(value: Any) -> Any:
        is_tensor = isinstance(value, keras.KerasTensor)
        return f"tensor {numbers.setdefault(id(value), len(numbers))}" if is_tensor else value

    calls = [
        [node.operation, node.arguments.args, node.arguments.kwargs, node.outputs]
        for _, nodes in sorted(function._nodes_by_depth.items(), reverse=True)
        for node in nodes
    ]
    return keras.tree.map_structure(numbered, [calls, function.outputs])


def to_device(data: Any) -> Any:
    return keras.tree.map_structure(
        lambda array: None if array is None else keras.ops.convert_to_tensor(array), data
    )


def take(data: Any, rows: Tensor, gather: Any) -> Any:
    return keras.tree.map_structure(lambda t: None if t is None else gather(t, rows), data)


class BaseLoop(ABC):
    """`batches` is a matrix of row numbers, one line for each batch."""

    def __init__(self, model: keras.Model, control: RateControl) -> None:
        self.model = model
        self.control = control

    @abstractmethod
    def train(self, data: Any, batches: np.ndarray, span: range, rates: Tensor) -> np.ndarray:
        """Run `train_step` on the batches in `span`, and return each one's own loss."""

    @abstractmethod
    def test(self, data: Any, batches: np.ndarray) -> dict[str, Any]:
        """Run `test_step` on every batch, adding to the metrics, and return the last logs."""

    def evaluate(self, data: Any, matrices: list[np.ndarray]) -> dict[str, Any]:
        """What `model.evaluate` returns for these batches."""
        self.model.reset_metrics()
        for batches in matrices:
            logs = self.test(data, batches)
        if "loss" not in logs:
            raise ValueError(f"The logs of `test_step` must hold 'loss', but hold {list(logs)}.")
        return {name: keras.ops.convert_to_numpy(value)[()] for name, value in logs.items()}

    def reseed(self, seed: int) -> None:  # noqa: B027
        """Restart any random state that lives outside the model's variables."""
