"""One write to a run, within the limits of its store."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from keras_optim.tracking.store import uri as uris
from keras_optim.tracking.store.series import Point, safe_name

_NAMES_PER_BATCH = 50


class Limits(NamedTuple):
    points: int
    characters: int

    @classmethod
    def of(cls, uri: str) -> "Limits":
        # MLflow takes 1,000 items in a request, of which 100 parameters or tags.
        return cls(250, 500) if uris.is_azure(uri) else cls(900, 5000)


@dataclasses.dataclass
class Batch:
    """One request to the store. It is safe to send twice."""

    run_id: str
    points: Sequence[Point] = ()
    params: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The run's final status and the time when it ended.
    end: tuple[str, int] | None = None


def cut(
    limits: Limits,
    run_id: str,
    points: Sequence[Point] = (),
    params: Mapping[str, object] = {},
    tags: Mapping[str, object] = {},
    status: str | None = None,
) -> Iterator[Batch]:
    """Split a write into requests. The status goes last, so a finished run has all its data."""
    # Send parameters separately, since one that conflicts with a stored value fails its request.
    for some in _in_parts(params, limits):
        yield Batch(run_id, params=some)
    for some in _in_parts(tags, limits):
        yield Batch(run_id, tags=some)
    for start in range(0, len(points), limits.points):
        yield Batch(run_id, points[start : start + limits.points])
    if status:
        yield Batch(run_id, end=(status, int(time.time() * 1000)))


def _in_parts(named: Mapping[str, object], limits: Limits) -> Iterator[dict[str, str]]:
    pairs = [(safe_name(key), str(value)[: limits.characters]) for key, value in named.items()]
    for start in range(0, len(pairs), _NAMES_PER_BATCH):
        yield dict(pairs[start : start + _NAMES_PER_BATCH])
