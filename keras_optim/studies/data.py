"""A problem's data as arrays, so that the study alone decides what is in each batch."""

import hashlib
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_optim.studies.errors import StudyError, blaming

#: The most that is read from a `tf.data` set or a `PyDataset`.
MOST_BYTES = 8 * 2**30
_MOST_BATCHES = 2_000_000


def leaves(data: Any) -> list[np.ndarray]:
    return [leaf for leaf in keras.tree.flatten(data) if leaf is not None]


def map_arrays(function: Any, *data: Any) -> Any:
    return keras.tree.map_structure(lambda *a: None if a[0] is None else function(*a), *data)


def row_count(data: Any) -> int:
    return len(leaves(data)[0])


def read(source: Any, what: str) -> tuple[Any, int | None]:
    """Arrays as `fit` passes them to `train_step`, and the batch size if the source has one."""
    if isinstance(source, keras.utils.PyDataset) or hasattr(source, "as_numpy_iterator"):
        with blaming(f"Reading `{what}`"):
            data, batch_size = _read_dataset(source, what)
            if digest(_read_dataset(source, what)[0]) != digest(data):
                warnings.warn(
                    f"`{what}` gives other examples on each pass. The study trains on one pass, "
                    "and can't be resumed. Augment with the model's layers, and drop no remainder.",
                    stacklevel=4,
                )
        return data, batch_size
    if isinstance(source, Iterator):
        raise StudyError(f"`{what}` can be read only once. Give arrays, tf.data or a PyDataset.")
    return _as_arrays(source, what), None


def _as_arrays(source: Any, what: str) -> Any:
    parts = tuple(source) if isinstance(source, tuple | list) else (source,)
    if not 1 <= len(parts) <= 3 or parts[0] is None:
        raise StudyError(f"`{what}` must be (x, y), (x, y, sample_weight) or (x,).")
    data = keras.utils.pack_x_y_sample_weight(*(_convert(part, what) for part in parts))
    if any(array.ndim == 0 for array in leaves(data)):
        raise StudyError(f"`{what}` holds a single number where rows belong. Is it batched?")
    lengths = [len(array) for array in leaves(data)]
    if len(set(lengths)) > 1:
        raise StudyError(f"The arrays of `{what}` differ in their number of rows: {lengths}.")
    if not lengths[0]:
        raise StudyError(f"`{what}` has no rows.")
    return data


def _convert(part: Any, what: str) -> Any:
    if part is None:
        return None
    if isinstance(part, dict):
        return {key: _convert(value, what) for key, value in part.items()}
    if isinstance(part, list | tuple) and part and all(getattr(p, "ndim", 0) for p in part):
        return type(part)(_convert(each, what) for each in part)
    if hasattr(part, "toarray"):
        part = part.toarray()
    with blaming(f"Reading `{what}`"):
        array = keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else np.asarray(part)
        if array.dtype == object:  # A DataFrame with columns of several numeric types.
            array = array.astype(float)
    if not np.can_cast(array.dtype, float):
        raise StudyError(f"`{what}` holds {array.dtype} values. Encode them as numbers first.")
    if array.dtype == "float64":
        array = array.astype(keras.config.floatx())
    if not np.isfinite(array).all():
        raise StudyError(f"`{what}` holds NaN or infinite values.")
    return np.ascontiguousarray(array) if array.ndim else array


def _read_dataset(source: Any, what: str) -> tuple[Any, int]:
    is_python = isinstance(source, keras.utils.PyDataset)
    if source.num_batches is None if is_python else source.cardinality() == -1:
        raise StudyError(f"`{what}` never ends. Give one pass over the data, without `repeat`.")
    items = (
        map(source.__getitem__, range(source.num_batches))
        if is_python
        else source.as_numpy_iterator()
    )
    batches, size = [], 0
    for item in items:
        batches.append(_as_arrays(item, what))
        size += sum(array.nbytes for array in leaves(batches[-1]))
        if size > MOST_BYTES or len(batches) > _MOST_BATCHES:
            raise StudyError(
                f"`{what}` is over the limit of {MOST_BYTES >> 30} GiB or {_MOST_BATCHES:,} "
                "batches. Study a sample of it."
            )
    if not batches:
        raise StudyError(f"`{what}` has no rows.")
    if len({tuple(array.shape[1:] for array in leaves(batch)) for batch in batches}) > 1:
        raise StudyError(f"The batches of `{what}` differ in shape. Pad them to one length.")
    data = map_arrays(lambda *parts: np.concatenate(parts), *batches)
    # Sorted by content, so that the source's own shuffling changes nothing.
    keys = [digest([array[row] for array in leaves(data)]) for row in range(row_count(data))]
    order = np.argsort(keys)
    return map_arrays(lambda array: array[order], data), row_count(batches[0])


def digest(data: Any) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for path, leaf in keras.tree.flatten_with_path(data):
        if leaf is not None:
            array = np.ascontiguousarray(leaf)
            hasher.update(repr((path, array.dtype.name, array.shape)).encode())
            hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """The order of the training rows. It depends on nothing else, so every arm shares it."""
    return np.random.default_rng([seed, epoch]).permutation(rows).astype("int32")


def cut(order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """A matrix of the full batches, and another for a short last one."""
    whole = len(order) // batch_size * batch_size
    matrices = (order[:whole].reshape(-1, batch_size), order[None, whole:])
    return [matrix for matrix in matrices if matrix.size]
