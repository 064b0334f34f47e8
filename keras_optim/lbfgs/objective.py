"""The loss over all the data, which must not depend on how the data is cut into batches."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.interop import keras_internals
from keras_optim.lbfgs import gradients


class DataBatch(NamedTuple):
    x: Any
    y: Any
    sample_weight: Any

    @property
    def rows(self) -> int:
        return len(keras.tree.flatten(self.x)[0])

    @property
    def total_weight(self) -> float:
        weights = self.sample_weight
        return self.rows if weights is None else float(np.sum(keras.tree.flatten(weights)[0]))

    def map(self, function: Callable[..., Any], *others: "DataBatch") -> "DataBatch":
        def on_arrays(*leaves: Any) -> Any:
            return None if leaves[0] is None else function(*leaves)

        return DataBatch(*keras.tree.map_structure(on_arrays, *map(list, (self, *others))))


def read_batches(x: Any, y: Any, sample_weight: Any, batch_size: int | None) -> list[DataBatch]:
    """Arrays are one batch unless `batch_size` is given. A dataset is read once, and kept."""
    first = keras.tree.flatten(x)[0]
    if batch_size is None and getattr(first, "shape", None):
        batch_size = max(first.shape[0], 1)
    given = {"y": y, "sample_weight": sample_weight, "batch_size": batch_size}
    if inspect.isgenerator(x) or keras_internals.batch_count(x, **given) is None:
        raise ValueError(
            "`minimize` needs all of the data at once, but `x` has no known length. Pass arrays, "
            "or a dataset that knows its number of batches."
        )
    batches = keras_internals.batches_of(x, **given)
    if not (listed := [DataBatch(*keras.utils.unpack_x_y_sample_weight(each)) for each in batches]):
        raise ValueError("`x` has no rows.")
    return listed


#: Pairs of a factor and a batch. The whole loss is the sum of each batch's loss times its factor.
Terms = list[tuple[float, DataBatch]]


def _as_mean(batches: list[DataBatch]) -> Terms:
    rows = sum(each.rows for each in batches)
    return [(each.rows / rows, each) for each in batches]


def _as_weighted_mean(batches: list[DataBatch]) -> Terms:
    total = sum(each.total_weight for each in batches) or 1.0
    return [(each.total_weight / total, each) for each in batches]


def _as_sum(batches: list[DataBatch]) -> Terms:
    """Terms for a loss that sums over samples.

    The factors must add up to 1, so that regularisers count once. Dividing the sample weights by
    the same factors turns the data term back into a sum.
    """
    terms = []
    for share, batch in _as_mean(batches):
        weights = np.ones(batch.rows, keras.config.floatx())
        weights = weights if batch.sample_weight is None else batch.sample_weight
        weights = keras.tree.map_structure(lambda each, s=share: each / s, weights)
        terms.append((share, batch._replace(sample_weight=weights)))
    return terms


class Objective:
    """Maps a vector of weights to the loss over all batches, and its gradient.

    The constructor raises a `ValueError` if the loss is random, or would depend on the batch size.
    """

    def __init__(self, model: keras.Model, batches: list[DataBatch]) -> None:
        self.flat = gradients.FlatWeights(model)
        self.start = self.flat.read()
        self._loss_and_gradient = gradients.of_model(model, self.flat)
        is_mixed = any("16" in x.compute_dtype for x in keras_internals.all_layers(model))
        self._tolerance = 2e-2 if is_mixed else 2e-5
        varied = max(batches, key=_spread_of_weights)
        if not self._agree([(1.0, varied)], [(1.0, varied)]):
            raise ValueError(
                "The loss differs from one evaluation to the next, so there is nothing fixed to "
                "minimise. A layer draws noise even with `training=False`. Pass the noise as an "
                "input, or use `fit`."
            )
        if len(batches) == 1:
            self._terms = [(1.0, batches[0].map(keras.ops.convert_to_tensor))]
            return
        if varied.rows == 1:
            varied = varied.map(lambda *both: np.concatenate(both), batches[-1])
        # Split one batch in two, and find the way of combining the parts that reproduces its loss.
        cut = max(varied.rows // 3, 1)
        parts = [varied.map(lambda each, s=s: each[s]) for s in (slice(cut), slice(cut, None))]
        ways = (_as_mean, _as_weighted_mean, _as_sum)
        if not (way := next((x for x in ways if self._agree([(1.0, varied)], x(parts))), None)):
            raise ValueError(
                "The loss is neither a mean nor a sum over the rows, so batches would change the "
                "result. A mask, or an `add_loss` that compares rows, can cause that. Leave "
                "`batch_size` out."
            )
        self._terms = way(batches)

    def _agree(self, one: Terms, other: Terms) -> bool:
        first, second = (self._evaluate(self.start, terms)[0] for terms in (one, other))
        return not math.isfinite(first) or math.isclose(first, second, rel_tol=self._tolerance)

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        return self._evaluate(vector, self._terms)

    def _evaluate(self, vector: np.ndarray, terms: Terms) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            rounded = vector.astype(self.flat.dtype)
            if len(terms) == 1:
                loss, gradient = self._loss_and_gradient(rounded, *terms[0][1])
                return float(loss), backend.view(gradient).astype("float64")
            total, summed = 0.0, np.zeros(len(vector))
            for share, batch in terms:
                tensors = batch.map(keras.ops.convert_to_tensor)
                loss, gradient = self._loss_and_gradient(rounded, *tensors)
                total += share * float(loss)
                summed += np.float64(share) * backend.view(gradient)
            return total, summed


def _spread_of_weights(batch: DataBatch) -> float:
    """The range of the sample weights. A wide one best tells a mean from a weighted mean."""
    weights = batch.sample_weight
    return 0.0 if weights is None else float(np.ptp(keras.tree.flatten(weights)[0]))
