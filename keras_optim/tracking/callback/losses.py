"""Each batch's own losses, from the running means that Keras reports."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_optim.interop import keras_internals
from keras_optim.state import owners
from keras_optim.tracking.callback import backends
from keras_optim.tracking.callback.backends import Values

#: Fractions of the float32 running total. A batch's loss below the first is left with fewer than
#: three significant digits, and below the second with fewer than two.
_IMPRECISE_BELOW, _LOST_BELOW = 2.0**-14, 2.0**-17

Losses = dict[str, float]


class BatchLosses:
    """Recovers each batch's loss from the change in the total and count of its `Mean` metric."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._means: dict[str, keras.metrics.Mean | None] | None = None
        self._watched: list[keras.metrics.Mean] = []
        self._watch(_means_of(model))
        self._before: backends.Later | None = None
        self._latest: dict[int, list[float]] = {}
        self._may_set_aside = (
            keras_internals.has_keras_step(model)
            and type(model).compute_metrics.__module__.startswith("keras.")
            and not backends.sums_over_replicas(model)
        )
        self._aside: Any = None
        self._total_is_too_large = False
        # Each loss's recent values. They start with 1, so that a huge first loss stands out.
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque([1.0], maxlen=9))

    def _watch(self, means: list[keras.metrics.Mean]) -> None:
        self._watched = means
        self.variables = [each for mean in means for each in (mean.total, mean.count)]
        self._capture = backends.watch(self.variables)

    def before(self, state: Values, is_undisturbed: bool) -> None:
        """Note the totals before a step. If one would swamp the next loss, zero it for the step.

        That is safe only in Keras' own step, where just the logs depend on the total. `restore`
        corrects the total and the logs before any callback runs.

        Args:
            state: What the step will start from.
            is_undisturbed: Whether nothing can have touched the metrics since the last step.
        """
        self._aside = None
        if (
            self._total_is_too_large
            and self._may_set_aside
            and (mean := (self._means or {}).get("loss"))
        ):
            self._aside = keras.ops.copy(state.of(mean.total))
            state.assign(mean.total, keras.ops.zeros_like(self._aside))
        is_known = is_undisturbed and self._aside is None and self._means is not None
        self._before = None if is_known else self._capture(state)

    def restore(self, state: Values, logs: dict[str, Any]) -> None:
        if self._aside is not None and (mean := (self._means or {}).get("loss")):
            total = self._aside + state.of(mean.total)
            state.assign(mean.total, total)
            logs["loss"] = keras.ops.divide_no_nan(total, state.of(mean.count))

    def after(self, state: Values, logs: Mapping[str, Any]) -> Callable[[list[float]], Losses]:
        """Returns a function that computes this step's losses from the values of `variables`."""
        before, watched_before = self._before, self._watched
        if self._means is None:
            with state.scope():
                self._means = self._find_means(logs)
            self._watch([mean for mean in self._means.values() if mean])
        means = self._means
        raw = {name: logs[name] for name, mean in means.items() if not mean and name in logs}
        before_restore = None if self._aside is None else self._capture(state)

        def losses(values: list[float]) -> Losses:
            starts = _by_metric(watched_before, before()) if before else self._latest
            self._latest = _by_metric(self._watched, values)
            ends = _by_metric(self._watched, before_restore()) if before_restore else self._latest
            found = {name: backends.number(value) for name, value in raw.items()}
            for name, mean in means.items():
                if mean:
                    start = starts.get(id(mean), [0.0, 0.0])
                    found |= self._difference(
                        name, start, ends[id(mean)], self._latest[id(mean)][0]
                    )
            return found

        return losses

    def _difference(self, name: str, start: list[float], end: list[float], whole: float) -> Losses:
        """The batch's loss, or nothing if rounding in a large total has destroyed it."""
        if (size := end[1] - start[1]) <= 0:
            return {}
        loss, recent = (end[0] - start[0]) / size, self._recent[name]
        usual, noise = sorted(recent)[(len(recent) - 1) // 2], _LOST_BELOW * abs(end[0]) / size
        if noise < abs(loss) < math.inf:
            recent.append(abs(loss))
        if name == "loss":
            self._total_is_too_large = not min(usual, abs(loss)) * size >= _IMPRECISE_BELOW * abs(
                whole
            )
        return {} if max(abs(loss), usual) < noise else {name: loss}

    def _find_means(self, logs: Mapping[str, Any]) -> dict[str, keras.metrics.Mean | None]:
        """Maps each loss's name to its `Mean` metric, or to None if the step reports it raw."""
        means = [each for each in _means_of(self._model) if float(each.count.numpy())]
        if keras_internals.has_keras_step(self._model):
            own = [mean for _, mean in owners.attributes(self._model, keras.metrics.Mean)]
            return {m.name: m for m in reversed(means) if m in own and "loss" in m.name}
        found = {}
        for name, value in scalar_losses(logs).items():
            free = [mean for mean in means if mean.name == name or mean.name not in logs]
            alike = [mean for mean in free if _is_close(backends.number(mean.result()), value)]
            found[name] = min(alike, key=lambda mean: mean.name != name, default=None)
        return found


def scalar_losses(logs: Mapping[str, Any]) -> dict[str, float]:
    """The numbers with "loss" in their name, or else all of them."""
    scalars = dict(_scalars(logs))
    return {name: value for name, value in scalars.items() if "loss" in name.lower()} or scalars


def _scalars(logs: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in logs.items():
        with contextlib.suppress(TypeError, ValueError):
            if not isinstance(value, str | dict | list) and tuple(np.shape(value)) == ():
                yield name, backends.number(value)


def _means_of(model: keras.Model) -> list[keras.metrics.Mean]:
    return [each for each in model.metrics if isinstance(each, keras.metrics.Mean)]


def _by_metric(means: list[keras.metrics.Mean], values: list[float]) -> dict[int, list[float]]:
    return {id(mean): values[2 * index : 2 * index + 2] for index, mean in enumerate(means)}


def _is_close(one: float, other: float) -> bool:
    return bool(np.isclose(one, other, atol=0, equal_nan=True))
