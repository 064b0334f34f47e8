"""TensorFlow: `IndexedSlices`, `tf.distribute`, and the choice between kernels and XLA."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from keras_optim.backends import tensorflow_update
from keras_optim.backends.base import Backend, Job, Rows, Tensor, Variable
from keras_optim.backends.tensorflow_update import raw

_RENAMED = {"where": tf.where, "isfinite": tf.math.is_finite, "zeros_like": tf.zeros_like}


def _in_xla() -> bool:
    return tf.inside_function() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


class TensorFlow(Backend):
    kernels_round_decay_rates = True

    def call(self, function: str, *arguments: Any) -> Tensor:
        return (_RENAMED.get(function) or getattr(tf.math, function))(*arguments)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if not tf.is_tensor(tensor):
            return tf.constant(tensor, dtype)
        return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        rounded = tf.cast(tensor, dtype)
        return xla.optimization_barrier(rounded)[0] if _in_xla() else rounded

    def divide(self, tensor: Tensor, scalar: Tensor) -> Tensor:
        # Grappler would merge a second factor with the first, and their product may underflow.
        return super().divide(tensor, scalar) if _in_xla() else tensor / scalar

    def squared_norms(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        return 2 * tf.stack([tf.nn.l2_loss(self.cast(tensor, dtype)) for tensor in tensors])

    def choose(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor:
        return tensorflow_update.branch(condition, if_true, if_false)

    def total(self, vector: Tensor) -> Tensor:
        return tf.reduce_sum(vector)

    def unstack(self, vector: Tensor) -> list[Tensor]:
        return tf.unstack(vector)

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(raw(variable))

    def write(self, variable: Variable, value: Tensor) -> None:
        raw(variable).assign(value, read_value=False)

    def add(self, variable: Variable, amount: Tensor) -> None:
        raw(variable).assign_add(amount, read_value=False)

    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor:
        return tf.gather(raw(variable), indices)

    def write_rows(self, variable: Variable, rows: Rows) -> None:
        # The variable's own method would follow the write with a copy of every row.
        tf.raw_ops.ResourceScatterUpdate(
            resource=raw(variable).handle, indices=rows.indices, updates=rows.values
        )

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: Iterable[Variable]
    ) -> None:
        tensorflow_update.branch(condition, action, lambda: None)

    def beside(self, weight: Variable) -> contextlib.AbstractContextManager[Any]:
        return tf.distribute.get_strategy().extended.colocate_vars_with(raw(weight))

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def entry_point(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return tf.autograph.experimental.do_not_convert(method)

    def is_tracing(self, counter: Variable) -> bool:
        return tf.inside_function()

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.IndexedSlices | tf.SparseTensor)

    def standardize(self, gradients: list[Any], weights: list[Variable]) -> list[Tensor | Rows]:
        return [self._standardize(*pair) for pair in zip(gradients, weights, strict=True)]

    def _standardize(self, gradient: Any, weight: Variable) -> Tensor | Rows:
        if not self.is_sparse(gradient):
            return tf.convert_to_tensor(gradient, dtype_hint=weight.dtype)
        values = gradient.values
        if values.dtype.size < 4:
            values = tf.cast(values, tf.float32)
        if isinstance(gradient, tf.SparseTensor):
            return tf.scatter_nd(gradient.indices, values, tuple(weight.shape))
        indices, positions = tf.unique(gradient.indices)
        return Rows(indices, tf.math.unsorted_segment_sum(values, positions, tf.size(indices)))

    def densify(self, rows: Rows, weight: Variable) -> Tensor:
        return tf.math.unsorted_segment_sum(rows.values, rows.indices, weight.shape[0])

    def on_replicas(
        self,
        step: Callable[[list[Any]], None],
        gradients: list[Any],
        weights: list[Variable],
        counter: Variable,
        skip_overflow: bool,
    ) -> None:
        if not tf.distribute.has_strategy():
            step(gradients)
            return

        def guarded_step(_counter: Variable, summed: list[Any]) -> None:
            # `LossScaleOptimizer` looks for overflow on the first replica only.
            values = [g.values if self.is_sparse(g) else g for g in summed]
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(v)) for v in values])
            self.when(finite, lambda: step(summed), ())

        def merged(strategy: tf.distribute.Strategy, gradients: list[Any]) -> None:
            pairs = list(zip(gradients, map(raw, weights), strict=True))
            summed = strategy.extended.batch_reduce_to("SUM", pairs) if pairs else []
            # Within `update`, every mirrored variable stands for its copy on one device.
            each = guarded_step if skip_overflow else lambda _counter, summed: step(summed)
            strategy.extended.update(raw(counter), each, args=(summed,), group=False)

        replica = tf.distribute.get_replica_context()
        if replica is None:
            raise RuntimeError("Under a tf.distribute strategy, call `apply` in `strategy.run`.")
        replica.merge_call(merged, args=(gradients,))

    def over_list(self, function: Callable[..., Any], cache: dict[str, Any]) -> Callable[..., Any]:
        if not _in_xla():
            return function
        traced = cache.setdefault(function.__name__, tf.function(function, autograph=False))
        return lambda members, *shared: [traced([member], *shared)[0] for member in members]

    def update(self, job: Job) -> None:
        if not job.fused:
            super().update(job)
        elif _in_xla():
            tensorflow_update.run_in_xla(job)
        else:
            tensorflow_update.run(job)

    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        return tf.function(function, autograph=False)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor  # A variable copies its buffer before it writes to one that is shared.

    def watch(self, model: keras.Model, variables: Sequence[Variable]) -> Callable[[], list[float]]:
        watched = [raw(variable) for variable in variables]
        if any(isinstance(variable, tf.distribute.DistributedValues) for variable in watched):
            return lambda: [float(variable.value()) for variable in watched]
        # The bare op skips the scopes that `value()` enters, which shows on a tiny model.
        places = [{"resource": variable.handle, "dtype": variable.dtype} for variable in watched]
        return lambda: [float(tf.raw_ops.ReadVariableOp(**place)) for place in places]

    def is_chief(self, model: keras.Model) -> bool:
        extended = model.distribute_strategy.extended
        return not extended._in_multi_worker_mode() or extended.should_checkpoint

    def device_name(self) -> str:
        gpus = tf.config.get_visible_devices("GPU")
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return details.get("device_name", "gpu" if gpus else "cpu")


BACKEND = TensorFlow()
