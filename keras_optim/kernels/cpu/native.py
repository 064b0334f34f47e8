"""Raw memory and C calls for Numba. Every address, and every argument of a call, is an int64."""

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from keras_optim.kernels.cpu import platform

_WORD = ir.IntType(64)
PREFIX = "keras_optim_"
#: Numba's cache watches only a function's own file, but all of them depend on these two.
_VERSION = zlib.crc32(
    b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("native", "launcher"))
)


def provide(name: str, function: Any) -> None:
    """Let compiled code find a C function, or a piece of memory, by `symbol(name)`."""
    binding.add_symbol(PREFIX + name, platform.address_of(function))


def c_function(argument_count: int) -> Callable[[Any], Any]:
    """Compile a function with C's calling convention, or load it from Numba's cache."""

    def compile_function(function: Any) -> Any:
        function.__qualname__ += f"_{_VERSION:08x}"
        signature = types.int64(*[types.int64] * argument_count)
        options = {"error_model": "numpy", "_nrt": False}
        try:
            return numba.cfunc(signature, cache=True, **options)(function)
        except Exception:  # The cache is damaged, or can't be written.
            with contextlib.suppress(Exception):
                FunctionCache(function).flush()  # The next process fills it anew.
            return numba.cfunc(signature, **options)(function)

    return compile_function


def _element(builder: Any, arguments: Any, kind: Any) -> Any:
    return builder.gep(builder.inttoptr(arguments[0], kind.as_pointer()), [arguments[1]])


def _reader(dtype: Any) -> Any:
    def typed(_context: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.load(_element(builder, arguments, context.get_value_type(dtype)))

        return dtype(types.int64, types.int64), generate

    return intrinsic(typed)


def _writer(dtype: Any) -> Any:
    def typed(_context: Any, address: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            builder.store(arguments[2], _element(builder, arguments, context.get_value_type(dtype)))
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, dtype), generate

    return intrinsic(typed)


#: Each takes an address and an index, as into an array of its type.
word, set_word = _reader(types.int64), _writer(types.int64)
int32, set_int32 = _reader(types.int32), _writer(types.int32)
double, set_double = _reader(types.float64), _writer(types.float64)
set_single = _writer(types.float32)


@intrinsic
def take_next(_context: Any, address: Any) -> Any:
    """Add 1 to a counter that threads share, and return what it was."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _WORD.as_pointer())
        return builder.atomic_rmw("add", counter, _WORD(1), "monotonic")

    return types.int64(types.int64), generate


@intrinsic(prefer_literal=True)
def symbol(_context: Any, name: Any) -> Any:
    """The address that was provided. Unlike a number, a name survives in Numba's cache."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [])
        found = cgutils.get_or_insert_function(builder.module, kind, PREFIX + name.literal_value)
        return builder.ptrtoint(found, _WORD)

    return types.int64(name), generate


@intrinsic
def call(_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        kind = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(types.int64, arguments), generate


def compile_assembly(text: str) -> binding.ExecutionEngine:
    """Its functions last as long as the engine does."""
    machine, module = platform.host().machine(), binding.parse_assembly(text)
    module.verify()
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


for _name, _address in platform.system_functions().items():
    binding.add_symbol(_name, _address)
    provide(_name, _address)
with global_compiler_lock:
    _threads = compile_assembly(platform.host().thread_functions())
    for _name in ("start_thread", "join_thread"):
        provide(_name, _threads.get_function_address(_name))
