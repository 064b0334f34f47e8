"""A buffer of the latest updates' norms, which stays on the device until the logger reads it.

Each update has one row. It holds the update's serial number, the tracer's `reported_scalars`, the
`_OUTCOMES`, and then each weight's sums of squares, in the order that `build` was given them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor
from keras_optim.backends.job import Table
from keras_optim.lowering.arrays import Arrays
from keras_optim.lowering.lowered import Lowered, TableLayout
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import as_node
from keras_optim.state.state import CLIPPING, HISTORY_SCALARS, MEASURES, OptimizerState
from keras_optim.step.tracer import Tracer

#: Serial numbers wrap around at this value, above which float32 can't hold every integer.
SERIALS = 2**24
_OUTCOMES = ("is_accepted", "skipped_updates", "is_clipped", "peak")
_FIRST_OUTCOME = HISTORY_SCALARS - len(_OUTCOMES)


class Measurement(NamedTuple):
    """The norms and scalars that one update measured. It may be a skipped update."""

    #: The rate in effect, and any scalars that the rule keeps for all weights.
    scalars: dict[str, float]
    is_accepted: float
    skipped_updates: float
    is_clipped: float
    #: The largest squared update norm so far, including updates that the logger never read.
    peak: float
    #: The squared norms of all gradients, of all changes and of all weights.
    totals: list[float]
    #: The same three, for each weight.
    squares: np.ndarray


def _reported(tracer: Tracer) -> list[str]:
    return list(tracer.reported_scalars())[: _FIRST_OUTCOME - 1]


class HistoryWriter:
    """Adds one row to the history buffer for each update.

    `measured` lists the graphs whose results are passed to `write`, in the same order.
    """

    def __init__(
        self,
        tracer: Tracer,
        state: OptimizerState,
        layout: TableLayout,
        measured: Sequence[Lowered],
    ) -> None:
        self._state = state
        self._layout = layout
        self._clipping = next(filter(tracer.options.get, CLIPPING), None)
        scalars, self._names = tracer.reported_scalars(), _reported(tracer)
        graph = Graph({name: as_node(scalars[name]) + 0 for name in self._names})
        self._scalars = Lowered(graph, layout, [1], [0])
        self._padding = np.zeros(_FIRST_OUTCOME - 1 - len(graph.outputs), state.dtype)
        self._columns = [
            column for x in measured if "measure.gradient" in x.results for column in x.columns
        ]
        # Where each weight's sums are in the results. A weight without a gradient has none, and
        # points to a zero that `write` appends.
        found = {column: index for index, column in enumerate(self._columns)}
        self._order = [
            part * len(found) + found[x.column] if x.column in found else len(MEASURES) * len(found)
            for part in range(len(MEASURES))
            for x in state.parameters
        ]
        self._is_in_order = len(found) > 0 and self._order == list(range(len(self._order)))

    def begin(self, table: Table) -> list[Tensor]:
        """The row's serial number and scalars. Call it before the update overwrites the scalars."""
        host, state, lowered = backend.host, self._state, self._scalars
        count = backend.read_for_host(state.measured_updates) + 1
        backend.write(state.measured_updates, count)
        serial = host.cast(count % SERIALS, state.dtype)[None]
        padding = host.constant(self._padding, state.dtype)
        if lowered.whole.shared:
            on_device = backend.evaluate(lowered, lowered.whole, {}, table)
            return [serial, *(on_device[name][0][None] for name in self._names), padding]
        scalars = backend.evaluate_settings(lowered, table)
        return [host.concatenate([serial, *(scalars[name] for name in self._names), padding])]

    def write(
        self, start: list[Tensor], results: Sequence[Mapping[str, Tensor]], table: Table
    ) -> None:
        state = self._state
        arrays, old = backend.for_bookkeeping(state.history)
        zero = arrays.constant(0.0, state.dtype)[None]
        sums = {
            name: arrays.concatenate([arrays.from_host(x[name]) for x in results if name in x])
            for name in dict.fromkeys(name for each in results for name in each)
        }
        accepted, skipped = (
            [arrays.from_host(backend.read(state.guard[name]))[None] for name in _OUTCOMES[:2]]
            if state.guard
            else (zero + 1, zero)
        )
        parts, clipped, peak = [zero], zero, old[0, HISTORY_SCALARS - 1 : HISTORY_SCALARS]
        peak = arrays.cast(peak, state.dtype)
        if sums:
            parts = [sums[f"measure.{name}"] for name in MEASURES]
            change = arrays.sum(sums["measure.change"], (0,)) * accepted
            peak = arrays.apply("where", change > peak, change, peak)
        if sums and self._clipping:
            clipped = arrays.cast(self._is_clipped(arrays, sums, table), state.dtype)[None]
        if not self._is_in_order:
            parts = [arrays.pick(arrays.concatenate([*parts, zero]), self._order)]
        start = [arrays.from_host(each, state.dtype) for each in start]
        row = arrays.concatenate([*start, accepted, skipped, clipped, peak, *parts])
        backend.write(
            state.history, arrays.concatenate([arrays.cast(row, "float32")[None], old[:-1]])
        )

    def _is_clipped(self, arrays: Arrays, sums: Mapping[str, Tensor], table: Table) -> Tensor:
        if self._clipping == "clipvalue":
            return arrays.sum(sums["clipped"], (0,)) > 0
        squares = sums["measure.gradient"]
        limits = table.settings[self._layout.names.index(f"{self._clipping}.0")]
        limits = arrays.from_host(backend.host.pick(limits, self._columns), self._state.dtype)
        if self._clipping == "global_clipnorm":
            return arrays.sum(squares, (0,)) > limits[0] * limits[0]
        return arrays.any(squares > limits * limits)


def measurements(tracer: Tracer, history: np.ndarray) -> dict[int, Measurement]:
    """The measurements in the history, by the serial number of their update."""
    rows, names = history.astype("float64"), _reported(tracer)
    squares = rows[:, HISTORY_SCALARS:].reshape(len(rows), len(MEASURES), -1)
    parts = zip(rows[:, :HISTORY_SCALARS].tolist(), squares.sum(2).tolist(), squares, strict=True)
    return {
        int(head[0]): Measurement._make(
            (dict(zip(names, head[1:], strict=False)), *head[_FIRST_OUTCOME:], totals, each)
        )
        for head, totals, each in parts
    }
