"""Measuring an optimizer's last update from outside its step, for ours and for Keras' own."""

import functools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import keras_internals
from keras_optim.lowering.lowered import Lowered
from keras_optim.rules import ops
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import as_node
from keras_optim.state.spec import WeightSpec, slot_key
from keras_optim.state.state import HISTORY_SCALARS
from keras_optim.state.storage import working_dtype
from keras_optim.step.stepper import Stepper, add_up, run_all

_MOMENTS = ("first_moment", "second_moment")
#: A reading starts with the moments' squared norms, and the corrections that they are divided by.
_FIELDS = (*_MOMENTS, "first", "second")
_ABSENT = -1.0
#: Which of its moments each of Keras' optimizers divides by `1 − βᵗ`.
_STOCK_CORRECTIONS = {
    **dict.fromkeys(("Adam", "AdamW", "Lamb"), ("first", "second")),
    "Adamax": ("first",),
}

#: Weights before an update, by the `id` of their variable.
Snapshot = dict[int, Tensor]


class Inspector:
    """Measures the moments and the last update of one optimizer, which must not be a wrapper.

    A reading is a vector: the `_FIELDS`, each weight's squared change, and its squared norm. Our
    optimizers measure the last two in their step. For Keras', the change is the difference from a
    snapshot of the weights, with the decay added back.
    """

    @classmethod
    def of(cls, optimizer: keras.Optimizer) -> "Inspector":
        """The optimizer's inspector. There is one for each, so that it is compiled only once."""
        return vars(optimizer).setdefault("_keras_optim_inspector", cls(optimizer))

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer
        self.batches_per_update = optimizer.gradient_accumulation_steps or 1
        self.counter = keras_internals.batch_counter(optimizer)
        self.engine = optimizer.engine if isinstance(optimizer, Optimizer) else None
        self._compiled: Callable[..., Tensor] | None = None

    @property
    def weights(self) -> list[Variable]:
        return keras_internals.weights(self.optimizer)

    @property
    def width(self) -> int:
        return len(_FIELDS) + 2 * len(self.weights)

    def rate_variable(self) -> Variable | None:
        """A variable that holds the last update's rate, if the built optimizer has one."""
        if self.engine:
            return self.engine.built_stepper().state.applied_rate
        source = keras_internals.rate_source(self.optimizer)
        return source if isinstance(source, keras.Variable) else None

    def scheduled_rate(self, batches: int) -> float:
        """The rate that one of Keras' optimizers got from its schedule for the last update."""
        source = keras_internals.rate_source(self.optimizer)
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            return float(source(batches - batches % self.batches_per_update - 1))
        return float(source())

    def snapshot(self, weights: Sequence[Variable]) -> Snapshot:
        """Copy the weights before an update. `weights` is used if the optimizer is not built."""
        weights = self.weights if self.optimizer.built else weights
        overwrites = self.optimizer.use_ema and self.optimizer.ema_overwrite_frequency
        if self.engine or overwrites or any(weight.constraint for weight in weights):
            return {}  # The difference is not needed, or would mislead.
        return {id(weight): backend.copy(_value(weight)) for weight in weights}

    def starts(self) -> list[Tensor] | None:
        return list(self.snapshot(()).values()) or None

    def read_compiled(self, before: Snapshot, rate: float) -> Tensor:
        weights = self.weights
        if self._compiled is None:
            variables = [*self.optimizer.variables, *weights]
            self._compiled = backend.compile_reader(self.read, variables)
        is_complete = all(id(weight) in before for weight in weights)
        starts = [before[id(weight)] for weight in weights] if is_complete else None
        return self._compiled(starts, np.array(rate, "float32"))

    def read(self, starts: list[Tensor] | None, rate: Tensor) -> Tensor:
        """Compute a reading on the device. `starts` has the weights from before the update."""
        count = len(self.weights)
        if self.engine:
            stepper = self.engine.built_stepper()
            values = _read_ours(stepper)
            squares = backend.read(stepper.state.history)[0, HISTORY_SCALARS + count :]
        else:
            values, squares = self._read_keras(starts, rate)
        arrays = backend.arrays_beside(squares)
        fields = [arrays.cast(values.get(name, _ABSENT), "float32") for name in _FIELDS]
        return arrays.concatenate([*(arrays.from_host(each)[None] for each in fields), squares])

    def _read_keras(
        self, starts: list[Tensor] | None, rate: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        optimizer, weights, lists = (
            self.optimizer,
            self.weights,
            keras_internals.state(self.optimizer),
        )
        moments = {name: [s for s in lists.get(name, ()) if s is not None] for name in _MOMENTS}
        values = {k: keras.ops.sum(_squares(list(map(_value, v)))) for k, v in moments.items() if v}
        if starts is None:
            return values, keras.ops.full((2 * len(weights),), _ABSENT, "float32")
        changes = []
        for weight, start in zip(weights, starts, strict=True):
            decay = (optimizer.weight_decay or 0.0) * keras_internals.decays(optimizer, weight)
            change = _value(weight) - start + keras.ops.cast(rate, start.dtype) * decay * start
            changes.append(change * (not getattr(weight, "overwrite_with_gradient", False)))
        return values, _squares([*changes, *starts])

    def moment_metrics(self, reading: np.ndarray, updates: int) -> dict[str, float]:
        """The norms of the moments after update number `updates`, for those that it has."""
        pairs = zip(_FIELDS, reading.tolist(), strict=False)
        values = {name: value for name, value in pairs if value != _ABSENT}
        metrics = {f"{name}_norm": math.sqrt(values[name]) for name in _MOMENTS if name in values}
        corrections = {which: values.get(which) for which in ("first", "second")}
        for which in _STOCK_CORRECTIONS.get(keras_internals.algorithm(self.optimizer) or "", ()):
            beta = self.optimizer.beta_1 if which == "first" else self.optimizer.beta_2
            corrections[which] = 1 - beta**updates
        for which, correction in corrections.items():
            if correction and (raw := metrics.get(f"{which}_moment_norm")) is not None:
                metrics[f"corrected_{which}_moment_norm"] = raw / correction
        if first := corrections["first"]:
            metrics["correction_factor"] = math.sqrt(corrections["second"] or 1) / first
        return metrics

    @staticmethod
    def squares(reading: np.ndarray) -> np.ndarray | None:
        """A row of the weights' squared changes and one of their squared norms, if it has them."""
        squares = reading[len(_FIELDS) :].astype("float64").reshape(2, -1)
        return None if (squares == _ABSENT).any() else squares


class _MomentGraphs:
    def __init__(self, stepper: Stepper) -> None:
        @functools.cache
        def squares(spec: WeightSpec) -> Graph:
            names = [name for name in _MOMENTS if name in spec.slots]
            return Graph({x: ops.sum_of_squares(spec.values[slot_key(x)].load()) for x in names})

        self.jobs = stepper.planner.jobs(
            (squares(x.spec), x, None) for x in stepper.state.parameters
        )
        graph = Graph({name: as_node(x) + 0 for name, x in stepper.tracer.corrections().items()})
        self.corrections = Lowered(graph, stepper.tables.layout, [1], [0])


def _read_ours(stepper: Stepper) -> dict[str, Tensor]:
    if "moments" not in stepper.cache:
        stepper.cache["moments"] = _MomentGraphs(stepper)
    graphs = stepper.cache["moments"]
    finished = backend.read_for_host(stepper.state.counter) // stepper.batches_per_update - 1
    table, _ = stepper.tables.at(finished)
    corrections = backend.evaluate_settings(graphs.corrections, table)
    return add_up(run_all(graphs.jobs, (), table)) | {k: v[0] for k, v in corrections.items()}


def _value(variable: Variable) -> Tensor:
    return backend.arrays.cast(backend.read(variable), working_dtype(backend.dtype_of(variable)))


def _squares(tensors: list[Tensor]) -> Tensor:
    """A vector with each tensor's squared L2 norm."""
    sums = (backend.arrays.squares(x, tuple(range(len(x.shape)))) for x in tensors)
    return keras.ops.stack([keras.ops.cast(each, "float32") for each in sums])
