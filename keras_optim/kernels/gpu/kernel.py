"""Compiles a stage with Triton and launches it. It sees device memory only as addresses."""

import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from keras_optim.kernels.gpu import library, source
from keras_optim.lowering.passes import KernelPlan, Operand, Sharing


class Launchable:
    """A Triton kernel. Launches after the first bypass the JIT, and take a third of the time."""

    def __init__(self, function: Any, **options: int) -> None:
        self._function = function
        self._options = options
        self._compiled: Any = None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._compiled is not None:
            self._compiled[grid](*arguments)
        else:  # The interpreter compiles nothing, and returns None.
            self._compiled = self._function[grid](*arguments, **self._options)


def load(text: str) -> dict[str, Any]:
    """Run generated source. Triton reads a kernel's text back through `inspect`."""
    name = f"keras_optim_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    file = f"{name}.py"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"__name__": name}
    exec(compile(text, file, "exec"), namespace)
    return namespace


class GpuKernel:
    """A stage's Triton kernels for one GPU, which must be the current device at every launch."""

    def __init__(self, text: str, plan: KernelPlan) -> None:
        module = load(text)
        self._passes = [
            (Launchable(module[f"pass_{number}"], **source.options(plan)), bool(each.sums))
            for number, each in enumerate(plan.passes)
        ]
        self._add_tiles = Launchable(library.add_tiles)
        self._sums = len(plan.sums)
        self._dtype = getattr(tl, plan.number_dtype)

    def launch(
        self,
        weights: int,
        tiles: int,
        table: int,
        owners: int,
        gradients: int,
        settings: int,
        scratch: int,
        others: Sequence[int],
    ) -> None:
        """Launch every pass. A tile is the part of one weight that one Triton program handles.

        Args:
            weights, tiles: How many there are of each.
            table, owners: The device addresses of the arrays from `tile_tables`.
            gradients, settings: The device addresses of this step's inputs.
            scratch: The address of room for `weights + tiles` numbers for each sum. The finished
                sums are written at its start.
            others: The result of `operand_arguments`.
        """
        partials = scratch + self._sums * weights * self._dtype.primitive_bitwidth // 8
        arguments = (table, owners, weights, tiles, gradients, settings, scratch, partials, *others)
        for function, has_sums in self._passes:
            if tiles:
                function((tiles, 1, 1), *arguments)
            if has_sums:
                grid = (weights, self._sums, 1)
                self._add_tiles(grid, table, partials, scratch, tiles, self._dtype)


def tile_tables(
    plan: KernelPlan, sizes: Sequence[int], addresses: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """The arrays `table` and `owners`, through which a tile finds its data.

    `table` has a column for each weight: its size, its first tile, and its variables' addresses.
    `owners` holds each tile's weight. `addresses` has a row for each variable of the plan.
    """
    counts = -(-np.array(sizes, np.int64) // source.tile_size(plan))
    rows = [sizes, np.cumsum(counts) - counts, *addresses]
    return np.array(rows, np.int64), np.repeat(np.arange(len(sizes), dtype=np.int32), counts)


def operand_arguments(
    operands: Sequence[Operand], size: int, addresses: Sequence[int]
) -> list[int]:
    """The kernel arguments for the stacked and shared operands, given an address for each."""
    others = [each for each in operands if each.sharing != Sharing.OWN]
    return [
        number
        for each, address in zip(others, addresses, strict=True)
        for number in (address, each.stride(size), each.inner, each.count)
    ]
