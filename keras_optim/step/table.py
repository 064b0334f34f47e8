"""Builds the table of scalars that one update reads.

It has a row for each setting, such as a hyperparameter or the step count. Column 0 holds the
optimizer's own values, and each weight has one more column, so that groups can differ.
"""

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor
from keras_optim.backends.job import Table
from keras_optim.lowering.lowered import TableLayout
from keras_optim.state.schedule import Scheduled
from keras_optim.state.settings import RATE_MULTIPLIER, TYPED_RATE, UNGROUPED
from keras_optim.state.state import HAS_GRADIENT, OptimizerState
from keras_optim.state.storage import PHASE, PHASES


class TableBuilder:
    def __init__(self, state: OptimizerState, rate: Scheduled) -> None:
        self._state = state
        self._rate = rate
        self._overwrite_frequency = state.settings.values["ema_overwrite_frequency"]
        self._schedules = [(Scheduled(each.source), each) for each in state.settings.schedules()]
        #: The rows that follow those of the hyperparameters.
        self._rows = (
            *("count", "rate"),
            *["updates"] * state.shares_kept,
            *[PHASE] * any(parameter.spec.is_compact for parameter in state.parameters),
            *["overwrites"] * bool(self._overwrite_frequency),
            *state.flags,
            *(f"kept.{name}" for name in state.kept if not state.shares_kept),
        )
        uniform = (*(f"{name}.0" for name in UNGROUPED), "rate", "updates", PHASE, "overwrites")
        self.layout = TableLayout((*state.settings.rows, *self._rows), state.dtype, uniform)

    def row(self, table: Table, name: str) -> Tensor:
        return table.settings[self.layout.names.index(name)]

    def hyperparameters(self, finished: Tensor) -> Tensor:
        """The table's hyperparameter rows, with each schedule evaluated at step `finished`."""
        host, state = backend.host, self._state
        stored = backend.read_for_host(state.hyperparameters)
        fallback = host.constant(state.fallback, state.dtype)
        numbers = host.apply("where", stored[:1] > 0, stored, fallback)
        if not self._schedules:
            return numbers
        rows = host.unstack(numbers)
        for schedule, (_, option, own_rows, mark) in self._schedules:
            is_marked = host.apply("equal", numbers[own_rows[0]], host.constant(mark, state.dtype))
            value = self._number(schedule.at(finished))
            for row, part in zip(own_rows, option.encode(value), strict=True):
                rows[row] = host.apply("where", is_marked, part, rows[row])
        return host.apply("stack", rows)

    def at(self, finished: Tensor, arrived: np.ndarray | None = None) -> tuple[Table, Tensor]:
        """The table and the learning rate for the next update, after `finished` updates.

        `arrived` has a 1 for each weight that has a gradient now.
        """
        host, state, dtype = backend.host, self._state, self._state.dtype
        numbers = self.hyperparameters(finished)
        rate = self._base_rate(finished, numbers)
        since = finished - backend.read_for_host(state.starts)
        # `since` is negative if the user has set `iterations` back to before the weight joined.
        count = host.cast(host.apply("where", since < 0, finished, since), dtype) + 1
        zeros = count * 0
        rows = {"count": count, "rate": zeros + rate}
        if "updates" in self._rows:
            rows["updates"] = zeros + count[0]
        if PHASE in self._rows:
            rows[PHASE] = zeros + host.cast(finished % PHASES, dtype)
        if frequency := self._overwrite_frequency:
            is_due = host.cast(finished % frequency + 1, dtype) >= frequency
            rows["overwrites"] = zeros + host.cast(is_due, dtype)
        rows |= {name: backend.read_for_host(flag) for name, flag in state.flags.items()}
        if HAS_GRADIENT in rows and arrived is not None:
            now = host.constant(arrived, dtype)
            rows[HAS_GRADIENT] = host.apply("maximum", rows[HAS_GRADIENT], now)
        shared = {f"guard.{name}": backend.read(each) for name, each in state.guard.items()}
        for name, variable in state.kept.items():
            if state.shares_kept:
                shared[f"kept.{name}"] = backend.read(variable)
            else:
                rows[f"kept.{name}"] = backend.read_for_host(variable)
        settings = host.concatenate([numbers, *(rows[name][None] for name in self._rows)])
        return Table(settings, shared), rate * numbers[
            state.settings.rows.index(RATE_MULTIPLIER), 0
        ]

    def _number(self, value: Tensor) -> Tensor:
        host, dtype = backend.host, self._state.dtype
        return host.constant(value, dtype) if isinstance(value, float) else host.cast(value, dtype)

    def _base_rate(self, finished: Tensor, numbers: Tensor) -> Tensor:
        host, dtype, variable = backend.host, self._state.dtype, self._rate.variable
        if variable is None:
            return self._number(self._rate.at(finished))
        rate = backend.read_for_host(variable)
        if variable.dtype == dtype:
            return rate
        typed = numbers[self._state.settings.rows.index(TYPED_RATE), 0]
        is_typed = host.apply("equal", host.round(typed, variable.dtype), rate)
        return host.apply("where", is_typed, typed, host.cast(rate, dtype))
