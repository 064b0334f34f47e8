"""Launching Triton kernels on PyTorch's tensors. Triton is imported only if a weight needs it."""

import contextlib
import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keras_optim.backends.base import Tensor, TensorLists
from keras_optim.backends.job import Job, Table
from keras_optim.backends.torch.launch import KernelLaunch
from keras_optim.kernels import check
from keras_optim.kernels.gpu import source
from keras_optim.lowering.lowered import GRADIENT, Lowered, Stage
from keras_optim.lowering.passes import KernelPlan, Operand, Sharing
from keras_optim.lowering.program import Program
from keras_optim.rules.graph import Graph

NAME = "Triton kernels"


def serves(device: torch.device) -> bool:
    """Whether Triton runs on the device: "cuda", which includes ROCm, or a CPU if interpreted."""
    return device.type == ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")


def why_not(lowered: Lowered, device: torch.device) -> str | None:
    """Why this job can't use kernels, or None after compiling and checking them."""
    kernels = (_kernel_of(stage, device) for stage in lowered.stages if stage.is_elementwise)
    return next((each for each in kernels if isinstance(each, str)), None)


def _module() -> Any:
    try:
        importlib.import_module("triton")
    except ModuleNotFoundError:
        raise check.KernelError("Triton is not installed") from None
    return importlib.import_module("keras_optim.kernels.gpu.kernel")


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make the GPU current, since Triton launches on the current device and stream."""
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()


_kernels: dict[tuple[str, torch.device], Any] = {}


def _kernel_of(stage: Stage, device: torch.device) -> Any:
    """The stage's `GpuKernel`, or the reason why it has none."""
    plan = stage.prepared_plan
    if "triton" not in stage.cache:
        stage.cache["triton"] = source.emit(plan)
    key = (stage.cache["triton"], device)

    def make() -> Any:
        kernel = _module().GpuKernel(key[0], plan)
        with _current(device):
            launch = functools.partial(_launch_on_arrays, kernel, plan, device)
            check.check(plan, source.tile_size(plan) + 173, launch)
        return kernel

    if key not in _kernels:
        _kernels[key] = check.or_reason(make)
    return _kernels[key]


def _launch_on_arrays(
    kernel: Any,
    plan: KernelPlan,
    device: torch.device,
    operands: Sequence[Operand],
    size: int,
    buffers: list[np.ndarray],
    settings: dict[str, np.ndarray],
) -> np.ndarray:
    """Run the kernel on NumPy arrays, for the check before its first use."""

    def uploaded(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.reshape(-1).view(np.uint8)).to(device, copy=True)

    copies = list(map(uploaded, buffers))
    rest = (each.data_ptr() for each in copies)
    own = {x.name: [next(rest), next(rest)] for x in operands if x.sharing == Sharing.OWN}
    rows = [own[each.name] for each in source.variables_of(plan)]
    tables = _module().tile_tables(plan, (size, size), rows)
    tiles = len(tables[1])
    scratch = np.zeros((len(plan.sums) * (2 + tiles) + 1), plan.number_dtype)
    numbers = np.array([*settings.values(), (0, 0)], plan.number_dtype)
    given = list(
        map(uploaded, (*tables, np.array(own.get(GRADIENT, [0]), np.int64), numbers, scratch))
    )
    others = _module().operand_arguments(operands, size, list(rest))
    kernel.launch(2, tiles, *(each.data_ptr() for each in given), others)
    for array, copy in zip((*buffers, scratch), (*copies, given[-1]), strict=True):
        array.reshape(-1).view(np.uint8)[:] = copy.cpu().numpy()
    return scratch[: 2 * len(plan.results)].reshape(-1, 2)


