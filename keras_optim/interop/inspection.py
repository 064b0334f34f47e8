"""Measuring what an optimizer's last update did, for ours and for Keras' own."""

import functools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable
from keras_optim.interop import keras_internals
from keras_optim.lowering.lowered import Lowered
from keras_optim.optimizers.base import Optimizer
from keras_optim.rules import ops
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import as_node
from keras_optim.state.form import Form, slot_key
from keras_optim.state.storage import working_dtype
from keras_optim.step.stepper import Stepper, add_up, run_all

_MOMENTS = ("first_moment", "second_moment")
_FIELDS = ("update_norm", "first_moment_norm", "second_moment_norm", "first", "second")
_ABSENT = -1.0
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

    width = len(_FIELDS)

    @classmethod
    def of(cls, optimizer: keras.Optimizer) -> "Inspector":
        """The optimizer's own inspector, so that its function is compiled once."""
        return vars(optimizer).setdefault("_keras_optim_inspector", cls(optimizer))

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer
        self.batches_per_update = optimizer.gradient_accumulation_steps or 1
        self.counter = keras_internals.batch_counter(optimizer)
        self._is_ours = isinstance(optimizer, Optimizer)
        self.replays = self._is_ours and _can_replay(optimizer)
        self._compiled: Callable[..., Tensor] | None = None

    def rate_variable(self) -> Variable | None:
        """A variable that holds the last update's rate, if the built optimizer has one."""
        if self._is_ours:
            return self.optimizer.stepper.state.applied_rate
        source = keras_internals.rate_source(self.optimizer)
        return source if isinstance(source, keras.Variable) else None

    def scheduled_rate(self, batches: int) -> float:
        """The rate that one of Keras' optimizers got from its schedule for the last update."""
        source = keras_internals.rate_source(self.optimizer)
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            return float(source(batches - batches % self.batches_per_update - 1))
        return float(source())

    def _takes_differences(self, weights: Sequence[Variable]) -> bool:
        """False if the difference of the weights is not needed, or would mislead."""
        overwrites = self.optimizer.use_ema and self.optimizer.ema_overwrite_frequency
        return not (self.replays or overwrites or any(weight.constraint for weight in weights))

    def snapshot(self, weights: Sequence[Variable]) -> Snapshot:
        """Call this before a single update, with the model's weights. It may not be built yet."""
        if self.optimizer.built:
            weights = keras_internals.weights(self.optimizer)
        if not self._takes_differences(weights):
            return {}
        return {id(weight): backend.copy(self._value(weight)) for weight in weights}

    def starts(self) -> list[Tensor] | None:
        return list(self.snapshot(()).values()) or None

    def _value(self, weight: Variable) -> Tensor:
        value = backend.arrays.cast(backend.read(weight), working_dtype(backend.dtype_of(weight)))
        if not (self._is_ours and self.optimizer.built) or backend.dtype_of(value) == weight.dtype:
            return value
        stepper = self.optimizer.stepper
        return stepper.value_of(next(p for p in stepper.state.parameters if p.weight is weight))

    def measure(self, before: Snapshot, rate: float, updates: int) -> dict[str, float]:
        """The metrics of the last update, which was number `updates`."""
        weights = keras_internals.weights(self.optimizer)
        if self._compiled is None:
            self._compiled = backend.compile_reader(
                self.read, [*self.optimizer.variables, *weights]
            )
        is_complete = all(id(weight) in before for weight in weights)
        starts = [before[id(weight)] for weight in weights] if is_complete else None
        vector = self._compiled(starts, np.array(rate, "float32"))
        return self.metrics(keras.ops.convert_to_numpy(vector), updates)

    def metrics(self, vector: np.ndarray, updates: int) -> dict[str, float]:
        """Name what `read` returned. What the optimizer does not have is left out."""
        values = {name: v for name, v in zip(_FIELDS, vector.tolist(), strict=True) if v != _ABSENT}
        corrections = {which: values.pop(which, None) for which in ("first", "second")}
        for which in _STOCK_CORRECTIONS.get(keras_internals.algorithm(self.optimizer) or "", ()):
            beta = self.optimizer.beta_1 if which == "first" else self.optimizer.beta_2
            corrections[which] = 1 - beta**updates
        for which, correction in corrections.items():
            if correction and (raw := values.get(f"{which}_moment_norm")) is not None:
                values[f"corrected_{which}_moment_norm"] = raw / correction
        if first := corrections["first"]:
            values["correction_factor"] = math.sqrt(corrections["second"] or 1) / first
        return values

    def read(self, starts: list[Tensor] | None, rate: Tensor) -> Tensor:
        """The measurements as one vector. This runs on the device, and may be compiled."""
        if self._is_ours:
            values, shrinkages = _read_ours(self.optimizer.stepper, self.replays)
        else:
            values, shrinkages = self._read_keras(rate)
        if starts is not None:
            differences = [
                self._value(weight)
                - start
                + backend.arrays.cast(share, backend.dtype_of(start)) * start
                for weight, start, share in zip(
                    keras_internals.weights(self.optimizer), starts, shrinkages, strict=True
                )
                if not getattr(weight, "overwrite_with_gradient", False)
            ]
            values["update_norm"] = _norm(differences)
        fields = [backend.arrays.cast(values.get(name, _ABSENT), "float32") for name in _FIELDS]
        return keras.ops.stack(list(map(keras.ops.convert_to_tensor, fields)))

    def _read_keras(self, rate: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        optimizer, lists = self.optimizer, keras_internals.state(self.optimizer)
        moments = {name: [s for s in lists.get(name, ()) if s is not None] for name in _MOMENTS}
        values = {f"{n}_norm": _norm(list(map(backend.read, s))) for n, s in moments.items() if s}
        shrinkage = backend.arrays.cast(rate, "float32") * (optimizer.weight_decay or 0.0)
        weights = keras_internals.weights(optimizer)
        return values, [shrinkage * float(keras_internals.decays(optimizer, w)) for w in weights]


def _can_replay(optimizer: Optimizer) -> bool:
    recipe, form = optimizer.sample_recipe()
    is_uniform = type(optimizer).slots_for is Optimizer.slots_for
    return is_uniform and not recipe.options.get("lazy") and recipe.replay(form) is not None


class _Measures:
    """The graphs that measure an optimizer of ours."""

    def __init__(self, stepper: Stepper, replays: bool) -> None:
        recipe, parameters = stepper.recipe, stepper.state.parameters

        @functools.cache
        def squares(form: Form) -> Graph:
            names = [name for name in _MOMENTS if name in form.slots]
            tensors = {f"{name}_norm": form.values[slot_key(name)].load() for name in names}
            if replays and (change := recipe.replay(form)) is not None:
                tensors["update_norm"] = change
            return Graph({name: ops.sum_of_squares(each) for name, each in tensors.items()})

        self.jobs = stepper.planner.jobs((squares(each.form), each, None) for each in parameters)
        scalars = recipe.scalars_of_last_update()
        wanted = {which: scalars.get(f"{which}_correction") for which in ("first", "second")}
        shrinks = recipe.options["weight_decay_mode"] == "decoupled" and not recipe.has_totals
        wanted["shrinkage"] = scalars["shrinkage"] * shrinks
        graph = Graph({name: as_node(each) for name, each in wanted.items() if each is not None})
        places = range(1 + len(parameters))
        self.scalars = Lowered(graph, stepper.tables.layout, [1] * len(places), places)


def _read_ours(stepper: Stepper, replays: bool) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Also returns the share that decay took from each weight."""
    if "measures" not in stepper.cache:
        stepper.cache["measures"] = _Measures(stepper, replays)
    measures, state = stepper.cache["measures"], stepper.state
    finished = backend.read_for_host(state.counter) // stepper.batches_per_update - 1
    table, _ = stepper.tables.at(finished, rate=backend.read_for_host(state.applied_rate))
    sums = add_up(run_all(measures.jobs, (), table))
    values = {name: backend.arrays.apply("sqrt", total) for name, total in sums.items()}
    scalars = backend.evaluate_settings(measures.scalars, table)
    shrinkages = scalars.pop("shrinkage")
    values |= {name: vector[0] for name, vector in scalars.items()}
    return values, [shrinkages[each.place] for each in state.parameters]


def _norm(tensors: list[Tensor]) -> Tensor:
    arrays = backend.arrays
    dtype = "float64" if "float64" in map(backend.dtype_of, tensors) else "float32"
    squares = [arrays.squares(arrays.cast(x, dtype), tuple(range(len(x.shape)))) for x in tensors]
    return arrays.apply(
        "sqrt", functools.reduce(lambda a, b: a + backend.arrays_beside(a).from_host(b), squares)
    )
