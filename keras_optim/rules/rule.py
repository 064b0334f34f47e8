"""What an algorithm defines, and the values that it takes and returns."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from keras_optim.rules.matrix import Matrix
from keras_optim.rules.node import Node
from keras_optim.rules.operations import Shape

#: A symbol for a tensor, which has a `shape`.
Tensor = Node
#: One weight's state, by slot name.
Slots = dict[str, Node]
Scalars = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Slot:
    """A tensor that is kept for a weight.

    Args:
        start: A number, or a function of the weight as it is at its first update.
        shape: By default the weight's.
        exact: True keeps it in full precision whatever the `state_dtype`, as a slot with a shape
            or a starting function always is.
    """

    start: float | Callable[[Tensor], Tensor] = 0.0
    shape: Shape | None = None
    exact: bool = False

    @property
    def may_be_compact(self) -> bool:
        return not (self.exact or self.shape is not None or callable(self.start))


class Weight(NamedTuple):
    """What is known of a weight before it is read."""

    shape: Shape
    #: None for a bias or a gain, and for an optimizer that is not a `MatrixOptimizer`.
    matrix: Matrix | None = None
    #: False on a CPU.
    on_accelerator: bool = False


class Step:
    """What a rule knows besides its gradient and slots, as attributes.

    Its `values` are `count` (the number of this weight's update, from 1), `learning_rate`, each
    numeric option by its name, the kept scalars, the `totals`, and what `carry` and `prepare`
    returned. Where one weight is at hand, `weight` is its value after any decoupled decay,
    `matrix` is its `Matrix`, `is_first` says whether it has not been updated before, and
    `on_accelerator` whether it is on another device than a CPU.
    """

    def __init__(self, values: Scalars) -> None:
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Update:
    """What a rule returns: the change to add to the weight, and the slots' next values."""

    def __init__(self, change: Tensor, **slots: Tensor) -> None:
        self.change = change
        self.slots = slots


class Rule:
    """An algorithm. Only `rule` is required."""

    #: True if `rule` applies decoupled decay itself, from `step.weight_decay`.
    decays_itself: ClassVar[bool] = False

    def initial_slots(self) -> dict[str, Any]:
        """The tensors kept for every weight: by name, a starting value or a `Slot`."""
        return {}

    def slots_for(self, weight: Weight) -> dict[str, Any]:
        """Like `initial_slots`, for slots that depend on the weight's shape."""
        return self.initial_slots()

    def initial_scalars(self) -> dict[str, float]:
        """The name and starting value of each scalar kept from one update to the next."""
        return {}

    def totals(self, gradient: Tensor, slots: Slots, step: Step) -> dict[str, Tensor]:
        """Tensors to sum over all weights before any moves. The later methods see the sums."""
        return {}

    def carry(self, step: Step) -> Scalars:
        """The values of the kept scalars for this update, given the last update's."""
        return {}

    def prepare(self, step: Step) -> Scalars:
        """Further scalars for `rule`."""
        return {}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        raise NotImplementedError(f"{type(self).__name__} must define `rule`")

    def rescale(self, change: Tensor, weight: Tensor, step: Step) -> Tensor:
        """Adapt the rule's change to the weight that it is about to be added to."""
        return change

    def averaged_weight(self, slots: Slots, step: Step) -> Tensor | None:
        """The value to evaluate with, if that is not `step.weight`. `step` has the options."""
        return None

    def ignores_zeros(self) -> bool:
        """Whether a zero gradient leaves weight and slots as they are."""
        return False
