"""Getting a source's batches into a loop: from arrays on the device, or from a stream."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan import data, sources
from keras_optim.studies.run.loops.active import Loop
from keras_optim.studies.run.loops.base import BLOCK, Block, Chunk

#: How many batches a quick check of the data reads.
SPOT_CHECK = 4
ClassWeight = Mapping[int, float] | None


def of(source: sources.Source, preprocess: sources.Preprocess, weights: ClassWeight) -> "Feed":
    opened = source.open(0)
    if preprocess or source.steps or sources.is_stream(opened) or data.has_text(opened):
        return StreamFeed(source, preprocess, weights)
    return ArrayFeed(source, weights)


def _mismatched(batch: Any, reorder: Callable[[Any], Any]) -> Any:
    """The batch with its targets in another order, or None if it has none that can be reordered."""
    x, *targets = keras.utils.unpack_x_y_sample_weight(batch)
    if targets[0] is None or any(hasattr(each, "row_splits") for each in data.leaves(targets)):
        return None
    return keras.utils.pack_x_y_sample_weight(x, *data.map_arrays(reorder, targets))


class ArrayFeed:
    def __init__(self, source: sources.Source, class_weight: ClassWeight) -> None:
        self._source, self._class_weight = source, class_weight
        self._loaded: dict[int, Any] = {}

    def _data(self, seed: int = 0) -> Any:
        seed = seed if self._source.is_function else 0
        if seed not in self._loaded:
            self._loaded.clear()
            arrays = data.with_class_weights(self._source.open(seed), self._class_weight)
            self._loaded[seed] = data.map_arrays(keras.ops.convert_to_tensor, arrays)
        return self._loaded[seed]

    def _blocks(self, tensors: Any, order: np.ndarray, most: Callable[[], int]) -> Iterator[Block]:
        for matrix in data.cut(order, self._source.batch_size or len(order)):
            start, length = 0, min(len(matrix), BLOCK)
            while len(batches := matrix[start : start + min(most(), length)]):
                padded = np.resize(batches, (length, matrix.shape[1]))
                yield Block(tensors, padded, np.array(len(batches), "int32"))
                start += len(batches)

    def first_batch(self) -> Any:
        return data.map_arrays(lambda tensor: tensor[: self._source.batch_size], self._data())

    def epochs(self, seed: int, most: Callable[[], int]) -> Iterator[Iterator[Chunk]]:
        """The training steps of each epoch, in chunks of at most `most()`."""
        for epoch in itertools.count():
            order = data.shuffled(data.row_count(self._data(seed)), seed, epoch)
            yield self._blocks(self._data(seed), order, most)

    def first_steps(self) -> Iterator[Chunk]:
        """Single steps without end, on the same batches whenever it is called."""
        return itertools.chain.from_iterable(self.epochs(0, lambda: 1))

    def everything(self) -> Iterable[Any]:
        rows = np.arange(data.row_count(self._data()), dtype="int32")
        return self._blocks(self._data(), rows, lambda: BLOCK)

    def sample(self, mismatched: bool) -> list[Any]:
        """A few batches. `mismatched` shuffles the targets, and gives [] if there are none."""
        rows = data.row_count(tensors := self._data())
        if mismatched:
            order = data.shuffled(rows, 0, 1)
            tensors = _mismatched(tensors, lambda each: keras.ops.take(each, order, axis=0))
        blocks = self._blocks(tensors, data.shuffled(rows, 0, 0), lambda: SPOT_CHECK)
        return [] if tensors is None else [next(blocks)]


def _one_ahead(batches: Iterator[Any]) -> sources.Batches:
    """Loads the next batch during a step, as `fit` does on TensorFlow, where a step blocks."""
    with concurrent.futures.ThreadPoolExecutor(1) as loader:
        coming = loader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = loader.submit(next, batches, None)
            yield batch


class StreamFeed:
    """It has the methods of `ArrayFeed`, and gives single batches where that gives blocks."""

    def __init__(
        self, source: sources.Source, preprocess: sources.Preprocess, class_weight: ClassWeight
    ) -> None:
        self._source, self._preprocess, self._class_weight = source, preprocess, class_weight
        self._sample = list(map(self._converted, source.sample(SPOT_CHECK, preprocess)))
        is_native = sources.is_tf_data(source.open(0))
        self._loads_ahead = keras.config.backend() == "tensorflow" and not is_native

    def _converted(self, batch: Any) -> Any:
        return data.map_arrays(Loop.convert, data.with_class_weights(batch, self._class_weight))

    def _ready(self, batches: Iterable[Any]) -> Iterator[Any]:
        converted = map(self._converted, batches)
        return _one_ahead(converted) if self._loads_ahead else converted

    def _passes(self, seed: int) -> Iterator[Iterator[Any]]:
        def not_empty(batches: sources.Batches) -> Iterator[Any]:
            with contextlib.closing(batches):
                if (first := next(batches, None)) is None:
                    raise StudyError(f"`{self._source.what}` gave no batches when read again.")
                yield first
                yield from batches

        return map(not_empty, self._source.passes(seed, self._preprocess))

    def first_batch(self) -> Any:
        return self._sample[0]

    def epochs(self, seed: int, most: Callable[[], int]) -> Iterator[Iterator[Chunk]]:
        sources.seed_everything(seed)
        passes = self._passes(seed)
        if steps := self._source.steps:
            endless = itertools.chain.from_iterable(passes)
            passes = (itertools.islice(endless, steps) for _ in itertools.count())
        for batches in map(self._ready, passes):
            yield (itertools.chain([x], itertools.islice(batches, most() - 1)) for x in batches)

    def first_steps(self) -> Iterator[Chunk]:
        return ([batch] for batch in itertools.cycle(self._sample))

    def everything(self) -> Iterable[Any]:
        return self._ready(itertools.islice(next(self._passes(0)), self._source.steps))

    def sample(self, mismatched: bool) -> list[Any]:
        def rolled(leaf: Any) -> Any:
            return Loop.convert(np.roll(data.to_numpy(leaf), 1, axis=0))

        batches = (_mismatched(each, rolled) if mismatched else each for each in self._sample)
        return [batch for batch in batches if batch is not None]


Feed = ArrayFeed | StreamFeed
