"""Getting a source's batches into a loop: from arrays on the device, or from a stream."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_optim.backends.base import Tensor
from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan import data, sources
from keras_optim.studies.run.loops.active import Loop
from keras_optim.studies.run.loops.base import BLOCK, BaseLoop, Block, Steps, to_device, to_numpy

#: How many batches a quick check of the data reads.
SPOT_CHECK = 4


class Chunk(NamedTuple):
    """Steps that are yet to be taken. Each adds its batch's size to `sizes`."""

    train: Callable[[BaseLoop, np.ndarray, Tensor], Steps]
    sizes: list[int]


class Feed(Protocol):
    def first_batch(self) -> Any:
        """The first batch, as tensors."""

    def epochs(self, seed: int, most: Callable[[], int]) -> Iterator[Iterator[Chunk]]:
        """The training steps of each epoch, in chunks of at most `most()`."""

    def first_steps(self) -> Iterator[Chunk]:
        """Single steps without end, on the same batches whenever it is called."""

    def evaluate(self, loop: BaseLoop) -> tuple[dict[str, Tensor], int]:
        """The logs for all of the data, and its number of rows."""

    def spot_check(self, loop: BaseLoop, mismatched: bool = False) -> dict[str, Tensor] | None:
        """The logs for a few batches. `mismatched` gives each row another's target, if any."""


def of(
    source: sources.Source,
    preprocess: sources.Preprocess | None,
    class_weight: Mapping[int, float] | None,
) -> Feed:
    opened = source.open(0)
    if preprocess or source.steps or sources.is_stream(opened) or data.has_text(opened):
        return StreamFeed(source, preprocess, class_weight)
    return ArrayFeed(source, class_weight)


def _mismatched(batch: Any) -> Any:
    x, *targets = keras.utils.unpack_x_y_sample_weight(batch)
    if targets[0] is None or any(hasattr(each, "row_splits") for each in data.leaves(targets)):
        return None
    rolled = data.map_arrays(lambda leaf: np.roll(to_numpy(leaf), 1, axis=0), targets)
    return keras.utils.pack_x_y_sample_weight(x, *data.map_arrays(Loop.convert, rolled))


def _padded(batches: np.ndarray, length: int) -> np.ndarray:
    if len(batches) == length:
        return batches
    padded = np.zeros((length, *batches.shape[1:]), batches.dtype)
    padded[: len(batches)] = batches
    return padded


class ArrayFeed:
    def __init__(self, source: sources.Source, class_weight: Mapping[int, float] | None) -> None:
        self._source = source
        self._class_weight = class_weight
        self._loaded: dict[int, Any] = {}

    def _data(self, seed: int = 0) -> Any:
        seed = seed if self._source.is_function else 0
        if seed not in self._loaded:
            self._loaded.clear()
            arrays = data.with_class_weights(self._source.open(seed), self._class_weight)
            self._loaded[seed] = to_device(arrays)
        return self._loaded[seed]

    def _blocks(self, tensors: Any, order: np.ndarray, most: Callable[[], int]) -> Iterator[Block]:
        for matrix in data.cut(order, self._source.batch_size or len(order)):
            start, length = 0, min(len(matrix), BLOCK)
            while start < len(matrix):
                batches = matrix[start : start + min(most(), length)]
                yield Block(tensors, _padded(batches, length), len(batches))
                start += len(batches)

    def first_batch(self) -> Any:
        return data.map_arrays(lambda tensor: tensor[: self._source.batch_size], self._data())

    def _epoch(self, seed: int, epoch: int, most: Callable[[], int]) -> Iterator[Chunk]:
        def train(block: Block, loop: BaseLoop, observed: np.ndarray, rates: Tensor) -> Steps:
            return loop.train_block(block, observed[: len(block.matrix)], rates)

        tensors = self._data(seed)
        for block in self._blocks(
            tensors, data.shuffled(data.row_count(tensors), seed, epoch), most
        ):
            yield Chunk(functools.partial(train, block), [block.matrix.shape[1]] * block.steps)

    def epochs(self, seed: int, most: Callable[[], int]) -> Iterator[Iterator[Chunk]]:
        return (self._epoch(seed, epoch, most) for epoch in itertools.count())

    def first_steps(self) -> Iterator[Chunk]:
        return itertools.chain.from_iterable(self.epochs(0, lambda: 1))

    def evaluate(self, loop: BaseLoop) -> tuple[dict[str, Tensor], int]:
        rows = np.arange(data.row_count(self._data()), dtype="int32")
        return loop.test_blocks(self._blocks(self._data(), rows, lambda: BLOCK)), len(rows)

    @functools.cached_property
    def _mismatched_data(self) -> Any:
        x, *targets = keras.utils.unpack_x_y_sample_weight(self._data())
        order = data.shuffled(data.row_count(x), 0, 1)
        targets = data.map_arrays(lambda tensor: keras.ops.take(tensor, order, axis=0), targets)
        return None if targets[0] is None else keras.utils.pack_x_y_sample_weight(x, *targets)

    def spot_check(self, loop: BaseLoop, mismatched: bool = False) -> dict[str, Tensor] | None:
        if (tensors := self._mismatched_data if mismatched else self._data()) is None:
            return None
        order = data.shuffled(data.row_count(tensors), 0, 0)
        return loop.test_blocks([next(self._blocks(tensors, order, lambda: SPOT_CHECK))])


