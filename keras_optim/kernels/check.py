"""Before its first use, a kernel must agree with NumPy on a small input."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from keras_optim.lowering.arrays import NUMPY
from keras_optim.lowering.passes import Access, KernelPlan, Operand, Sharing
from keras_optim.lowering.program import Program

_Made = TypeVar("_Made")
#: Runs a kernel in place on two weights of one size. It takes the operands, the size, an array
#: for each buffer, and the settings by name. It returns a row of two numbers for each result.
Launch = Callable[[Sequence[Operand], int, list[np.ndarray], dict[str, np.ndarray]], np.ndarray]

_WEIGHTS = 2
_REPETITIONS = {Access.ROW: (45, 3), Access.COLUMN: (1, 45)}
_warned: set[str] = set()


class KernelError(Exception):
    """The reason why a kernel can't be used."""


def or_reason(make: Callable[[], _Made]) -> _Made | str:
    """Return `make()`. If it raises, return the reason as a string, and warn once per reason."""
    try:
        return make()
    except KernelError as error:
        reason = str(error)
    except Exception as error:
        detail = (str(error).strip().splitlines() or [""])[-1]
        reason = f"the kernel can't be compiled or run ({type(error).__name__}: {detail})"
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"keras-optim uses the backend's own operations, which are slower, because {reason}. "
            "The results are the same.",
            stacklevel=2,
        )
    return reason


def check(plan: KernelPlan, size: int, launch: Launch) -> None:
    """Raise a `KernelError` if the kernel disagrees with NumPy.

    `size` should not be a multiple of the block size, so that a partial block is tested too.
    """
    random, program = np.random.default_rng(0), Program(plan.graph, "float64")
    operands = [
        each._replace(inner=repeats[0], count=repeats[1])
        if (repeats := _REPETITIONS.get(each.access))
        else each
        for each in plan.operands
    ]
    values = {each.name: _sample(each, size, random) for each in operands}
    # Run twice. Int8 slots start as zeros, so only the second round decodes real values.
    for _ in range(2):
        settings = {name: _setting(plan, name, random) for name in plan.settings}
        with np.errstate(all="ignore"):
            expected = [
                program.run(NUMPY, _inputs(operands, size, values, settings, weight))
                for weight in range(_WEIGHTS)
            ]
            buffers = [
                buffer
                for each in operands
                for buffer in (
                    values[each.name] if each.sharing == Sharing.OWN else [values[each.name]]
                )
            ]
            results = launch(operands, size, buffers, settings)
            actual = values | dict(zip(plan.results, results, strict=True))
            for name in plan.graph.outputs:
                for weight in range(_WEIGHTS):
                    if not _agrees(actual[name][weight], expected[weight][name]):
                        raise KernelError(f"a new kernel disagrees with NumPy about `{name}`")


def _setting(plan: KernelPlan, name: str, random: np.random.Generator) -> np.ndarray:
    if plan.graph.inputs[name].dtype == "bool":
        return random.permutation([False, True])
    return random.uniform(0.1, 0.9, _WEIGHTS).astype(plan.number_dtype).astype("float64")


def _sample(operand: Operand, size: int, random: np.random.Generator) -> np.ndarray:
    shape = (1 if operand.sharing == Sharing.SHARED else _WEIGHTS, operand.length(size))
    if "float" not in operand.dtype:
        return np.zeros(shape, operand.dtype)
    # Slots are positive, since a rule may take their roots.
    signs = random.choice([-1, 1], shape) if operand.name in ("gradient", "weight") else 1
    return (random.uniform(0.5, 1.5, shape) * signs).astype(operand.dtype)


def _inputs(
    operands: list[Operand],
    size: int,
    values: dict[str, np.ndarray],
    settings: dict[str, np.ndarray],
    weight: int,
) -> dict[str, np.ndarray]:
    inputs = {name: row[weight] for name, row in settings.items()}
    for operand in operands:
        own = values[operand.name][weight % len(values[operand.name])].copy()
        if operand.access in _REPETITIONS:
            own = own[np.arange(size) // operand.inner % operand.count]
        inputs[operand.name] = np.float64(own[0]) if operand.access == Access.SCALAR else own
    return inputs


def _agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether nearly all values are close.

    A few may differ a lot, since a fused multiply-add can flip a comparison or a rounding. The
    inputs are near 1, so a small difference of two still has the absolute error of a value near 1.
    Integer outputs encode such small values finely, so more of them are allowed to differ.
    """
    is_float = "float" in actual.dtype.name
    absolute = 1 if not is_float else 1e-5 if actual.ndim else 1e-3
    actual, expected = (np.asarray(each, "float64") for each in (actual, expected))
    is_close = np.isclose(actual, expected, 1e-3 * is_float, absolute, equal_nan=True)
    return bool(np.mean(~is_close) <= (0.01 if is_float else 0.1))
