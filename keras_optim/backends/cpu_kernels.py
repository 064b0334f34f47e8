"""Decides whether a job can use CPU kernels, and compiles them. Numba is imported only if so."""

import functools
import importlib
from typing import Any

from keras_optim.backends.job import Way
from keras_optim.kernels import check
from keras_optim.kernels.cpu import platform
from keras_optim.lowering.lowered import Lowered, Stage

NAME = "compiled CPU kernels"


def why_not(lowered: Lowered, hook: str | None = None) -> str | None:
    """Why this job can't use kernels, or None after compiling and checking them.

    `hook` names the module through which the backend launches them. Importing it registers it.
    """
    if not lowered.is_fused:
        return "`fused=False` is set"
    if reason := platform.host().why_unsupported() or (hook and _why_no_hook(hook)):
        return reason
    kernels = (kernel_of(stage) for stage in lowered.stages if stage.is_elementwise)
    return next((each for each in kernels if isinstance(each, str)), None)


def kernel_of(stage: Stage) -> Any:
    """The stage's `CpuKernel`, or the reason why it has none."""
    if "cpu kernel" not in stage.cache:
        stage.cache["cpu kernel"] = check.or_reason(lambda: _module().compiled(stage))
    return stage.cache["cpu kernel"]


def schedule(lowered: Lowered, stage: Stage, width: int, threads: int, pool: int = 0) -> Any:
    """The launch description for a stage. `width` is the number of columns in the settings."""
    useful = _module().useful_threads(lowered.sizes, threads, bool(pool))
    return kernel_of(stage).schedule(
        stage.plan, lowered.sizes, lowered.columns, width, useful, pool
    )


def way(reason: str | None, otherwise: str) -> Way:
    return Way(otherwise, reason) if reason else Way(NAME)


def _module() -> Any:
    return importlib.import_module("keras_optim.kernels.cpu.kernel")


@functools.cache
def _why_no_hook(module: str) -> str | None:
    outcome = check.or_reason(lambda: importlib.import_module(module).check())
    return outcome if isinstance(outcome, str) else None
