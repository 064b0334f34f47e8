"""A CPU kernel as a JAX primitive. Under `grad`, `vmap` or export, it uses JAX's own operations."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_optim.backends import cpu_kernels
from keras_optim.backends.base import Tensor, TensorLists
from keras_optim.backends.job import Table
from keras_optim.kernels.cpu import platform
from keras_optim.lowering.lowered import Lowered, Stage
from keras_optim.lowering.passes import Operand, Sharing

HOOK = "keras_optim.backends.jax.handler"

_step = Primitive("keras_optim_step")
_step.multiple_results = True


@functools.lru_cache(64)
def call_for(
    lowered: Lowered, stage: Stage, evaluate: Callable[..., TensorLists]
) -> Callable[[Tensor, dict[str, Any]], dict[str, Any]]:
    """A function that runs the stage as a kernel. `evaluate` computes it in plain operations."""
    return jax.jit(KernelCall(lowered, stage, evaluate))


class KernelCall:
    """The primitive takes the settings, then the kernel's input buffers.

    It returns the buffers that the kernel writes, and a matrix with a row for each result.
    """

    def __init__(
        self, lowered: Lowered, stage: Stage, evaluate: Callable[..., TensorLists]
    ) -> None:
        self._lowered, self._stage, self._evaluate = lowered, stage, evaluate
        operands = stage.plan.operands
        self._inputs = [x for x in operands if x.sharing == Sharing.OWN or not x.is_written]
        self._outputs = [x for x in operands if x.is_written]
        self._count = len(lowered.sizes)
        self._in_place = len(stage.writes) * self._count

    def __call__(self, settings: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        *written, results = _step.bind(settings, *_buffers(self._inputs, inputs), call=self)
        sums = dict(zip(self._stage.results, results, strict=True))
        return self._by_name(self._outputs, written) | sums

    def _by_name(self, operands: list[Operand], buffers: Any) -> dict[str, Any]:
        rest = iter(buffers)
        return {
            x.source: [next(rest) for _ in range(self._count)]
            if x.sharing == Sharing.OWN
            else next(rest)
            for x in operands
        }

    def output_types(self, settings: Any, *buffers: Any) -> list[Any]:
        """The outputs' types.

        They derive from the inputs', which record how `shard_map` split them.
        """
        types = [each.update(weak_type=False) for each in buffers[: self._in_place]]
        for each in self._outputs[len(self._stage.writes) :]:
            shape = (self._count, *self._stage.graph.outputs[each.name].shape)
            types.append(_like(settings, shape, each.dtype))
        return [*types, _like(settings, (len(self._stage.results), self._count), settings.dtype)]

    def portably(self, settings: Tensor, *buffers: Tensor) -> list[Tensor]:
        stage, inputs = self._stage, self._by_name(self._inputs, buffers)
        table = Table(settings, {name: inputs[name] for name in stage.shared})
        outputs = self._evaluate(self._lowered, stage, inputs, table)
        outputs |= {name: jnp.stack(outputs[name]) for name in outputs.keys() - set(stage.writes)}
        results = jnp.array([outputs[name] for name in stage.results], settings.dtype)
        return [*_buffers(self._outputs, outputs), results.reshape(len(stage.results), self._count)]

    def natively(self, settings: Tensor, *buffers: Tensor) -> list[Tensor]:
        schedule = cpu_kernels.schedule(
            self._lowered, self._stage, settings.shape[1], platform.cores()
        )
        types = self.output_types(*map(jax.typeof, (settings, *buffers)))
        call = jax.ffi.ffi_call(
            importlib.import_module(HOOK).TARGET,
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types],
            input_output_aliases={1 + index: index for index in range(self._in_place)},
        )
        return list(call(settings, *buffers, schedule=schedule))


def _buffers(operands: list[Operand], values: dict[str, Any]) -> list[Tensor]:
    lists = (values[x.source] if x.sharing == Sharing.OWN else [values[x.source]] for x in operands)
    return [buffer for each in lists for buffer in each]


def _like(matrix: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    unsplit = matrix.sharding.update(spec=jax.sharding.PartitionSpec())
    return matrix.update(shape=shape, dtype=jnp.dtype(dtype), sharding=unsplit)


def _lower(context: Any, *operands: Any, call: KernelCall) -> Any:
    module = context.module_context
    is_here = list(module.platforms) == ["cpu"] and not module.lowering_parameters.for_export
    return mlir.lower_fun(call.natively if is_here else call.portably)(context, *operands)


def _differentiate(values: Any, tangents: Any, *, call: KernelCall) -> Any:
    return jax.jvp(call.portably, values, tuple(map(ad.instantiate_zeros, tangents)))


def _map(operands: Any, axes: Any, *, call: KernelCall) -> Any:
    outputs = jax.vmap(call.portably, axes)(*operands)
    return outputs, [0] * len(outputs)


_step.def_abstract_eval(lambda *types, call: call.output_types(*types))
_step.def_impl(lambda *operands, call: call.natively(*operands))
mlir.register_lowering(_step, _lower)
ad.primitive_jvps[_step] = _differentiate
batching.primitive_batchers[_step] = _map
