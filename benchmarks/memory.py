"""Peak memory that steps need beyond weights, gradients and slots. Reads Linux's `/proc`."""

import ctypes
import functools
import gc
import re
from pathlib import Path

import keras_optim
from benchmarks.cases import CASES, SHAPES
from benchmarks.steps import ON, makers, step_of
from benchmarks.timing import table
from keras_optim.backends.active import backend


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _extra_memory(make):
    step = make()
    step()  # Slots appear, and compilers finish.
    step()
    gc.collect()
    # Hand freed memory back and restart the peak, so that the steps' own requests show.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS")
    for _ in range(3):
        step()
    return _megabytes("VmHWM") - before


def memory(names):
    if backend.device_name() != "cpu" or not Path("/proc/self/clear_refs").exists():
        print("\nMemory is measured on a CPU under Linux only.")
        return
    rows = []
    for name in [name for name in ("Nesterov", "RMSprop", "Adam") if name in names]:
        steps = makers(CASES[name], SHAPES["large"])
        used = {who: _extra_memory(steps[who]) for who in ("ours", "Keras")}
        rows.append([name, *(f"{used[who]:.0f}" for who in ("ours", "Keras"))])
    for dtype in ("float32", "bfloat16"):
        arguments = (keras_optim, CASES["Adam"].ours, SHAPES["large"])
        make = functools.partial(step_of, *arguments, dtype=dtype, state_dtype="int8")
        rows.append([f"Adam, int8 state, {dtype} weights", f"{_extra_memory(make):.0f}", ""])
    table(f"{ON}: extra memory in a large step, in MB", ["optimizer", "ours", "Keras"], rows)
