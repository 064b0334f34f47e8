"""All that differs between processors and operating systems. Importing this does not load Numba."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

#: Flush-to-zero and denormals-are-zero, in x86's MXCSR register.
_NO_SUBNORMALS = 0x8040

_POSIX_THREADS = """
declare i32 @pthread_create(i64*, i64, i64, i64)
declare i32 @pthread_join(i64, i64)
define i64 @start_thread(i64 %function, i64 %argument) {
  %handle = alloca i64
  %code = call i32 @pthread_create(i64* %handle, i64 0, i64 %function, i64 %argument)
  %started = icmp eq i32 %code, 0
  %thread = load i64, i64* %handle
  %result = select i1 %started, i64 %thread, i64 0
  ret i64 %result
}
define i64 @join_thread(i64 %thread) {
  call i32 @pthread_join(i64 %thread, i64 0)
  ret i64 0
}
"""
_WINDOWS_THREADS = """
declare i64 @CreateThread(i64, i64, i64, i64, i32, i64)
declare i32 @WaitForSingleObject(i64, i32)
declare i32 @CloseHandle(i64)
define i64 @start_thread(i64 %function, i64 %argument) {
  %thread = call i64 @CreateThread(i64 0, i64 0, i64 %function, i64 %argument, i32 0, i64 0)
  ret i64 %thread
}
define i64 @join_thread(i64 %thread) {
  call i32 @WaitForSingleObject(i64 %thread, i32 -1)
  call i32 @CloseHandle(i64 %thread)
  ret i64 0
}
"""


class Target(NamedTuple):
    triple: str
    cpu: str = ""
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def why_unsupported(self) -> str | None:
        if self.triple.startswith(("aarch64", "arm64")):
            return None
        if self.is_x86 and {"+avx2", "+f16c"} <= set(self.features.split(",")):
            return None
        return "the CPU kernel needs arm64, or x86-64 with AVX2"

    def machine(self) -> binding.TargetMachine:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, jit=True)

    def thread_functions(self) -> str:
        """`start_thread(function, argument)`, which gives 0 if it fails, and `join_thread`."""
        return _WINDOWS_THREADS if "windows" in self.triple else _POSIX_THREADS

    def flush_subnormals(self) -> tuple[list[str], list[str], list[str]]:
        """Declarations, and the instructions for the start and for the end of a function.

        A moment that fades into the subnormal numbers would slow every later step on x86.
        """
        if not self.is_x86:
            return [], [], []
        load = "call void @llvm.x86.sse.ldmxcsr(i8* %mode.bytes)"
        start = [
            "%mode = alloca i32",
            "%mode.bytes = bitcast i32* %mode to i8*",
            "call void @llvm.x86.sse.stmxcsr(i8* %mode.bytes)",
            "%mode.old = load i32, i32* %mode",
            f"%mode.new = or i32 %mode.old, {_NO_SUBNORMALS}",
            "store i32 %mode.new, i32* %mode",
            load,
        ]
        declarations = [f"declare void @llvm.x86.sse.{name}mxcsr(i8*)" for name in ("st", "ld")]
        return declarations, start, ["store i32 %mode.old, i32* %mode", load]


@functools.cache
def host() -> Target:
    triple = binding.get_process_triple()
    # Every arm64 processor has the vector instructions that a kernel uses.
    if not triple.startswith("x86_64"):
        return Target(triple)
    return Target(triple, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


def cores() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def system_functions() -> dict[str, int]:
    """The address of each function of the system that kernels and their launcher call."""
    memory = ("calloc", "free", "memcpy")
    if sys.platform == "win32":
        threads = ("CreateThread", "WaitForSingleObject", "CloseHandle")
        libraries = {"ucrtbase": (*memory, "expm1", "log1p", "tanh"), "kernel32": threads}
    else:
        libraries = {None: (*memory, "pthread_create", "pthread_join")}
    return {
        name: address_of(getattr(ctypes.CDLL(library), name))
        for library, names in libraries.items()
        for name in names
    }


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def tensorflow_library(folder: str) -> ctypes.CDLL:
    """The shared library that has TensorFlow's C interface for plug-ins."""
    names = {
        "darwin": "libtensorflow_framework.2.dylib",
        "win32": "python/_pywrap_tensorflow_common.dll",
    }
    return ctypes.CDLL(str(Path(folder, names.get(sys.platform, "libtensorflow_framework.so.2"))))


@functools.cache
def torch_thread_pool(folder: str) -> int:
    """The address of the function that runs work on PyTorch's OpenMP threads, or 0."""
    if sys.platform != "linux":
        return 0
    library = ctypes.CDLL(str(Path(folder, "lib", "libtorch_cpu.so")))
    return address_of(getattr(library, "GOMP_parallel", 0))
