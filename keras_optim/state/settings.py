"""One optimizer's option values, and their encoding in the hyperparameter variable.

That variable is a matrix, with a column for the optimizer and one for each weight. It holds the
*dynamic* options, which a compiled step reads at run time, so they can change during training.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_optim.rules import node as nodes
from keras_optim.rules.options import LikeDecay, Option
from keras_optim.state.groups import Group, Members

#: A row of ones. If it is 0, the user has zeroed the variables, so a step uses `state.fallback`.
IS_SET = "is_set"
RATE_MULTIPLIER = "rate_multiplier"
#: The learning rate as the user gave it. Keras' variable is float32 even for float64 weights.
TYPED_RATE = "typed_rate"
#: Dynamic options that have one value for all weights.
UNGROUPED = ("global_clipnorm", "loss_scale_factor", "skip_spikes")
_OWN_ROWS = (IS_SET, RATE_MULTIPLIER, TYPED_RATE)
#: Pad the variable to this many rows, since `tf.train.Checkpoint` and `set_weights` need its shape.
_ROWS = 24
#: A scheduled option's row holds a multiple of this in place of a value. The multiple says whether
#: the optimizer's schedule applies, or which group's.
_SCHEDULE_MARK = -(2.0**100)


class Membership(NamedTuple):
    """A weight's parameter group, if it has one, and whether weight decay applies to it."""

    group: int | None = None
    decays: bool = True


class ScheduledOption(NamedTuple):
    """A schedule, and the mark that stands for it in the first of its option's rows."""

    source: Any
    option: Option
    rows: list[int]
    mark: float


class Settings:
    def __init__(self, options: dict[str, Option]) -> None:
        self.options = options
        self.values: dict[str, Any] = {}
        self.groups: list[Group] = []
        self.exclusions = Members()
        self.typed_rate = 0.0
        #: What a schedule's rates are multiplied by.
        self.rate_scale = 1.0
        #: Dynamic options that the rule read from `self`, which makes them constants in its graph.
        self.baked: set[str] = set()
        self.is_tracing = False
        self._rows_of = {
            name: [f"{name}.{part}" for part in range(option.width)]
            for name, option in options.items()
            if option.is_dynamic
        }
        used = (*_OWN_ROWS, *(row for each in self._rows_of.values() for row in each))
        #: The names of the hyperparameter variable's rows.
        self.rows = (*used, *(f"unused.{row}" for row in range(len(used), _ROWS)))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        earlier, self.is_tracing = self.is_tracing, True
        try:
            yield
        finally:
            self.is_tracing = earlier

    def structure(self) -> dict[str, Any]:
        """All that a compiled step depends on, apart from the schedules."""
        return {
            name: value if name in self.baked else self.options[name].structure(value)
            for name, value in self.values.items()
        }

    def for_step(self) -> dict[str, Any]:
        """Each dynamic option as a rule sees it."""
        return {
            name: self.options[name].for_step(list(map(nodes.setting, rows)))
            for name, rows in self._rows_of.items()
        }

    def schedules(self) -> list[ScheduledOption]:
        """The scheduled options: first the optimizer's own, and then each group's."""
        return [
            ScheduledOption(
                value, self.options[name], list(map(self.rows.index, rows)), _mark(group)
            )
            for group in (None, *range(len(self.groups)))
            for name, rows in self._rows_of.items()
            if callable(value := (self.values if group is None else self._own(group)).get(name))
        ]

    def _own(self, group: int) -> dict[str, Any]:
        """A group's options. Its `weight_decay` also sets others, such as `adam_weight_decay`."""
        options = self.groups[group].options
        if "weight_decay" not in options:
            return options
        return dict.fromkeys(self._decays(), options["weight_decay"]) | options

    def _decays(self) -> list[str]:
        return [name for name in self._rows_of if name.endswith("weight_decay")]

    def encode(self, memberships: Iterable[Membership]) -> np.ndarray:
        """The hyperparameter variable: the optimizer's own column, then one for each weight."""
        everyone = [Membership(), *memberships]
        columns = {each: self._column(each) for each in set(everyone)}
        return np.array([columns[each] for each in everyone], "float64").T.copy()

    def _column(self, membership: Membership) -> list[float]:
        group, decays = membership
        own = {} if group is None else self._own(group)
        values = self.values | own
        if not decays:
            alike = [name for name, each in self.options.items() if isinstance(each, LikeDecay)]
            values |= dict.fromkeys([*self._decays(), *alike], 0.0)
        multiplier = 1.0 if group is None else self.groups[group].rate_multiplier
        numbers = [1.0, self.rate_scale * multiplier, self.typed_rate]
        for name, rows in self._rows_of.items():
            if callable(values[name]):
                numbers += [_mark(group if name in own else None)] * len(rows)
            else:
                numbers += self.options[name].encode(values[name])
        return numbers + [0.0] * (len(self.rows) - len(numbers))

    def follow(self, stored: np.ndarray) -> None:
        """Update the options from the variable, which `set_weights` or the like may have set."""
        expected = self.encode(())[:, 0].astype(stored.dtype)
        changed = {row for row, a, b in zip(self.rows, stored, expected, strict=True) if a != b}
        numbers = dict(zip(self.rows, stored.tolist(), strict=True))
        if RATE_MULTIPLIER in changed:
            self.rate_scale = numbers[RATE_MULTIPLIER]
        if TYPED_RATE in changed:
            self.typed_rate = numbers[TYPED_RATE]
        for name, rows in self._rows_of.items():
            if changed.intersection(rows) and numbers[rows[0]] > _SCHEDULE_MARK:
                self.values[name] = self.options[name].decode([numbers[row] for row in rows])


def _mark(group: int | None) -> float:
    return _SCHEDULE_MARK * (1 if group is None else 2 + group)
