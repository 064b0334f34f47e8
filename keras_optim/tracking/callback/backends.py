"""The logger's backend-specific code: reading variables cheaply, and which process logs."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable

BACKEND = keras.config.backend()
#: JAX returns from a step before it has run, so asking for its results at once would stall it.
RUNS_AHEAD = BACKEND == "jax"

#: Returns the numbers that were captured, and waits for them if need be.
Later = Callable[[], list[float]]


class Packed(NamedTuple):
    """Scalars that a step returned in one int32 array. Floats are stored as their bits."""

    words: Tensor
    #: By each variable's `id`, its position and whether it is a float.
    layout: dict[int, tuple[int, bool]]


class Values:
    """Reads and writes variables' current values, wherever they are.

    In JAX's stateless calls, the values are in lists that are passed from step to step, and not in
    the variables. `groups` holds those lists. Any other variable is accessed directly.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[Tensor]] = (),
        locations: Mapping[int, tuple[Variable, int, int]] = {},
    ) -> None:
        self.groups = groups
        self._locations = locations
        #: The scalars that the last step returned in one array, which is faster to read.
        self.packed: Packed | None = None

    @classmethod
    def laid_out(cls, groups: Sequence[Sequence[Variable]]) -> "Values":
        """An instance whose `holding` takes lists of values in the order of these variables."""
        locations = {
            id(variable): (variable, group, index)
            for group, members in enumerate(groups)
            for index, variable in enumerate(members)
        }
        return cls((), locations)

    def holding(self, groups: Sequence[Sequence[Tensor]]) -> "Values":
        return Values(groups, self._locations)

    def of(self, variable: Variable) -> Tensor:
        location = self._locations.get(id(variable))
        return self.groups[location[1]][location[2]] if location else variable.value

    def assign(self, variable: Variable, value: Tensor) -> None:
        self.packed = None
        if location := self._locations.get(id(variable)):
            groups: list[Any] = list(self.groups)
            groups[location[1]] = list(groups[location[1]])
            groups[location[1]][location[2]] = value
            self.groups = tuple(groups)
        else:
            variable.assign(value)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """A scope in which the variables read as these values."""
        pairs = [
            (each, self.groups[group][index]) for each, group, index in self._locations.values()
        ]
        return keras.StatelessScope(pairs) if pairs else contextlib.nullcontext()


def watch(variables: Sequence[Variable]) -> Callable[[Values], Later]:
    """A function that takes a cheap snapshot of these scalars, to be read later."""
    if BACKEND == "torch":
        tensors = [backend.read(variable) for variable in variables]
        return lambda values: [tensor.item() for tensor in tensors].copy
    keys = list(map(id, variables))
    read = _tensorflow_reader(variables) if BACKEND == "tensorflow" else list

    def capture(values: Values) -> Later:
        if values.packed and all(map(values.packed.layout.__contains__, keys)):
            return functools.partial(_unpacked, values.packed, keys)
        return _capture_on_jax(list(map(values.of, variables))) if RUNS_AHEAD else read().copy

    return capture


def _unpacked(packed: Packed, keys: list[int]) -> list[float]:
    words = np.asarray(packed.words)
    both = words.tolist(), words.view("float32").tolist()
    return [both[is_float][index] for index, is_float in map(packed.layout.__getitem__, keys)]


def _capture_on_jax(values: list[Tensor]) -> Later:
    if not values:
        return list
    local = [each if each.is_fully_addressable else each.addressable_data(0) for each in values]
    packed = _jax_packer()(local)  # A copy, since the next step will take the originals' memory.
    fields = _record_type(tuple(each.dtype for each in values))
    return lambda: list(map(float, np.asarray(packed).view(fields)[0]))


@functools.cache
def _record_type(dtypes: tuple[np.dtype, ...]) -> np.dtype:
    return np.dtype([("", each) for each in dtypes])


@functools.cache
def _jax_packer() -> Callable[[list[Tensor]], Tensor]:
    """A function that packs scalars into one byte array, to need only one copy to the host."""
    import jax

    return jax.jit(lambda values: jax.numpy.concatenate([v[None].view("uint8") for v in values]))


def _tensorflow_reader(variables: Sequence[Variable]) -> Later:
    import tensorflow as tf

    watched = [variable.value for variable in variables]
    if any(isinstance(variable, tf.distribute.DistributedValues) for variable in watched):
        return lambda: [float(variable.value()) for variable in watched]
    # The bare op skips the scopes that `value()` enters, which shows on a tiny model.
    locations = [{"resource": variable.handle, "dtype": variable.dtype} for variable in watched]
    return lambda: [float(tf.raw_ops.ReadVariableOp(**location)) for location in locations]


def layout_of(model: keras.Model) -> Values:
    """The order of the variables in the state that JAX's `train_function` takes and returns."""
    optimizer = getattr(model, "optimizer", None)
    groups = [model.trainable_variables, model.non_trainable_variables]
    return Values.laid_out(
        [*groups, optimizer.variables if optimizer else [], model.metrics_variables]
    )


def forget_traces() -> None:
    """On JAX, force a retrace, so that a step that was compiled without a logger computes norms."""
    if BACKEND == "jax":
        import jax

        jax.clear_caches()


def number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def is_chief(model: keras.Model | None) -> bool:
    """Whether this is the one process of a distributed job that should write."""
    if BACKEND == "jax":
        import jax

        return jax.process_index() == 0
    if BACKEND == "torch":
        import torch

        return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    import tensorflow as tf

    strategy = model.distribute_strategy if model else tf.distribute.get_strategy()
    return not strategy.extended._in_multi_worker_mode() or strategy.extended.should_checkpoint


def has_other_processes(model: keras.Model) -> bool:
    if BACKEND == "tensorflow":
        return bool(model.distribute_strategy.extended._in_multi_worker_mode())
    return backend.is_in_lockstep()


def sums_over_replicas(model: keras.Model) -> bool:
    """Whether each replica keeps its own part of a metric."""
    if BACKEND == "torch":
        import torch

        return torch.distributed.is_initialized()
    return BACKEND == "tensorflow" and model.distribute_strategy.num_replicas_in_sync > 1
