"""Runs a model's own training and test steps, and sets the rate and measures around each."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable
from keras_optim.interop import keras_internals
from keras_optim.interop.inspection import Inspector
from keras_optim.studies.plan import data
from keras_optim.studies.plan.problem import Problem

#: The most steps in one call. `rates` has this length, with update `u` at `u % BLOCK`.
BLOCK = 256


class Block(NamedTuple):
    """Several batches: row `i` of `matrix` holds the indices into `data` of batch `i`.

    Only the first `steps` rows count, so that one compiled program serves any number of batches.
    """

    data: Any
    matrix: np.ndarray
    steps: np.ndarray


#: Batches to take steps on: a block of them, or those of a stream.
Chunk = Block | Iterable[Any]


class Steps(NamedTuple):
    """The results of some training steps."""

    #: A row for each: the batch's loss, the optimizer's count of batches, and metrics' variables.
    results: np.ndarray
    #: The inspector's reading after each step that was observed.
    readings: Any
    batch_sizes: list[int]


class BaseLoop(ABC):
    """Compiled training and test steps. Training metrics are returned only for callbacks."""

    #: The model's own steps. Each takes a batch, updates the variables, and returns the logs.
    train_step: Callable[..., dict[str, Tensor]]
    test_step: Callable[..., dict[str, Tensor]]
    #: Picks rows of a tensor.
    take: Any = operator.getitem

    def __init__(self, model: keras.Model, problem: Problem) -> None:
        self.model = model
        [self.optimizer] = keras_internals.unwrap(model.optimizer)
        self.inspector = Inspector.of(self.optimizer)
        if self.inspector.engine:
            self.inspector.engine.add_watcher()
        self.rate = keras_internals.rate_source(self.optimizer)
        self.tallied = list(model.metrics_variables) if problem.callbacks else []
        self.width = 2 + sum(int(np.prod(variable.shape)) for variable in self.tallied)

        #: The variables in the order in which Keras' stateless steps take them.
        self.groups = [model.trainable_variables, model.non_trainable_variables]
        self.groups += [model.optimizer.variables, model.metrics_variables]
        self.variables = list({id(each): each for group in self.groups for each in group}.values())
        # Testing writes only metrics and random seeds, so the weights need not be copied.
        seeds = [x for x in model.non_trainable_variables if "int" in x.dtype and len(x.shape) < 2]
        in_testing = [*seeds, *model.metrics_variables]
        self._train_batch = self.compile(self.step, self.variables)
        self._train_block = self.compile(self._train_steps, self.variables)
        self._test_batch = self.compile(lambda batch: self.test_step(batch), in_testing)
        self._test_block = self.compile(self._test_steps, in_testing)
        self._reset_metrics = self.compile(model.reset_metrics, in_testing)
        self._starts = self.compile(self.inspector.starts, [])
        self._read = self.compile(self._after, [])

    @staticmethod
    @abstractmethod
    def convert(leaf: Any) -> Any:
        """An array of a streamed batch, in the form that the steps take."""

    @abstractmethod
    def compile(self, function: Callable[..., Any], written: list[Variable]) -> Callable[..., Any]:
        """A fast form of a function, which may write only these variables."""

    def repeat(self, count: Tensor, step: Callable[[Tensor, Any], Any], carried: Any) -> Any:
        """A compiled loop of `carried = step(index, carried)`. It may start from None."""
        raise NotImplementedError

    def slot(self, counter: Tensor) -> Tensor:
        return counter // self.inspector.batches_per_update % BLOCK

    def step(self, batch: Any, rates: Tensor) -> Any:
        """Train on one batch, and return its row of `Steps.results`."""
        counter = self.inspector.counter
        self.rate.assign(self.take(rates, self.slot(counter.value)))
        self.model.reset_metrics()
        parts = [ops.mean(self.train_step(batch)["loss"]), counter, *self.tallied]
        return ops.concatenate([ops.reshape(ops.cast(part, "float32"), [-1]) for part in parts])

    def to_table(self, rows: list[Any]) -> np.ndarray:
        return np.array(list(map(data.to_numpy, rows)))

    def _batch(self, block: Block, index: Tensor) -> Any:
        rows = self.take(block.matrix, index)
        return data.map_arrays(lambda tensor: self.take(tensor, rows), block.data)

    def _after(self, starts: Any) -> Tensor:
        return self.inspector.read(starts, self.rate.value)

    def _train_steps(self, block: Block, observed: Tensor, rates: Tensor) -> Tensor:
        nothing = ops.zeros(self.inspector.width, "float32")

        def step(index: Tensor, table: Tensor) -> Tensor:
            starts, result = self.inspector.starts(), self.step(self._batch(block, index), rates)
            is_observed = self.take(observed, index)
            reading = backend.choose(is_observed, lambda: self._after(starts), lambda: nothing)
            row = ops.expand_dims(ops.concatenate([result, reading]), 0)
            return ops.scatter_update(table, ops.reshape(index, (1, 1)), row)

        table = ops.zeros((ops.shape(observed)[0], self.width + self.inspector.width), "float32")
        return self.repeat(block.steps, step, table)

    def _test_steps(self, block: Block) -> dict[str, Tensor]:
        return self.repeat(block.steps, lambda i, _: self.test_step(self._batch(block, i)), None)

    def train(self, chunk: Chunk, observed: np.ndarray, rates: Tensor) -> Steps:
        """`observed` says for each step whether the inspector takes a reading after it."""
        if isinstance(chunk, Block):
            table = np.asarray(self._train_block(chunk, observed[: len(chunk.matrix)], rates))
            results, vectors = np.hsplit(table[: chunk.steps], [self.width])
            return Steps(results, vectors, [chunk.matrix.shape[1]] * len(results))
        rows, readings, sizes = [], {}, []
        for index, batch in enumerate(chunk):
            starts = self._starts() if observed[index] else None
            rows.append(self._train_batch(batch, rates))
            sizes.append(data.row_count(batch))
            if observed[index]:
                readings[index] = self._read(starts)
        # Only now is anything read from the device.
        return Steps(self.to_table(rows), {i: data.to_numpy(x) for i, x in readings.items()}, sizes)

    def test(self, items: Iterable[Any]) -> tuple[dict[str, Tensor], int]:
        """What `model.evaluate` returns for these blocks or batches, and their number of rows."""
        self._reset_metrics()
        logs, rows = {}, 0
        for item in items:
            is_block = isinstance(item, Block)
            logs = (self._test_block if is_block else self._test_batch)(item)
            rows += item.matrix[: item.steps].size if is_block else data.row_count(item)
        return logs, rows
