"""The table of one update's settings: a line for each, with a number for each weight."""

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor
from keras_optim.backends.job import Table
from keras_optim.lowering.lowered import TableLayout
from keras_optim.state.rate import Rate
from keras_optim.state.settings import RATE_MULTIPLIER, TYPED_RATE, UNGROUPED
from keras_optim.state.state import State
from keras_optim.state.storage import PHASE, PHASES


class Tables:
    def __init__(self, state: State, rate: Rate) -> None:
        self._state = state
        self._rate = rate
        self._overwrite_frequency = state.settings.values["ema_overwrite_frequency"]
        self._lines = (
            *("count", "rate"),
            *["updates"] * state.shares_kept,
            *[PHASE] * any(parameter.form.is_compact for parameter in state.parameters),
            *["overwrites"] * bool(self._overwrite_frequency),
            *state.flags,
            *(f"kept.{name}" for name in state.kept if not state.shares_kept),
        )
        uniform = (*(f"{name}.0" for name in UNGROUPED), "rate", "updates", PHASE, "overwrites")
        self.layout = TableLayout((*state.settings.lines, *self._lines), state.dtype, uniform)

    def line(self, table: Table, name: str) -> Tensor:
        return table.settings[self.layout.names.index(name)]

    def hyperparameters(self) -> Tensor:
        host, state = backend.host, self._state
        stored = backend.read_for_host(state.hyperparameters)
        return host.apply(
            "where", stored[:1] > 0, stored, host.constant(state.fallback, state.dtype)
        )

    def at(
        self, finished: Tensor, arrived: np.ndarray | None = None, rate: Tensor = None
    ) -> tuple[Table, Tensor]:
        """For the update that follows `finished` others. Also returns its overall rate.

        `arrived` has a 1 for each weight that has a gradient now. `rate` replaces the rate.
        """
        host, state, dtype = backend.host, self._state, self._state.dtype
        numbers = self.hyperparameters()
        scale = numbers[state.settings.lines.index(RATE_MULTIPLIER), 0]
        if rate is None:
            rate = self._base_rate(finished, numbers)
        else:
            rate = host.cast(rate, dtype) / host.apply("where", scale > 0, scale, scale + 1)
        since = finished - backend.read_for_host(state.starts)
        # It is negative once a user has set `iterations` back.
        count = host.cast(host.apply("where", since < 0, finished, since), dtype) + 1
        zeros = count * 0
        lines = {"count": count, "rate": zeros + rate}
        if "updates" in self._lines:
            lines["updates"] = zeros + count[0]
        if PHASE in self._lines:
            lines[PHASE] = zeros + host.cast(finished % PHASES, dtype)
        if frequency := self._overwrite_frequency:
            is_due = host.cast(finished % frequency + 1, dtype) >= frequency
            lines["overwrites"] = zeros + host.cast(is_due, dtype)
        lines |= {name: backend.read_for_host(flag) for name, flag in state.flags.items()}
        if "has_gradient" in lines and arrived is not None:
            now = host.constant(arrived, dtype)
            lines["has_gradient"] = host.apply("maximum", lines["has_gradient"], now)
        shared = {}
        for name, variable in state.kept.items():
            if state.shares_kept:
                shared[f"kept.{name}"] = backend.read(variable)
            else:
                lines[f"kept.{name}"] = backend.read_for_host(variable)
        settings = host.concatenate([numbers, *(lines[name][None] for name in self._lines)])
        return Table(settings, shared), rate * scale

    def _base_rate(self, finished: Tensor, numbers: Tensor) -> Tensor:
        host, dtype, variable = backend.host, self._state.dtype, self._rate.variable
        if variable is None:
            rate = self._rate.at(finished)
            return host.constant(rate, dtype) if isinstance(rate, float) else host.cast(rate, dtype)
        rate = backend.read_for_host(variable)
        if variable.dtype == dtype:
            return rate
        typed = numbers[self._state.settings.lines.index(TYPED_RATE), 0]
        is_typed = host.apply("equal", host.round(typed, variable.dtype), rate)
        return host.apply("where", is_typed, typed, host.cast(rate, dtype))
