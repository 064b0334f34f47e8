"""Describes a weight for tracing: its shape, its dtype, and the variables that are kept for it."""

from collections.abc import Collection, Mapping
from typing import Any

from keras_optim.lowering.program import Program
from keras_optim.rules.graph import Graph
from keras_optim.rules.rule import Slot, Weight
from keras_optim.state import storage

WEIGHT, SUM, AVERAGE = "weight", "gradient_sum", "average"
#: A copy of the weight after the last update, for detecting assignments from outside. It also keeps
#: the training weight while the model holds the rule's own average.
LAST_WEIGHT = "last_weight"
_SLOT = "slot."


def slot_key(name: str) -> str:
    """Slots have a namespace of their own, so that a rule may call them anything."""
    return _SLOT + name


class WeightSpec:
    """A weight's shape, dtype and slots. Weights that agree in those share one spec.

    Args:
        is_overwritten: Keras' `overwrite_with_gradient`, which a float8 layer's scales have.
        has_own_average: Whether the rule has averaged weights of its own, as Schedule-Free does.
        exact_slots: Further slots to keep in full precision under a compact `state_dtype`.
    """

    def __init__(
        self,
        weight: Weight,
        dtype: str,
        is_overwritten: bool,
        slots: Mapping[str, Slot],
        options: Mapping[str, Any],
        has_own_average: bool = False,
        exact_slots: Collection[str] = (),
    ) -> None:
        self.weight = weight
        self.dtype = dtype
        self.compute_dtype = storage.working_dtype(dtype)
        self.is_overwritten = is_overwritten
        self.slots = dict(slots)
        shape, compact = weight.shape, options.get("state_dtype")
        self.is_compact = compact in ("bfloat16", "int8")

        def like_the_weight(name: str) -> storage.Plain:
            if is_overwritten:
                return storage.Plain(name, shape, dtype)
            return storage.of_weight(name, shape, dtype, compact)

        #: How each value is stored, the weight's own included.
        self.values = {WEIGHT: like_the_weight(WEIGHT)}
        for name, slot in self.slots.items():
            self.values[slot_key(name)] = storage.of_slot(
                slot_key(name),
                shape if slot.shape is None else tuple(slot.shape),
                dtype,
                compact if slot.may_be_compact and name not in exact_slots else None,
            )
        if options["gradient_accumulation_steps"]:
            self.values[SUM] = storage.Plain(SUM, shape, self.compute_dtype)
        if options["use_ema"]:
            # In the weight's dtype, because Keras' `SwapEMAWeights` exchanges the two.
            self.values[AVERAGE] = like_the_weight(AVERAGE)
        #: The slots that are initialised from the weight, and so are reset if it is reassigned.
        self.slots_from_weight = [name for name, slot in self.slots.items() if callable(slot.start)]
        if self.slots_from_weight or (has_own_average and not is_overwritten):
            self.values[LAST_WEIGHT] = storage.Plain(LAST_WEIGHT, shape, dtype)
        #: A node for each variable.
        self.variables = {
            key: node for each in self.values.values() for key, node in each.inputs.items()
        }
        #: Gives the weight in full precision.
        self.widening = Program(Graph({WEIGHT: self.values[WEIGHT].load()}), self.compute_dtype)