class GpuLaunch(KernelLaunch):
    #: Where its gradients' addresses and its settings lie, in bytes from the upload's start.
    offsets: tuple[int, int]

    def __init__(self, job: Job, stage: Stage, tensors: TensorLists, device: torch.device) -> None:
        super().__init__(job, stage, stage.prepared_plan, tensors, device)
        self._kernel, self._arguments_of = _kernel_of(stage, device), _module().operand_arguments
        rows = [
            [x.data_ptr() for x in tensors[each.name]] for each in source.variables_of(self.plan)
        ]
        tables = _module().tile_tables(self.plan, job.lowered.sizes, rows)
        self._tables = [torch.from_numpy(each).to(device) for each in tables]
        self._fixed = (
            len(job.weights),
            len(tables[1]),
            *(each.data_ptr() for each in self._tables),
        )

    def _launch(self, step: Any, table: Table, others: list[int]) -> tuple[Tensor, ...]:
        plan, (weights, tiles), start = (
            self.plan,
            self._fixed[:2],
            step.uploaded[self.device].data_ptr(),
        )
        others = others and self._arguments_of(self._others, self.job.lowered.sizes[0], others)
        scratch: Any = None
        if plan.sums:
            rows = len(plan.sums) * (1 + -(-tiles // weights))
            dtype = getattr(torch, plan.number_dtype)
            scratch = torch.empty((rows, weights), dtype=dtype, device=self.device)
        with _current(self.device):
            changing = (start + self.offsets[0], start + self.offsets[1])
            self._kernel.launch(
                *self._fixed, *changing, scratch.data_ptr() if plan.sums else 0, others
            )
        return tuple(scratch[row] for row in range(len(plan.results)))


class Upload:
    """One host-to-device copy per step, with each launch's gradient addresses and settings."""

    def __init__(self, launches: list[GpuLaunch]) -> None:
        self.device = launches[0].device
        layout = launches[0].stage.layout
        self._dtype = np.dtype(layout.dtype)
        wanted = [
            [each.stage.settings_graph.outputs[name] for name in each.plan.settings]
            for each in launches
        ]
        rows = {node: row for row, node in enumerate(dict.fromkeys(n for x in wanted for n in x))}
        graph = Graph({str(row): node for node, row in rows.items()})
        self._prepare = Program(graph, "float64").on_numpy()
        self._inputs = {name: layout.names.index(name) for name in graph.inputs}

        positions: list[int] = []
        cells: list[tuple[int, int]] = []
        starts = []
        for launch, nodes in zip(launches, wanted, strict=True):
            starts.append((len(positions), len(cells)))
            positions += launch.job.positions
            cells += [
                (rows[node], column) for node in nodes for column in launch.job.lowered.columns
            ]
        for launch, (first_position, first_cell) in zip(launches, starts, strict=True):
            numbers = 8 * len(positions) + self._dtype.itemsize * first_cell
            launch.offsets = (8 * first_position, numbers)
        self._positions = np.array(positions, int)
        self._cells = np.array(cells, int).reshape(-1, 2).T
        self._words = len(positions) + -(-len(cells) * self._dtype.itemsize // 8)
        self._flat_cells: np.ndarray | None = None
        self._count = len(rows)

    def send(self, addresses: np.ndarray, table: Table) -> Tensor:
        settings = table.settings.astype("float64")
        if self._flat_cells is None:
            self._flat_cells = self._cells[0] * settings.shape[1] + self._cells[1]
        prepared = np.empty((self._count, settings.shape[1]), self._dtype)
        with np.errstate(all="ignore"):
            values = self._prepare({name: settings[row] for name, row in self._inputs.items()})
            for row, value in enumerate(values):
                prepared[row] = value
        # PyTorch hands out a pinned buffer again only once its copy is done.
        is_gpu = self.device.type == "cuda"
        pinned = torch.empty(self._words, dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        words, count = pinned.numpy(), len(self._positions)
        words[:count] = addresses[self._positions]
        words[count:].view(self._dtype)[: len(self._flat_cells)] = prepared.take(self._flat_cells)
        return pinned.to(self.device, non_blocking=True, copy=True)
