"""Data as arrays, of which the study alone decides what is in each batch."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_optim.studies.errors import StudyError, blaming


def leaves(data: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(data) if leaf is not None]


def map_arrays(function: Any, data: Any) -> Any:
    if type(data) is tuple and all(hasattr(each, "shape") for each in data):  # Skips `keras.tree`.
        return tuple(map(function, data))
    return keras.tree.map_structure(lambda array: None if array is None else function(array), data)


def row_count(data: Any) -> int:
    first = data[0] if type(data) is tuple else data
    return int((first if hasattr(first, "shape") else leaves(data)[0]).shape[0])


def to_numpy(leaf: Any) -> np.ndarray:
    """An array of a streamed batch, from whichever framework made it."""
    if hasattr(leaf, "row_splits"):
        raise ValueError("A `RaggedTensor` needs the TensorFlow backend. Pad each batch instead.")
    leaf = leaf.detach().cpu() if hasattr(leaf, "detach") else leaf
    array = leaf.toarray() if hasattr(leaf, "toarray") else np.asarray(leaf)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype == "float64" else array


def has_text(data: Any) -> bool:
    return any(array.dtype == object for array in leaves(data))


def as_arrays(source: Any, what: str) -> Any:
    """Arrays as `fit` passes them to `train_step`."""
    parts = tuple(source) if isinstance(source, tuple | list) else (source,)
    if not 1 <= len(parts) <= 3 or parts[0] is None:
        raise StudyError(f"`{what}` must be (x, y), (x, y, sample_weight), (x,) or a data set.")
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
    if part is None or isinstance(part, dict):
        return part and {key: _convert(value, what) for key, value in part.items()}
    if isinstance(part, list | tuple) and part:
        if all(getattr(each, "ndim", 0) for each in part):
            return type(part)(_convert(each, what) for each in part)
        if isinstance(part[0], str | bytes):
            part = np.array(part, object)  # NumPy would pad each text to the longest.
    with blaming(f"Reading `{what}`"):
        array = keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else to_numpy(part)
        if array.dtype.kind in "OUS" and any(isinstance(each, str | bytes) for each in array.flat):
            if not all(isinstance(each, str | bytes) for each in array.flat):
                raise StudyError(f"`{what}` mixes text with numbers or missing values.")
            return array.astype(object)
        if array.dtype == object:  # A DataFrame with columns of several numeric types.
            array = array.astype(float)
    if not np.can_cast(array.dtype, float):
        raise StudyError(f"`{what}` holds {array.dtype} values. Encode them as numbers first.")
    if not np.isfinite(array := to_numpy(array)).all():
        raise StudyError(f"`{what}` holds NaN or infinite values.")
    return np.ascontiguousarray(array) if array.ndim else array


def with_class_weights(data: Any, class_weight: Mapping[int, float] | None) -> Any:
    """As `fit` does it: each row weighs as its class does, or 1."""
    if not class_weight:
        return data
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None or keras.tree.is_nested(y) or sample_weight is not None:
        raise StudyError("`class_weight` needs one array of targets, and no sample weights.")
    labels = keras.ops.convert_to_numpy(y) if keras.ops.is_tensor(y) else np.asarray(y)
    if labels.ndim > 1:
        labels = labels.argmax(-1) if labels.shape[-1] > 1 else labels[..., 0]
    classes, places = np.unique(np.rint(labels), return_inverse=True)
    weights = np.array([class_weight.get(int(each), 1) for each in classes], keras.config.floatx())
    return x, y, weights[places].reshape(labels.shape)


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """The order of the training rows. It depends on nothing else, so every arm shares it."""
    return np.random.default_rng([seed, epoch]).permutation(rows).astype("int32")


def cut(order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """A matrix of the full batches, and another for a short last one."""
    whole = len(order) // batch_size * batch_size
    matrices = (order[:whole].reshape(-1, batch_size), order[None, whole:])
    return [matrix for matrix in matrices if matrix.size]
