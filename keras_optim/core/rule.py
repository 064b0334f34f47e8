"""The values that an algorithm's rule takes and returns."""

from typing import TYPE_CHECKING, Any

from keras_optim.backends.base import Scalars, Tensor

#: One weight's state, by slot name.
Slots = dict[str, Tensor]


class Step:
    """The scalars of one update, as attributes.

    They are `count` (the update's number, from 1), `learning_rate`, each numeric option under
    its own name, and whatever the optimizer's `prepare` returned.
    """

    def __init__(self, scalars: Scalars) -> None:
        for name, value in scalars.items():
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Update:
    """What a rule returns: the change to add to the weight, and the slots' next values."""

    def __init__(self, change: Tensor, **slots: Tensor) -> None:
        self.change = change
        self.slots = slots
