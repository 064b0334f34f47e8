"""An op that launches a kernel, registered through TensorFlow's C interface for plug-ins."""

import ctypes
import itertools
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import execute
from tensorflow.python.framework import op_def_library

from keras_optim.backends.base import Tensor
from keras_optim.backends.tensorflow.arrays import in_xla
from keras_optim.kernels.check import KernelError
from keras_optim.kernels.cpu import kernel, launcher, platform
from keras_optim.kernels.cpu.native import (
    c_function,
    call,
    provide,
    set_int32,
    set_word,
    symbol,
    word,
)

_NAME = "KerasOptimStep"
_INPUTS = ("schedule: int64", "settings: T", "variables: N * resource", "tensors: R")
_ATTRIBUTES = ("T: {float, double}", "N: int >= 0", "R: list(type) >= 0", "M: list(type) >= 1")
_FIRST_BUFFER = 2
_INVALID_ARGUMENT, _NOT_FOUND = 3, 5

_library = platform.tensorflow_library(tf.sysconfig.get_lib())
for _name in (
    *("TF_NewStatus", "TF_DeleteStatus", "TF_GetCode", "TF_SetStatus", "TF_NumInputs"),
    *("TF_GetInput", "TF_GetInputTensorFromVariable", "TF_AllocateOutput", "TF_DeleteTensor"),
    *("TF_TensorData", "TF_TensorByteSize", "TF_OpKernelContext_Failure", "TF_NumOutputs"),
    *("TF_ExpectedOutputDataType", "TF_DataTypeSize"),
    *("TF_MaybeLockVariableInputMutexesInOrder", "TF_ReleaseVariableInputLockHolder"),
):
    provide(_name, getattr(_library, _name))
_MISFIT = ctypes.create_string_buffer(b"A tensor of this step does not have its weight's size.")
provide("misfit", _MISFIT)


@c_function(3)
def _copy(_context: int, source: int, target: int) -> int:
    """Copy a variable's buffer. TensorFlow calls this before we write to one that is shared."""
    data = symbol("TF_TensorData")
    size = call(symbol("TF_TensorByteSize"), (source,))
    call(symbol("memcpy"), (call(data, (target,)), call(data, (source,)), size))
    call(symbol("TF_DeleteTensor"), (source,))
    call(symbol("TF_DeleteTensor"), (target,))
    return 0


provide("copy_variable", _copy.address)


