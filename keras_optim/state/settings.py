"""The values of one optimizer's options, and the numbers that a step reads them from."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_optim.rules import node as nodes
from keras_optim.rules.options import Option
from keras_optim.state.groups import Group, Members

#: 0 once a user has zeroed the optimizer's variables, which must not zero its options.
IS_SET = "is_set"
RATE_MULTIPLIER = "rate_multiplier"
#: The learning rate in the weights' precision, where Keras' variable for it has less.
TYPED_RATE = "typed_rate"
#: Live options that have one value for all weights.
UNGROUPED = ("global_clipnorm", "loss_scale_factor")
_OWN_LINES = (IS_SET, RATE_MULTIPLIER, TYPED_RATE)
#: Keras' wrappers copy variables from a file by position, and raise where a shape differs. So the
#: variable has this many lines, whatever the algorithm.
_LINES = 24


class Membership(NamedTuple):
    """Which values apply to one weight."""

    group: int | None = None
    decays: bool = True


class Settings:
    def __init__(self, options: dict[str, Option]) -> None:
        self.options = options
        self.values: dict[str, Any] = {}
        self.groups: list[Group] = []
        self.exclusions = Members()
        self.typed_rate = 0.0
        #: What a schedule's rates are multiplied by.
        self.rate_scale = 1.0
        #: The live options that a rule has read from `self`, so that its graph holds their values.
        self.baked: set[str] = set()
        self.is_tracing = False
        self._lines = {
            name: [f"{name}.{part}" for part in range(option.width)]
            for name, option in options.items()
            if option.width
        }
        used = (*_OWN_LINES, *(line for each in self._lines.values() for line in each))
        #: The names of the hyperparameter variable's lines.
        self.lines = (*used, *(f"unused.{line}" for line in range(len(used), _LINES)))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        earlier, self.is_tracing = self.is_tracing, True
        try:
            yield
        finally:
            self.is_tracing = earlier

    def structure(self) -> dict[str, Any]:
        """All that a compiled step depends on."""
        return {
            name: value if name in self.baked else self.options[name].structure(value)
            for name, value in self.values.items()
        }

    def for_step(self) -> dict[str, Any]:
        """Each live option as a rule sees it."""
        return {
            name: self.options[name].for_step(list(map(nodes.setting, lines)))
            for name, lines in self._lines.items()
        }

    def encode(self, memberships: Iterable[Membership]) -> np.ndarray:
        """The hyperparameter variable: the optimizer's own numbers first, then each weight's."""
        everyone = [Membership(), *memberships]
        numbers = {each: self._numbers(each) for each in set(everyone)}
        return np.array([numbers[each] for each in everyone], "float64").T

    def _numbers(self, membership: Membership) -> list[float]:
        group = Group() if membership.group is None else self.groups[membership.group]
        # An algorithm may have a second decay, such as Muon's `adam_weight_decay`.
        decays = [name for name in self._lines if name.endswith("weight_decay")]
        values = dict(self.values)
        if "weight_decay" in group.options:
            values |= dict.fromkeys(decays, group.options["weight_decay"])
        values |= group.options | dict.fromkeys(() if membership.decays else decays, 0.0)
        encoded = (self.options[name].encode(values[name]) for name in self._lines)
        own = (1.0, self.rate_scale * group.rate_multiplier, self.typed_rate)
        numbers = [*own, *(number for each in encoded for number in each)]
        return numbers + [0.0] * (len(self.lines) - len(numbers))

    def follow(self, stored: np.ndarray) -> None:
        """Take over the numbers that were overwritten from outside, as by `set_weights`."""
        expected = self.encode(())[:, 0].astype(stored.dtype)
        changed = {line for line, a, b in zip(self.lines, stored, expected, strict=True) if a != b}
        numbers = dict(zip(self.lines, stored.tolist(), strict=True))
        if RATE_MULTIPLIER in changed:
            self.rate_scale = numbers[RATE_MULTIPLIER]
        if TYPED_RATE in changed:
            self.typed_rate = numbers[TYPED_RATE]
        for name, lines in self._lines.items():
            if changed.intersection(lines):
                self.values[name] = self.options[name].decode([numbers[line] for line in lines])
