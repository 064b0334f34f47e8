"""Measuring what an optimizer's last update did, for ours and for Keras' own."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable
from keras_optim.core import ops, step, stock
from keras_optim.core.families import AdamFamily
from keras_optim.core.optimizer import Optimizer
from keras_optim.core.recipe import widen, working_dtype
from keras_optim.core.rule import Step

_MOMENTS = ("first_moment", "second_moment")
#: Which of its moments each of Keras' optimizers divides by `1 − βᵗ`.
_STOCK_CORRECTIONS = {
    **dict.fromkeys(("Adam", "AdamW", "Lamb"), ("first", "second")),
    "Adamax": ("first",),
}

#: Weights before an update, by the `id` of their variable.
Snapshot = dict[int, Tensor]


class Inspector:
    """Reads one optimizer that is not a wrapper.

    Where the change follows from the new slots, it is replayed from them. Otherwise it is the
    difference from a snapshot of the weights, with the decay added back.
    """

    @classmethod
    def of(cls, optimizer: keras.Optimizer) -> "Inspector":
        """The optimizer's own inspector, so that its function is compiled once."""
        return vars(optimizer).setdefault("_keras_optim_inspector", cls(optimizer))

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer
        self.batches_per_update = optimizer.gradient_accumulation_steps or 1
        self.counter = stock.batch_counter(optimizer)
        self._is_ours = isinstance(optimizer, Optimizer)
        self.replays = (
            getattr(type(optimizer), "rule", None) is AdamFamily.rule
            and optimizer.elementwise
            and not optimizer.lazy
        )
        self._measure = None

    def updates(self) -> int:
        return int(self.counter.numpy()) // self.batches_per_update

    def rate_variable(self) -> Variable | None:
        """A variable that holds the last update's rate, if the built optimizer has one."""
        if self._is_ours:
            return self.optimizer._built_state().applied_rate
        source = stock.rate_source(self.optimizer)
        return source if isinstance(source, keras.Variable) else None

    def scheduled_rate(self, batches: int) -> float:
        """The rate that one of Keras' optimizers got from its schedule for the last update."""
        source = stock.rate_source(self.optimizer)
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            return float(source(batches - batches % self.batches_per_update - 1))
        return float(source())

    def snapshot(self, weights: Sequence[Variable]) -> Snapshot | None:
        """Call this before a single update. None if the difference is unneeded or would mislead."""
        optimizer = self.optimizer
        if optimizer.built:
            weights = stock.weights(optimizer)
        overwrites = optimizer.use_ema and optimizer.ema_overwrite_frequency
        if self.replays or overwrites or not weights or any(w.constraint for w in weights):
            return None
        return {id(weight): backend.copy(self._value(weight)) for weight in weights}

    def _value(self, weight: Variable) -> Tensor:
        if self._is_ours and self.optimizer.built:
            return widen(backend.read_all(self.optimizer._parameters_of([weight])[0].value))
        return backend.cast(backend.read(weight), working_dtype(backend.dtype_of(weight)))

    def measure(self, before: Snapshot | None, rate: float) -> dict[str, float]:
        """The metrics of the last update. What the optimizer does not have is left out."""
        optimizer, weights = self.optimizer, stock.weights(self.optimizer)
        if self._measure is None:
            self._measure = backend.compile_reader(self._read, [*optimizer.variables, *weights])
        starts = before and [before.get(id(weight)) for weight in weights]
        if not starts or any(start is None for start in starts):
            starts = None
        shrinks = getattr(optimizer, "weight_decay_mode", "decoupled") == "decoupled"
        shrinkage = np.array(rate * (optimizer.weight_decay or 0.0) * shrinks, "float32")
        values = {name: float(value) for name, value in self._measure(starts, shrinkage).items()}

        corrections = {which: values.pop(which, None) for which in ("first", "second")}
        for which in _STOCK_CORRECTIONS.get(stock.algorithm(optimizer) or "", ()):
            beta = optimizer.beta_1 if which == "first" else optimizer.beta_2
            corrections[which] = 1 - beta ** self.updates()
        for which, correction in corrections.items():
            if correction and f"{which}_moment_norm" in values:
                values[f"corrected_{which}_moment_norm"] = (
                    values[f"{which}_moment_norm"] / correction
                )
        if corrections["first"]:
            values["correction_factor"] = (
                math.sqrt(corrections["second"] or 1) / corrections["first"]
            )
        return values

    def _read(self, starts: list[Tensor] | None, shrinkage: Tensor) -> dict[str, Tensor]:
        values = {f"{name}_norm": _norm(slots) for name, slots in self._moments().items() if slots}
        if isinstance(self.optimizer, AdamFamily):
            values |= self._replay()
        if starts is not None:
            values["update_norm"] = _norm(self._differences(starts, shrinkage))
        return values

    def _moments(self) -> dict[str, list[Tensor]]:
        if self._is_ours:
            parameters = self.optimizer._built_state().parameters
            lists = {name: [p.slots.get(name) for p in parameters] for name in _MOMENTS}
        else:
            lists = stock.state(self.optimizer)
        return {
            name: [backend.read(slot) for slot in lists.get(name, ()) if slot is not None]
            for name in _MOMENTS
        }

    def _replay(self) -> dict[str, Tensor]:
        optimizer, state = self.optimizer, self.optimizer._built_state()
        count = backend.scalar(backend.read(self.counter)) // self.batches_per_update
        scalars = step.scalars_for(optimizer, state, count, backend.read(state.applied_rate))
        scalars |= optimizer.prepare(Step(scalars))
        values = {which: scalars[f"{which}_correction"] for which in ("first", "second")}
        if self.replays:
            steps = {d: Step(backend.cast_scalars(scalars, d)) for d in {"float32", state.dtype}}
            values["update_norm"] = _norm(
                [
                    optimizer.change(backend.read_all(p.slots), steps[working_dtype(p.dtype)])
                    for p in state.parameters
                    if p.slots
                ]
            )
        return values

    def _differences(self, starts: list[Tensor], shrinkage: Tensor) -> list[Tensor]:
        differences = []
        for weight, start in zip(stock.weights(self.optimizer), starts, strict=True):
            if getattr(weight, "overwrite_with_gradient", False):
                continue
            difference = self._value(weight) - start
            if self._is_ours:
                [parameter] = self.optimizer._parameters_of([weight])
                decays = parameter.decays
            else:
                decays = stock.decays(self.optimizer, weight)
            if decays:
                difference = difference + backend.cast(shrinkage, backend.dtype_of(start)) * start
            differences.append(difference)
        return differences


def _norm(tensors: list[Tensor]) -> Tensor:
    dtype = "float64" if "float64" in map(backend.dtype_of, tensors) else "float32"
    return ops.sqrt(backend.total(backend.squared_norms(tensors, dtype)))