def _one_ahead(batches: Iterator[Any]) -> sources.Batches:
    """Loads the next batch during a step, as `fit` does on TensorFlow, where a step blocks."""
    with concurrent.futures.ThreadPoolExecutor(1) as loader:
        coming = loader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = loader.submit(next, batches, None)
            yield batch


class StreamFeed:
    def __init__(
        self,
        source: sources.Source,
        preprocess: sources.Preprocess | None,
        class_weight: Mapping[int, float] | None,
    ) -> None:
        self._source = source
        self._preprocess = preprocess
        self._class_weight = class_weight
        self._sample = list(map(self._converted, source.sample(SPOT_CHECK, preprocess)))
        is_native = sources.is_tf_data(source.open(0))
        self._loads_ahead = keras.config.backend() == "tensorflow" and not is_native

    def _converted(self, batch: Any) -> Any:
        return data.map_arrays(Loop.convert, data.with_class_weights(batch, self._class_weight))

    def _ready(self, batches: Iterable[Any]) -> Iterator[Any]:
        converted = map(self._converted, batches)
        return _one_ahead(converted) if self._loads_ahead else converted

    def first_batch(self) -> Any:
        return self._sample[0]

    @staticmethod
    def _chunks(batches: Iterator[Any], most: Callable[[], int]) -> Iterator[Chunk]:
        def train(first: Any, sizes: list[int], loop: BaseLoop, *rest: Any) -> Steps:
            chunk = itertools.chain([first], itertools.islice(batches, most() - 1))
            return loop.train_batches(_counted(chunk, sizes), *rest)

        for first in batches:
            sizes: list[int] = []
            yield Chunk(functools.partial(train, first, sizes), sizes)

    def epochs(self, seed: int, most: Callable[[], int]) -> Iterator[Iterator[Chunk]]:
        sources.seed_everything(seed)
        passes = map(self._not_empty, self._source.passes(seed, self._preprocess))
        if steps := self._source.steps:
            endless = itertools.chain.from_iterable(passes)
            passes = (itertools.islice(endless, steps) for _ in itertools.count())  # type: ignore[assignment]
        for batches in passes:
            yield self._chunks(self._ready(batches), most)

    def _not_empty(self, batches: sources.Batches) -> Iterator[Any]:
        with contextlib.closing(batches):
            if (first := next(batches, None)) is None:
                raise StudyError(f"`{self._source.what}` gave no batches when it was read again.")
            yield first
            yield from batches

    def first_steps(self) -> Iterator[Chunk]:
        return self._chunks(itertools.cycle(self._sample), lambda: 1)

    def evaluate(self, loop: BaseLoop) -> tuple[dict[str, Tensor], int]:
        sizes: list[int] = []
        batches = self._not_empty(next(self._source.passes(0, self._preprocess)))
        logs = loop.test_batches(
            _counted(self._ready(itertools.islice(batches, self._source.steps)), sizes)
        )
        return logs, sum(sizes)

    def spot_check(self, loop: BaseLoop, mismatched: bool = False) -> dict[str, Tensor] | None:
        batches = list(map(_mismatched, self._sample)) if mismatched else self._sample
        return None if batches[0] is None else loop.test_batches(batches)


def _counted(batches: Iterable[Any], sizes: list[int]) -> Iterator[Any]:
    for batch in batches:
        sizes.append(data.row_count(batch))
        yield batch
