"""Combines a modifier with the rule that it wraps, to give one rule."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from keras_optim.rules.node import as_node
from keras_optim.rules.rule import (
    Formulas,
    Outcome,
    Rule,
    Scalars,
    Slot,
    Slots,
    Step,
    Tensor,
    Update,
    Weight,
    as_slots,
    checked,
    overrides,
)


class ModifierFormulas(Formulas):
    """The methods that define a modifier. It may also declare slots and scalars, as a rule does."""

    def modify_gradient(self, gradient: Tensor, step: Step) -> Tensor:
        """The gradient that the wrapped optimizer gets. Any clipping has been done."""
        return gradient

    def modify(self, change: Tensor, gradient: Tensor, slots: Slots, step: Step) -> Update:
        """The change to make in place of the wrapped optimizer's, and the modifier's own slots.

        `step.weight + change` is the weight that the wrapped optimizer would leave. So
        `step.weight` has had any decoupled decay, and `step.old_weight` has not.
        """
        return Update(change)


def modified(inner: Rule, outer: ModifierFormulas) -> Rule:
    name = type(outer).__name__
    if overrides(outer, "averaged_weight") and inner.averaged_weight:
        raise ValueError(
            f"{name} can't wrap {inner.name}: each keeps its own average of the weights, and a "
            "model can be evaluated with only one."
        )

    def joined(theirs: Mapping[str, Any], own: Mapping[str, Any], kind: str) -> dict[str, Any]:
        if shared := theirs.keys() & own.keys():
            raise ValueError(f"{name} can't wrap {inner.name}: both have a {kind} `{min(shared)}`.")
        return {**theirs, **own}

    def own_slots(weight: Weight) -> dict[str, Slot]:
        return as_slots(outer.slots_for(weight._replace(matrix=weight.layer_matrix)))

    def own_step(step: Step, **more: Any) -> Step:
        return Step(vars(step) | {"matrix": step.layer_matrix} | more)

    def split(slots: Slots, step: Step) -> tuple[Slots, Slots]:
        weight = Weight(step.weight.shape, step.matrix, step.on_accelerator, step.layer_matrix)
        own = {key: slots[key] for key in own_slots(weight)}
        return {key: value for key, value in slots.items() if key not in own}, own

    def apply(gradient: Tensor, slots: Slots, step: Step) -> Outcome:
        theirs, own = split(slots, step)
        outcome = inner.apply(outer.modify_gradient(gradient, own_step(step)), theirs, step)
        after = own_step(step, weight=outcome.decayed, old_weight=step.weight)
        update = checked(outer.modify(outcome.change, gradient, dict(own), after), own, "modify")
        if update.change is not outcome.change:
            change = as_node(update.change)
            outcome = outcome._replace(weight=outcome.decayed + change, change=change)
        return outcome._replace(slots=outcome.slots | own | update.slots)

    def totals(gradient: Tensor, slots: Slots, step: Step) -> dict[str, Tensor]:
        (theirs, own), given = split(slots, step), outer.modify_gradient(gradient, own_step(step))
        sums = inner.totals(given, theirs, step) if inner.totals else {}
        return joined(sums, outer.totals(gradient, own, own_step(step)), "total")

    def averaged_weight(slots: Slots, step: Step) -> Tensor | None:
        theirs, own = split(slots, step)
        if inner.averaged_weight:
            return inner.averaged_weight(theirs, step)
        return outer.averaged_weight(own, own_step(step))

    def both(theirs: Callable[[Step], Scalars], own: Callable[[Step], Scalars]) -> Any:
        return lambda step: joined(theirs(step), own(step), "scalar")

    has_average = inner.averaged_weight or overrides(outer, "averaged_weight")
    return dataclasses.replace(
        inner,
        name=f"{name}({inner.name})",
        slots=lambda weight: joined(inner.slots(weight), own_slots(weight), "slot"),
        kept=joined(inner.kept, outer.initial_scalars(), "scalar"),
        totals=totals if inner.totals or overrides(outer, "totals") else None,
        carry=both(inner.carry, outer.carry),
        prepare=both(inner.prepare, outer.prepare),
        apply=apply,
        averaged_weight=averaged_weight if has_average else None,
        may_skip_rows=False,
    )
