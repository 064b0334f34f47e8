"""`Formulas`, the methods that define an optimizer, and `Rule`, which holds them for tracing."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from keras_optim.rules import ops
from keras_optim.rules.graph import in_order, substitute
from keras_optim.rules.matrix import Matrix
from keras_optim.rules.node import Node, as_node
from keras_optim.rules.operations import Shape

#: A symbolic tensor: it has a `shape`, but no values.
Tensor = Node
#: One weight's state, by slot name.
Slots = dict[str, Node]
Scalars = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Slot:
    """A tensor of optimizer state for one weight, such as Adam's first moment.

    Args:
        start: The initial value: a number, or a function of the weight. A function is applied at
            the first update, and again wherever other code has since changed the weight.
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
    """A weight's shape, its view as a matrix and its kind of device, for choosing its slots.

    `layer_matrix` is the matrix that its layer uses, even if the optimizer treats it as a vector.
    """

    shape: Shape
    #: None for a bias or a gain, and for an optimizer that is not a `MatrixOptimizer`.
    matrix: Matrix | None = None
    #: False on a CPU.
    on_accelerator: bool = False
    #: What a modifier gets as `matrix`, whatever the wrapped optimizer makes of the weight.
    layer_matrix: Matrix | None = None


class Step:
    """The inputs of a rule besides its gradient and slots.

    It has `count` (the number of this weight's update, from 1), `learning_rate`, each numeric
    option by its name, the kept scalars, the `totals`, and what `carry` and `prepare` returned.
    In per-weight methods, `weight` is its value after any decoupled decay, `matrix` is its
    `Matrix`, `is_first` says whether it has not been updated before, and `on_accelerator`
    whether it is on another device than a CPU. The tracer makes it, from a dict of those `values`.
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


class Outcome(NamedTuple):
    """The result of updating one weight. `weight` is `decayed + change`, to rounding."""

    weight: Tensor
    #: The weight after decoupled decay alone.
    decayed: Tensor
    change: Tensor
    slots: Slots


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's `Formulas` as plain functions. A modifier wraps one `Rule` to make another."""

    name: str
    slots: Callable[[Weight], dict[str, Slot]]
    #: The starting value of each scalar that is kept between updates.
    kept: Mapping[str, float]
    totals: Callable[[Tensor, Slots, Step], dict[str, Tensor]] | None
    carry: Callable[[Step], Scalars]
    prepare: Callable[[Step], Scalars]
    apply: Callable[[Tensor, Slots, Step], Outcome]
    averaged_weight: Callable[[Slots, Step], Tensor | None] | None
    rate_in_effect: Callable[[Step], Any]
    decays_itself: bool
    ignores_zeros: bool
    #: False once a modifier may move rows that have no gradient.
    may_skip_rows: bool = True


class Formulas:
    """The methods that define an algorithm. Only `rule` is required."""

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
        """Tensors to sum over all weights before the update. Later methods see the sums."""
        return {}

    def carry(self, step: Step) -> Scalars:
        """Update the scalars of `initial_scalars`. `step` has their values from the last update."""
        return {}

    def prepare(self, step: Step) -> Scalars:
        """Scalars that are derived for `rule` and not kept, such as bias corrections."""
        return {}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        raise NotImplementedError(f"{type(self).__name__} must define `rule`")

    def rescale(self, change: Tensor, weight: Tensor, step: Step) -> Tensor:
        """Rescale the rule's change just before it is applied, as Lamb's trust ratio does."""
        return change

    def averaged_weight(self, slots: Slots, step: Step) -> Tensor | None:
        """The value to evaluate with, if that is not `step.weight`. `step` has the options."""
        return None

    def rate_in_effect(self, step: Step) -> Any:
        """The rate to log for an update. `step` is as `carry` gets it, but has no `totals`."""
        return step.learning_rate

    def ignores_zeros(self) -> bool:
        """Whether a zero gradient leaves weight and slots as they are."""
        return False


def overrides(formulas: Formulas, method: str) -> bool:
    return getattr(type(formulas), method) is not getattr(Formulas, method)


def as_slots(declared: Mapping[str, Any]) -> dict[str, Slot]:
    return {name: each if isinstance(each, Slot) else Slot(each) for name, each in declared.items()}


def checked(update: Any, slots: Slots, method: str) -> Update:
    if not isinstance(update, Update):
        raise TypeError(f"`{method}` must return an `Update`, not {type(update).__name__}")
    if unknown := update.slots.keys() - slots.keys():
        raise ValueError(f"`{method}` returned the slot '{min(unknown)}', but has {list(slots)}")
    return update


def rule_of(formulas: Formulas, decay_mode: str) -> Rule:
    """The rule that a class defines, with weight decay applied in that `weight_decay_mode`."""

    def apply(gradient: Tensor, slots: Slots, step: Step) -> Outcome:
        old = weight = step.weight
        is_decoupled = decay_mode == "decoupled"
        if is_decoupled and not formulas.decays_itself:
            weight = weight - step.shrinkage * weight
        own = Step(vars(step) | {"weight": weight})
        update = checked(formulas.rule(gradient, dict(slots), own), slots, "rule")
        change = (
            update.change - step.shrinkage * weight if decay_mode == "update" else update.change
        )
        change = as_node(formulas.rescale(change, weight, own))
        outcome = Outcome(weight + change, weight, change, slots | update.slots)
        if is_decoupled and formulas.decays_itself:
            plain = _without_decay(change)
            outcome = outcome._replace(decayed=weight + (change - plain), change=plain)
        if (is_touched := step.is_touched) is None:
            return outcome
        kept = functools.partial(ops.where, is_touched)
        new_slots = {name: kept(value, slots[name]) for name, value in outcome.slots.items()}
        return Outcome(
            kept(outcome.weight, old),
            kept(outcome.decayed, old),
            kept(outcome.change, 0),
            new_slots,
        )

    return Rule(
        name=type(formulas).__name__,
        slots=lambda weight: as_slots(formulas.slots_for(weight)),
        kept=formulas.initial_scalars(),
        totals=formulas.totals if overrides(formulas, "totals") else None,
        carry=formulas.carry,
        prepare=formulas.prepare,
        apply=apply,
        averaged_weight=formulas.averaged_weight
        if overrides(formulas, "averaged_weight")
        else None,
        rate_in_effect=formulas.rate_in_effect,
        decays_itself=formulas.decays_itself,
        ignores_zeros=formulas.ignores_zeros(),
    )


def _without_decay(change: Tensor) -> Tensor:
    """The change with `weight_decay` set to 0, for a rule that applies the decay itself."""
    decays = (
        node
        for node in in_order([change])
        if node.op == "input" and node.is_scalar and node.detail.endswith("weight_decay.0")
    )
    return substitute({"": change}, dict.fromkeys(decays, as_node(0.0)))[""]
