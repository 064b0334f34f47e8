"""Turns the measurements of one optimizer's updates into points."""

import collections
import math
from collections.abc import Callable

import numpy as np

from keras_optim.backends.base import path_of
from keras_optim.interop.inspection import Inspector
from keras_optim.state.schedule import Scheduled
from keras_optim.state.state import CLIPPING
from keras_optim.step.history import Measurement
from keras_optim.tracking import sampling
from keras_optim.tracking.callback import description
from keras_optim.tracking.callback.layers import Layers
from keras_optim.tracking.store.series import Series

#: A gradient is unusual if its norm is this many times the median of the latest ones.
_SPIKE_FACTOR, _MEDIAN_WINDOW = 5.0, 25


class UpdateLog:
    """Logs the norms and scalars of one built optimizer's updates.

    `rate_name` maps "" or a group's "/name" to the name of that learning rate's metric.
    """

    def __init__(
        self,
        inspector: Inspector,
        series: Series,
        suffix: str,
        rate_name: Callable[[str], str],
    ) -> None:
        self._engine = inspector.engine
        self._series = series
        self._suffix = suffix
        self._rate_name = rate_name
        self.layers = Layers(list(map(path_of, inspector.weights)))
        self._updates = self._clipped = 0
        self._next_by_layer = 1
        self._latest: collections.deque[float] = collections.deque(maxlen=_MEDIAN_WINDOW)
        self._last: tuple[Measurement, int, int] | None = None

    def add(self, update: Measurement, step: int, finished: int) -> None:
        """Log an update of one of our optimizers. `finished` counts its earlier updates."""
        series, suffix, (gradient, change, _) = self._series, self._suffix, update.totals
        series.add("gradient_norm" + suffix, norm := math.sqrt(gradient), step)
        series.add("update_norm" + suffix, math.sqrt(change) if update.is_accepted else 0.0, step)
        if self._engine and self._engine.state and self._engine.state.guard:
            series.add_level("skipped_updates" + suffix, update.skipped_updates, step)
        for name, value in update.scalars.items() if update.is_accepted else ():
            name = self._rate_name("") if name == "learning_rate" else name + suffix
            series.add_level(name, description.tidy(value), step)
        self._updates += 1
        self._clipped += bool(update.is_clipped)
        self._last = (update, step, finished)
        is_unusual = self._is_unusual(norm) or not update.is_accepted
        if is_unusual or self._updates >= self._next_by_layer:
            self.finish()
            # After an unusual update, log the next one too, to show whether the effect lasts.
            following = self._updates + 1 if is_unusual else sampling.next_by_layer(self._updates)
            self._next_by_layer = following

    def _is_unusual(self, norm: float) -> bool:
        latest = self._latest
        if not math.isfinite(norm):
            is_first = not latest or latest[-1] < math.inf
            latest.append(math.inf)
            return is_first
        is_large = bool(latest) and norm > _SPIKE_FACTOR * sorted(latest)[len(latest) // 2]
        latest.append(norm)
        return is_large

    def finish(self) -> None:
        """Log the latest update by layer and by group, unless that has been done."""
        if self._last is None or self._engine is None:
            return
        (update, step, finished), self._last = self._last, None
        self._add_layers("gradient_norm", self.layers.norms(update.squares[0]), step)
        changes = update.squares[1] if update.is_accepted else np.zeros(update.squares.shape[1])
        self._add_ratios(changes, update.squares[2], step)
        settings, series, suffix = self._engine.settings, self._series, self._suffix
        if any(map(settings.values.get, CLIPPING)):
            series.add("clipped_share" + suffix, self._clipped / self._updates, step)
        names = description.group_names([group.name for group in settings.groups])
        for name, group in zip(names, settings.groups, strict=True):
            rate = update.scalars["learning_rate"] * group.rate_multiplier
            series.add_level(self._rate_name(f"/{name}"), description.tidy(rate), step)
        own = {
            f"group.{n}.{k}": v
            for n, x in zip(names, settings.groups, strict=True)
            for k, v in x.options.items()
        }
        for name, value in (settings.values | own).items():
            if callable(value):
                number = float(Scheduled(value).at(np.int32(finished)))
                series.add_level(name + suffix, description.tidy(number), step)

    def add_sample(self, squares: np.ndarray, step: int, updates: int) -> None:
        """Log a sampled update of one of Keras' optimizers, from `Inspector.squares`."""
        self._series.add("update_norm" + self._suffix, math.sqrt(squares[0].sum()), step)
        if updates >= self._next_by_layer:
            self._next_by_layer = sampling.next_by_layer(updates)
            self._add_ratios(squares[0], squares[1], step)

    def _add_ratios(self, changes: np.ndarray, weights: np.ndarray, step: int) -> None:
        changes, weights = self.layers.norms(changes), self.layers.norms(weights)
        with np.errstate(all="ignore"):
            # A layer that is all zeros has no ratio.
            self._add_layers("update_ratio", np.where(weights == 0, -1, changes / weights), step)

    def _add_layers(self, metric: str, values: np.ndarray, step: int) -> None:
        for name, value in zip(self.layers.names, values.tolist(), strict=True):
            if value != -1:
                self._series.add(f"{metric}/{name}{self._suffix}", value, step)
