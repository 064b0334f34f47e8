"""A model's own training and test steps, with the study's rate and measurements around them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.base import Tensor
from keras_optim.interop import keras_internals
from keras_optim.interop.inspection import Inspector
from keras_optim.studies.plan import data
from keras_optim.studies.plan.problem import Problem

#: The most steps in one call. `rates` has this length, with update `u` at `u % BLOCK`.
BLOCK = 256


class Block(NamedTuple):
    """Several batches: each of the first `steps` rows of `matrix` lists one batch's rows of `data`.

    The matrix is padded, so that one compiled program serves any number of them.
    """

    data: Any
    matrix: np.ndarray
    steps: int


class Steps(NamedTuple):
    """The results of some steps, with a row for each."""

    #: The batch's own loss, the optimizer's count of batches, and any metrics' variables.
    results: np.ndarray
    #: The inspector's vector, where the step was observed.
    seen: np.ndarray


def to_device(arrays: Any) -> Any:
    return data.map_arrays(keras.ops.convert_to_tensor, arrays)


def to_numpy(leaf: Any) -> np.ndarray:
    """A leaf of a streamed batch, from whichever framework made it."""
    if hasattr(leaf, "row_splits"):
        raise ValueError("A `RaggedTensor` needs the TensorFlow backend. Pad each batch instead.")
    leaf = leaf.detach().cpu() if hasattr(leaf, "detach") else leaf
    array = leaf.toarray() if hasattr(leaf, "toarray") else np.asarray(leaf)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype == "float64" else array


class BaseLoop(ABC):
    """For a problem with callbacks, each step also returns its metrics' variables."""

    def __init__(self, model: keras.Model, problem: Problem) -> None:
        self.model = model
        [self.optimizer] = keras_internals.unwrap(model.optimizer)
        self.inspector = Inspector.of(self.optimizer)
        if self.inspector.engine:
            self.inspector.engine.add_watcher()
        self.rate = keras_internals.rate_source(self.optimizer)
        self.counter = self.inspector.counter
        self.tallied = list(model.metrics_variables) if problem.callbacks else []
        self.width = 2 + sum(int(np.prod(variable.shape)) for variable in self.tallied)

    def slot(self, counter: Tensor) -> Tensor:
        return counter // self.inspector.batches_per_update % BLOCK

    @staticmethod
    @abstractmethod
    def convert(leaf: Any) -> Any:
        """A leaf of a streamed batch, as the steps take it."""

    @abstractmethod
    def train_block(self, block: Block, observed: np.ndarray, rates: Tensor) -> Steps:
        """`observed` has a flag for each row of the matrix."""

    @abstractmethod
    def train_batches(self, batches: Iterable[Any], observed: np.ndarray, rates: Tensor) -> Steps:
        """There is at least one batch, and a flag for each."""

    @abstractmethod
    def test_blocks(self, blocks: Iterable[Block]) -> dict[str, Tensor]:
        """What `model.evaluate` returns for these batches."""

    @abstractmethod
    def test_batches(self, batches: Iterable[Any]) -> dict[str, Tensor]:
        """What `model.evaluate` returns for these batches of a stream."""

    def reseed(self, seed: int) -> None:  # noqa: B027
        """Restart any random state that lives outside the model's variables."""

    def gathered(self, results: list[Any], seen: dict[int, Any]) -> Steps:
        table = np.zeros((len(results), self.inspector.width), "float32")
        for index, vector in seen.items():
            table[index] = to_numpy(vector)
        return Steps(np.array([to_numpy(each) for each in results]), table)