@c_function(2)
def _compute(_kernel: int, context: int) -> int:
    """The op's body. Its outputs are the kernel's flattened temporaries, and then its sums."""
    inputs = call(symbol("TF_NumInputs"), (context,)) & 0xFFFFFFFF
    count = inputs + (call(symbol("TF_NumOutputs"), (context,)) & 0xFFFFFFFF)
    status = call(symbol("TF_NewStatus"), (0,))
    tensors = call(symbol("calloc"), (3 * count + 2, 8))
    addresses, output_shape = tensors + 8 * count, tensors + 16 * count
    locks, locked_inputs = output_shape + 8, output_shape + 16
    schedule = variables = buffer_bytes = code = 0
    for index in range(count):
        buffer, holder = index - _FIRST_BUFFER, tensors + 8 * index
        if index >= inputs:
            dtype = (
                call(symbol("TF_ExpectedOutputDataType"), (context, index - inputs)) & 0xFFFFFFFF
            )
            size = word(buffer_bytes, buffer)
            set_word(output_shape, 0, size // call(symbol("TF_DataTypeSize"), (dtype,)))
            arguments = (context, index - inputs, dtype, output_shape, 1, size, status)
            set_word(holder, 0, call(symbol("TF_AllocateOutput"), arguments))
        elif 0 <= buffer < variables:
            given = (context, index, 1, 0, 0, symbol("copy_variable"), holder, status)
            call(symbol("TF_GetInputTensorFromVariable"), given)
        else:
            call(symbol("TF_GetInput"), (context, index, holder, status))
        code = call(symbol("TF_GetCode"), (status,)) & 0xFFFFFFFF
        if code:
            break
        set_word(addresses, index, call(symbol("TF_TensorData"), (word(holder, 0),)))
        if index == 0:
            schedule = word(addresses, 0)
            variables = word(schedule, launcher.VARIABLES)
            records = launcher.OPERAND_FIELDS * word(schedule, launcher.OPERANDS)
            weights = word(schedule, launcher.WEIGHTS)
            buffer_bytes = schedule + 8 * (launcher.FIELDS + records + 3 * weights)
            # Without these locks, a reader in another thread could swap a variable's buffer.
            for number in range(variables):
                set_int32(locked_inputs, number, _FIRST_BUFFER + number)
            wanted = (
                context,
                1,
                0,
                locked_inputs,
                variables,
                symbol("copy_variable"),
                locks,
                status,
            )
            call(symbol("TF_MaybeLockVariableInputMutexesInOrder"), wanted)
        size = call(symbol("TF_TensorByteSize"), (word(holder, 0),))
        if buffer >= 0 and size != word(buffer_bytes, buffer):
            code = _INVALID_ARGUMENT
            call(symbol("TF_SetStatus"), (status, code, symbol("misfit")))
            break

    if not code:
        buffers, results = addresses + 8 * _FIRST_BUFFER, word(addresses, count - 1)
        if call(symbol("launch"), (schedule, buffers, word(addresses, 1), results)):
            code = _NOT_FOUND
            call(symbol("TF_SetStatus"), (status, code, symbol("unknown_kernel")))
    if code:
        call(symbol("TF_OpKernelContext_Failure"), (context, status))
    for index in range(count):
        call(symbol("TF_DeleteTensor"), (word(tensors, index),))
    if word(locks, 0):
        call(symbol("TF_ReleaseVariableInputLockHolder"), (word(locks, 0),))
    call(symbol("TF_DeleteStatus"), (status,))
    call(symbol("free"), (tensors,))
    return 0


def _c(name: str, *arguments: Any) -> Any:
    function = getattr(_library, name)
    function.restype = ctypes.c_void_p
    given = [each.encode() if isinstance(each, str) else each for each in arguments]
    return ctypes.c_void_p(function(*given))


def _register() -> None:
    status, definition = _c("TF_NewStatus"), _c("TF_NewOpDefinitionBuilder", _NAME)
    for text in _INPUTS:
        _c("TF_OpDefinitionBuilderAddInput", definition, text)
    for text in _ATTRIBUTES:
        _c("TF_OpDefinitionBuilderAddAttr", definition, text)
    _c("TF_OpDefinitionBuilderAddOutput", definition, "outputs: M")
    _c("TF_OpDefinitionBuilderSetIsStateful", definition, True)
    unknown_shape = _library.TF_ShapeInferenceContextSetUnknownShape
    _c("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown_shape)
    _c("TF_RegisterOpDefinition", definition, status)
    builder = _c("TF_NewKernelBuilder", _NAME, "CPU", None, ctypes.c_void_p(_compute.address), None)
    _c("TF_RegisterKernelBuilder", _NAME, builder, status)
    _c("TF_DeleteStatus", status)


_register()


@wrapt.patch_function_wrapper(FunctionCache, "lookup")
def _lookup(lookup: Any, _cache: Any, arguments: Any, keywords: Any) -> Any:
    """XLA can't compile the op, so a function that holds it is traced again when XLA calls it."""
    found = lookup(*arguments, **keywords)
    if found is None or not in_xla():
        return found
    if "keras_optim_has_op" not in vars(found):
        graph = found.graph.as_graph_def()
        nodes = itertools.chain(graph.node, *(each.node_def for each in graph.library.function))
        found.keras_optim_has_op = any(node.op == _NAME for node in nodes)
    return None if found.keras_optim_has_op else found


def launch(
    schedule: np.ndarray,
    settings: Tensor,
    variables: list[Tensor],
    tensors: list[Tensor],
    output_dtypes: list[str],
) -> list[Tensor]:
    """Run a kernel as an op. It writes `variables`, given as handles, and only reads `tensors`."""
    made = [*map(tf.as_dtype, output_dtypes), settings.dtype]
    inputs = {"schedule": tf.constant(schedule), "settings": settings}
    if not tf.executing_eagerly():
        return op_def_library.apply_op(
            _NAME, **inputs, variables=variables, tensors=tensors, M=made
        )
    attributes = (
        *("T", settings.dtype.as_datatype_enum, "N", len(variables)),
        *("R", [each.dtype.as_datatype_enum for each in tensors]),
        *("M", [each.as_datatype_enum for each in made]),
    )
    operands = [*inputs.values(), *variables, *tensors]
    return execute.execute(_NAME.encode(), len(made), operands, attributes, eager_context.context())


def check() -> None:
    """Run the op on a small example, and raise `KernelError` if the result is wrong."""
    settings, start, schedule = kernel.trial_launch()
    with eager_context.eager_mode():
        weight = tf.raw_ops.VarHandleOp(
            dtype=tf.float32, shape=start.shape, shared_name=eager_context.anonymous_name()
        )
        tf.raw_ops.AssignVariableOp(resource=weight, value=start)
        launch(schedule, tf.constant(settings), [weight], [], [])
        end = tf.raw_ops.ReadVariableOp(resource=weight, dtype=tf.float32)
        if not np.array_equal(end, start * settings.item()):
            raise KernelError("this TensorFlow calls a kernel in another way than expected")
