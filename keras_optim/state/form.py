"""All that a weight's graph depends on, and what is kept for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_optim.lowering.arrays import NUMPY
from keras_optim.lowering.program import Program
from keras_optim.rules import node as nodes
from keras_optim.rules.graph import Graph
from keras_optim.rules.rule import Slot, Weight
from keras_optim.state import storage

WEIGHT, SUM, AVERAGE = "weight", "gradient_sum", "average"
_SLOT = "slot."


def slot_key(name: str) -> str:
    """Slots have a namespace of their own, so that a rule may call them anything."""
    return _SLOT + name


class Form:
    """Shared by weights that are alike. `is_overwritten` marks a float8 layer's scales, which
    take their gradient as their next value."""

    def __init__(
        self,
        weight: Weight,
        dtype: str,
        is_overwritten: bool,
        slots: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self.weight = weight
        self.dtype = dtype
        self.compute_dtype = storage.working_dtype(dtype)
        self.is_overwritten = is_overwritten
        self.slots = {
            n: each if isinstance(each, Slot) else Slot(each) for n, each in slots.items()
        }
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
                compact if slot.may_be_compact else None,
            )
        if options["gradient_accumulation_steps"]:
            self.values[SUM] = storage.Plain(SUM, shape, self.compute_dtype)
        if options["use_ema"]:
            # In the weight's dtype, because Keras' `SwapEMAWeights` exchanges the two.
            self.values[AVERAGE] = like_the_weight(AVERAGE)
        #: A node for each variable.
        self.variables = {
            k: node for each in self.values.values() for k, node in each.inputs.items()
        }
        #: Gives the weight in full precision.
        self.widening = Program(Graph({WEIGHT: self.values[WEIGHT].load()}), self.compute_dtype)

    def decode(self, name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """A value in full precision, from the arrays of its variables."""
        return _compute({name: self.values[name].load()}, arrays)[name]

    def encode(self, name: str, value: np.ndarray) -> dict[str, np.ndarray]:
        held = self.values[name]
        given = nodes.tensor("value", held.main.shape, held.compute_dtype, held.compute_dtype)
        zeros = {key: np.zeros(node.shape, node.dtype) for key, node in held.inputs.items()}
        inputs = {**zeros, "value": np.asarray(value, held.compute_dtype), storage.PHASE: 0.0}
        return _compute(held.store(given), inputs)


def _compute(outputs: dict[str, nodes.Node], inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return Program(Graph(outputs), "float64").run(NUMPY, inputs)
