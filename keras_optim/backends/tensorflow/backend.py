import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from keras_optim.backends import cpu_kernels
from keras_optim.backends.base import Backend, SparseRows, Tensor, Variable
from keras_optim.backends.job import Job, Table, Way
from keras_optim.backends.tensorflow.arrays import TensorFlowArrays, in_xla
from keras_optim.kernels.cpu import platform
from keras_optim.lowering.arrays import Arrays
from keras_optim.lowering.lowered import GRADIENT, Lowered, Stage
from keras_optim.lowering.passes import Sharing

_HOOK = "keras_optim.backends.tensorflow.op"


def _raw(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


class TensorFlow(Backend):
    arrays = TensorFlowArrays(tf)

    def check_weight(self, weight: Any) -> None:
        if not isinstance(weight, tf.Variable):
            super().check_weight(weight)

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(_raw(variable))

    def write(self, variable: Variable, value: Tensor) -> None:
        _raw(variable).assign(value, read_value=False)

    def view(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(tensor.numpy() if tensor.dtype == tf.bfloat16 else tensor)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor  # A variable copies its buffer before it writes to one that is shared.

    def is_readable(self, variable: Variable) -> bool:
        return tf.executing_eagerly() and bool(_raw(variable).is_initialized())

    def beside(self, weight: Variable) -> contextlib.AbstractContextManager[Any]:
        return tf.distribute.get_strategy().extended.colocate_vars_with(_raw(weight))

    def scope_of(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        return model.distribute_strategy.scope()

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def is_on_accelerator(self, weight: Variable) -> bool:
        return tf.DeviceSpec.from_string(_raw(weight).device).device_type not in ("CPU", None)

    def device_name(self) -> str:
        gpus = tf.config.get_visible_devices("GPU")
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return str(details.get("device_name", "gpu" if gpus else "cpu"))

    def standardize_one(self, gradient: Any, weight: Variable) -> Tensor | SparseRows:
        shape = tuple(weight.shape)
        if not isinstance(gradient, tf.IndexedSlices | tf.SparseTensor):
            gradient = tf.convert_to_tensor(gradient, dtype_hint=weight.dtype)
            return (
                gradient if gradient.shape.is_fully_defined() else tf.ensure_shape(gradient, shape)
            )
        values = gradient.values
        if values.dtype.size < 4:
            values = tf.cast(values, tf.float32)
        if isinstance(gradient, tf.SparseTensor):
            return tf.scatter_nd(gradient.indices, values, shape)
        return SparseRows(gradient.indices, tf.ensure_shape(values, (None, *shape[1:])))

    def merge(self, rows: SparseRows, weight: Variable) -> SparseRows:
        if not in_xla():
            indices, positions = tf.unique(rows.indices)
            return SparseRows(
                indices, tf.math.unsorted_segment_sum(rows.values, positions, tf.size(indices))
            )
        # Under XLA, `unique` is a slow loop, so sort instead. Unused entries get an index past
        # the end, and XLA drops writes to it.
        order, count = tf.argsort(rows.indices), tf.size(rows.indices)
        ordered = tf.gather(rows.indices, order)
        is_new = tf.concat([[False], ordered[1:] != ordered[:-1]], 0)[:count]
        positions = tf.cumsum(tf.cast(is_new, tf.int32))
        values = tf.math.unsorted_segment_sum(tf.gather(rows.values, order), positions, count)
        indices = tf.math.unsorted_segment_min(ordered, positions, count)
        return SparseRows(tf.minimum(indices, weight.shape[0]), values)

    def densify(self, rows: SparseRows, weight: Variable) -> Tensor:
        return tf.math.unsorted_segment_sum(rows.values, rows.indices, weight.shape[0])

    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor:
        return tf.gather(_raw(variable), indices)

    def write_rows(self, variable: Variable, rows: SparseRows) -> None:
        # The variable's own method would follow the write with a copy of every row.
        tf.raw_ops.ResourceScatterUpdate(
            resource=_raw(variable).handle, indices=rows.indices, updates=rows.values
        )

    def entry_point(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return tf.autograph.experimental.do_not_convert(method)

    def is_tracing(self, counter: Variable) -> bool:
        return bool(tf.inside_function())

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
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]

        def on_one_device(_counter: Variable, summed: list[Any]) -> None:
            by_index = dict(zip(present, summed, strict=True))
            complete = [by_index.get(index) for index in range(len(gradients))]
            if not skip_overflow:
                step(complete)
                return
            # `LossScaleOptimizer` looks for overflow on the first replica only.
            values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in summed]
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(v)) for v in values])
            self.choose(finite, lambda: step(complete), lambda: None)

        def merged(strategy: tf.distribute.Strategy, given: list[Any]) -> None:
            pairs = [(each, _raw(weights[i])) for i, each in zip(present, given, strict=True)]
            summed = strategy.extended.batch_reduce_to("SUM", pairs) if pairs else []
            # Within `update`, every mirrored variable stands for its copy on one device.
            strategy.extended.update(_raw(counter), on_one_device, args=(summed,), group=False)

        replica = tf.distribute.get_replica_context()
        if replica is None:
            raise RuntimeError("Under a tf.distribute strategy, call `apply` in `strategy.run`.")
        replica.merge_call(merged, args=([gradients[index] for index in present],))

    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        return tf.function(function, autograph=False)

    def way(self, job: Job) -> Way:
        plain = "TensorFlow's operations"
        if not job.lowered.is_fused:
            return Way(plain, "`fused=False` is set")
        devices = [device.device_type for device in tf.config.list_logical_devices()]
        is_cpu = set(devices) == {"CPU"}
        if in_xla():
            return Way("XLA's kernels", "XLA can't call a CPU kernel" if is_cpu else None)
        if not is_cpu:
            return Way(plain, "only XLA fuses them on an accelerator: set `jit_compile=True`")
        if len(devices) > 1 or tf.distribute.has_strategy() or in_save_context():
            return Way(plain, "a CPU kernel can't be saved in a model, or sent to other devices")
        return cpu_kernels.way(cpu_kernels.why_not(job.lowered, _HOOK), plain)

    def run(self, job: Job, gradients: Sequence[Any], table: Table) -> dict[str, Tensor]:
        lowered, way = job.lowered, self.way(job)
        job.cache["latest way"] = way
        if way.name != cpu_kernels.NAME:
            stages = lowered.stages if lowered.is_fused and in_xla() else [lowered.whole]
            return self.run_stages(job, gradients, table, stages)
        launch = functools.partial(self._launch, job, gradients, table)
        return self.run_stages(job, gradients, table, lowered.stages, launch)

    def _launch(
        self,
        job: Job,
        gradients: Sequence[Any],
        table: Table,
        stage: Stage,
        temporaries: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        lowered, count = job.lowered, len(job.weights)
        if stage not in job.cache:
            threads = tf.config.threading.get_intra_op_parallelism_threads() or platform.cores()
            job.cache[stage] = cpu_kernels.schedule(
                lowered, stage, table.settings.shape[1], threads
            )
        handles, tensors, made = [], [], []
        for operand in stage.plan.operands:
            if operand.sharing != Sharing.OWN:
                if operand.is_written:
                    made.append(operand)
                else:
                    tensors.append((table.shared | temporaries)[operand.source])
            elif operand.is_written:
                handles += [_raw(variable).handle for variable in job.variables[operand.name]]
            elif operand.name == GRADIENT:
                tensors += [gradients[position] for position in job.positions]
            else:
                tensors += map(self.read, job.variables[operand.name])
        *flat, sums = importlib.import_module(_HOOK).launch(
            job.cache[stage], table.settings, handles, tensors, [each.dtype for each in made]
        )
        outputs = {
            each.name: tf.reshape(values, (count, *stage.graph.outputs[each.name].shape))
            for each, values in zip(made, flat, strict=True)
        }
        rows = tf.unstack(tf.reshape(sums, (len(stage.results), count))) if stage.results else ()
        return outputs | dict(zip(stage.results, rows, strict=True))

    def compiled_body(
        self, lowered: Lowered, stage: Stage, arrays: Arrays
    ) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
        body = super().compiled_body(lowered, stage, arrays)
        if not (lowered.is_fused and in_xla()):
            return body
        # Traced once for each shape instead of each weight.
        return stage.cache.setdefault("function", tf.function(body, autograph=False))


BACKEND = TensorFlow()
