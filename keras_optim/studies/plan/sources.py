"""Data as the user gives it: arrays, a stream of batches, or a function that returns either."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_optim import checks
from keras_optim.interop import keras_internals
from keras_optim.studies.errors import StudyError, blaming
from keras_optim.studies.plan import data

#: Turns the `x`, `y` and `sample_weight` of a raw batch into a batch for the model.
Preprocess = Callable[..., Any] | None
Batches = Generator[Any, None, None]

#: How far a stream of unknown length is read to find its end.
MOST_COUNTED = 1_000_000
_TF_ENDLESS = -1
_SEEDS_APART = 100_003


def seed_torch(seed: int) -> None:
    """Keras' dropout on PyTorch draws from this generator, and so does a `DataLoader` anywhere."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def seed_everything(seed: int) -> None:
    keras.utils.set_random_seed(seed)
    seed_torch(seed)


def is_tf_data(source: Any) -> bool:
    return hasattr(source, "as_numpy_iterator")


def is_stream(source: Any) -> bool:
    is_array = isinstance(source, tuple | list | Mapping | str) or hasattr(source, "shape")
    is_dataset = isinstance(source, keras.utils.PyDataset)
    return is_dataset or (isinstance(source, Iterable) and not is_array)


class Source:
    """`steps` is the number of batches that make an epoch, if the user gave one."""

    def __init__(self, given: Any, what: str, steps: int | None) -> None:
        if isinstance(given, Iterator):
            raise StudyError(f"`{what}` can be read only once. Give a function that returns it.")
        self.what, self._option = what, "steps_per_epoch" if what == "train" else "validation_steps"
        self.steps = None if steps is None else checks.integer(self._option, steps)
        self.is_function = callable(given) and not is_stream(given)
        self.given = given if self.is_function or is_stream(given) else data.as_arrays(given, what)
        #: The batch size for arrays, or a new one for `tf.data`. None keeps a stream's own.
        self.batch_size: int | None = None

    def open(self, seed: int) -> Any:
        """The data for this seed, as arrays or as a stream."""
        source = self.given
        if self.is_function:
            seed_everything(seed)
            with blaming(f"The function `{self.what}`"):
                source = source(seed) if inspect.signature(source).parameters else source()
            source = source if is_stream(source) else data.as_arrays(source, self.what)
        return source.rebatch(self.batch_size) if self.batch_size and is_tf_data(source) else source

    def length(self) -> int:
        """The batches in an epoch. A stream that doesn't know is read once."""
        if self.steps:
            return self.steps
        if not is_stream(source := self.open(0)):
            return -(-data.row_count(source) // (self.batch_size or 1))
        if (count := _stated_length(source)) is None:
            with blaming(f"Reading `{self.what}`"):
                count = sum(1 for _ in itertools.islice(source, MOST_COUNTED + 1))
            count = _TF_ENDLESS if count > MOST_COUNTED else count
        if count == _TF_ENDLESS:
            raise StudyError(f"`{self.what}` never ends. Limit it with `{self._option}`.")
        return count

    def sample(self, count: int, preprocess: Preprocess = None) -> list[Any]:
        """The first batches under seed 0."""
        seed_everything(0)
        source = self.open(0)
        if isinstance(source, keras.utils.PyDataset):  # Without its hooks, which often reshuffle.
            source = map(source.__getitem__, range(min(source.num_batches or count, count)))
        with blaming(f"Reading `{self.what}`"):
            with contextlib.closing(self._read(source, 0, 0, preprocess)) as batches:
                sample = list(itertools.islice(batches, count))
            if not sample:
                raise StudyError(f"`{self.what}` has no rows.")
            if not all(len(getattr(leaf, "shape", ())) for leaf in data.leaves(sample[0])):
                raise StudyError(f"`{self.what}` must give batches of arrays. Is it batched?")
        return sample

    def passes(self, seed: int, preprocess: Preprocess) -> Iterator[Batches]:
        """One pass over the data after another."""
        source = self.open(seed)
        if is_tf_data(source) and self.what == "train":
            yield from map(_packed, _passes_of_tf_data(_mapped(source, preprocess)))
            return
        for turn in itertools.count():
            if turn and isinstance(source, Iterator):
                source = self.open((seed + turn * _SEEDS_APART) % 2**31)
            yield self._read(source, seed, turn, preprocess)

    def _read(self, source: Any, seed: int, turn: int, preprocess: Preprocess) -> Batches:
        if is_tf_data(source):
            return _packed(_mapped(source, preprocess))
        return _packed(self._raw(source, seed, turn), preprocess)

    def _raw(self, source: Any, seed: int, turn: int) -> Batches:
        is_training = self.what == "train"
        if isinstance(source, keras.utils.PyDataset):
            is_shuffled = is_training and source.num_batches is not None
            reader = keras_internals.reader_of(source, is_shuffled)
            reader.on_epoch_begin()
            try:
                yield from reader.get_numpy_iterator()
            finally:
                reader.on_epoch_end()
        elif is_stream(source):
            yield from source
        else:
            count = data.row_count(source)
            order = data.shuffled(count, seed, turn) if is_training else np.arange(count)
            for rows in itertools.chain(*data.cut(order, self.batch_size or count)):
                yield data.map_arrays(lambda array, rows=rows: array[rows], source)


def _stated_length(source: Any) -> int | None:
    if isinstance(source, keras.utils.PyDataset):
        return _TF_ENDLESS if source.num_batches is None else int(source.num_batches)
    if is_tf_data(source):
        return count if (count := int(source.cardinality())) >= _TF_ENDLESS else None
    with contextlib.suppress(TypeError):
        return len(source)
    return None


def _packed(batches: Iterable[Any], preprocess: Preprocess = None) -> Batches:
    for batch in batches:
        parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        parts = data.map_arrays(_text_as_list, parts) if preprocess else parts
        yield (preprocess or keras.utils.pack_x_y_sample_weight)(*parts)


def _mapped(dataset: Any, preprocess: Preprocess) -> Any:
    parallel = sys.modules["tensorflow"].data.AUTOTUNE
    return dataset.map(preprocess, parallel).prefetch(parallel) if preprocess else dataset


def _passes_of_tf_data(dataset: Any) -> Iterator[Iterator[Any]]:
    """Read all passes from one iterator, since each new one would repeat the augmentation."""
    turn = 0

    def turn_of(pair: tuple[Any, Any]) -> int:
        nonlocal turn
        return (turn := turn + (int(pair[0]) == 0))

    for _, pairs in itertools.groupby(dataset.enumerate().repeat(), turn_of):
        yield (batch for _, batch in pairs)
    yield iter(())  # The data has run dry, which the reader reports.


def _text_as_list(array: Any) -> Any:
    return array.tolist() if isinstance(array, np.ndarray) and array.dtype.kind in "OUS" else array
