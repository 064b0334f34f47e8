"""What XLA calls to launch a kernel. The offsets are those of `xla/ffi/api/c_api.h` in jaxlib."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from keras_optim.kernels.check import KernelError
from keras_optim.kernels.cpu import kernel, launcher
from keras_optim.kernels.cpu.native import (
    c_function,
    call,
    int32,
    set_int32,
    set_word,
    symbol,
    word,
)

TARGET = "keras_optim_step"

# Offsets into XLA_FFI_CallFrame, counted in 8-byte words.
_EXTENSION, _API, _OPERAND_COUNT, _OPERANDS, _RESULT_COUNT, _RESULTS, _ATTRIBUTES = (
    1, 2, 7, 9, 12, 14, 20
)  # fmt: skip
_METADATA_EXTENSION = 1
_BUFFER_DATA, _ARRAY_DATA = 3, 2


@c_function(1)
def _handle(frame: int) -> int:
    extension = word(frame, _EXTENSION)
    if extension and int32(extension, 2) == _METADATA_EXTENSION:
        # XLA asks which version of its interface this is written to, and for any traits.
        metadata = word(extension, 3)
        set_int32(metadata, 6, 0)
        set_int32(metadata, 7, 1)
        set_int32(metadata, 8, 0)
        return 0
    # The operands are the settings and the inputs. The results are the written variables, which
    # are the first inputs again, then the other outputs, then the sums.
    schedule = word(word(word(frame, _ATTRIBUTES), 0), _ARRAY_DATA)
    inputs, variables = word(frame, _OPERAND_COUNT), word(schedule, launcher.VARIABLES)
    count = inputs + word(frame, _RESULT_COUNT) - variables
    addresses = call(symbol("calloc"), (count, 8))
    for index in range(count):
        if index < inputs:
            buffer = word(word(frame, _OPERANDS), index)
        else:
            buffer = word(word(frame, _RESULTS), index - inputs + variables)
        set_word(addresses, index, word(buffer, _BUFFER_DATA))
    arguments = (schedule, addresses + 8, word(addresses, 0), word(addresses, count - 1))
    has_failed = call(symbol("launch"), arguments)
    # XLA_FFI_Error_Create_Args: its size, no extension, a message, and the code NOT_FOUND.
    error = 0
    if has_failed:
        given = call(symbol("calloc"), (4, 8))
        set_word(given, 0, 28)
        set_word(given, 2, symbol("unknown_kernel"))
        set_word(given, 3, 5)
        error = call(word(word(frame, _API), 6), (given,))
        call(symbol("free"), (given,))
    call(symbol("free"), (addresses,))
    return error


jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handle.ctypes), platform="cpu")


def check() -> None:
    """Run a tiny kernel, and raise if this jaxlib's calling convention is not the expected one."""
    settings, weight, schedule = kernel.trial_launch()

    def run() -> np.ndarray:
        shapes = [jax.ShapeDtypeStruct(each, "float32") for each in (weight.shape, (0,))]
        step = jax.ffi.ffi_call(TARGET, shapes, input_output_aliases={1: 0})
        return np.asarray(jax.jit(lambda *x: step(*x, schedule=schedule)[0])(settings, weight))

    with ThreadPoolExecutor(1) as outside_any_trace:
        if not np.array_equal(outside_any_trace.submit(run).result(), weight * settings.item()):
            raise KernelError("this jaxlib calls a kernel in another way than expected")
