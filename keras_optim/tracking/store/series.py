"""Metric points on their way to a run, under names that MLflow accepts."""

import functools
import math
import re
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

#: A metric with more values than this, such as a large confusion matrix, is not logged.
MOST_ELEMENTS = 100


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


@functools.lru_cache(maxsize=4096)
def safe_name(name: str) -> str:
    """A name that MLflow accepts. An altered name gets a checksum appended, to keep it unique."""
    parts = re.sub(r"[^\w.\- /]", "_", name).split("/")
    safe = "/".join(re.sub(r"^(\.\.|\.$|$)", "_", part) for part in parts)
    if safe == name and len(name) <= 240:
        return name
    return f"{safe[:230]}-{zlib.crc32(name.encode(errors='replace')):08x}"


class Series:
    """Collects the points of one run."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._clock = 0
        self._levels: dict[str, tuple[float, int, int]] = {}
        self.peaks: dict[str, float] = {}
        #: Each metric's last step in a resumed run. MLflow can't replace points, so skip to there.
        self.stored: dict[str, int] = {}
        #: The last step of each metric that has been drained.
        self.drained: dict[str, int] = {}

    def add(self, key: str, value: float, step: int) -> None:
        # MLflow sorts a history by timestamp, so timestamps must never decrease.
        self._clock = max(self._clock, int(time.time() * 1000))
        # Store infinities as NaN, because MLflow would rank −∞ as the best value.
        value = float(value) if math.isfinite(value) else math.nan
        key = safe_name(key)
        if step > self.stored.get(key, -math.inf):
            self.points.append(Point(key, value, self._clock, step))

    def add_all(self, values: Mapping[str, Any], step: int) -> None:
        """Add numbers, and the elements of small arrays as `key/0`, `key/1`, ..."""
        for key, value in values.items():
            try:
                array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            except (TypeError, ValueError):
                continue
            if not np.can_cast(array.dtype, float) or array.size > MOST_ELEMENTS:
                continue
            for index, number in enumerate(array.flat):
                self.add(f"{key}/{index}" if array.size > 1 else str(key), float(number), step)

    def add_level(self, key: str, value: float, step: int) -> None:
        """Add a value that often stays the same.

        Of a run of equal values, only the first and the last are stored.
        """
        level, start, end = self._levels.get(key, (None, step, step))
        if value != level:
            if level is not None and end > start:
                self.add(key, level, end)
            self.add(key, value, step)
            start = step
        self._levels[key] = (value, start, step)

    def add_peak(self, key: str, value: float, step: int) -> None:
        """Add a value if it is the largest yet. MLflow's charts sample, and would hide a spike."""
        if value > self.peaks.get(key, -math.inf):
            self.peaks[key] = value
            self.add(key, value, step)

    def close_levels(self) -> None:
        """Add the last point of each run of equal values that `add_level` has held back."""
        for key, (level, start, end) in self._levels.items():
            if end > start:
                self.add(key, level, end)
        self._levels.clear()

    def drain(self) -> list[Point]:
        """Remove and return the points so far. Another thread may be adding more."""
        points = self.points[:]
        del self.points[: len(points)]
        self.drained |= {point.key: point.step for point in points}
        return points
