"""Compiles a stage into a CPU kernel, and describes its launches. Importing this loads Numba."""

import ctypes
import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from keras_optim.kernels import check
from keras_optim.kernels.cpu import assembly, launcher, native, platform
from keras_optim.lowering.lowered import Stage, TableLayout
from keras_optim.lowering.passes import Access, KernelPlan, Operand, Sharing
from keras_optim.rules import node as nodes
from keras_optim.rules.graph import Graph

_TASK_BLOCKS = 2_048
#: Starting a thread costs about as much as updating a tenth of this many elements.
_ELEMENTS_PER_THREAD = 400_000
#: More threads than this gain no memory bandwidth, and each one takes time to start.
_MOST_THREADS = 16


class CpuKernel:
    """A compiled kernel. It is never freed, since a backend may have compiled a call to it."""

    def __init__(self, text: str, stage: Stage) -> None:
        plan = stage.plan
        self._engine = native.compile_assembly(text)
        passes = [self._engine.get_function_address(f"pass_{n}") for n in range(len(plan.passes))]
        # Identify the kernel by a hash. An address would differ per process and defeat XLA's cache.
        self._number = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
        self._entry = (ctypes.c_int64 * (2 + len(passes)))(
            launcher.kernels[0], self._number, *passes
        )
        launcher.kernels[0] = ctypes.addressof(self._entry)

    def schedule(
        self,
        plan: KernelPlan,
        sizes: Sequence[int],
        columns: Sequence[int],
        table_width: int,
        threads: int,
        pool: int = 0,
        operands: Sequence[Operand] | None = None,
    ) -> np.ndarray:
        """The launch description for weights of these sizes and table columns.

        It is an int64 array, whose layout is documented in `launcher.py`.

        `pool` is 0, or the address of a function like OpenMP's `GOMP_parallel`.
        """
        operands, lanes = operands or plan.operands, assembly.lanes_of(plan)
        tasks = np.cumsum([0, *(math.ceil(size / (lanes * _TASK_BLOCKS)) for size in sizes)])
        written = [each.sharing for each in operands if each.is_written]
        fields = {
            launcher.KERNEL: self._number,
            launcher.THREADS: threads,
            launcher.POOL: pool,
            launcher.PASSES: len(plan.passes),
            launcher.SUMS: len(plan.sums),
            launcher.RESULTS: len(plan.results),
            launcher.OPERANDS: len(operands),
            launcher.WEIGHTS: len(sizes),
            launcher.TASKS: tasks[-1],
            launcher.SCALAR_BYTES: np.dtype(plan.number_dtype).itemsize,
            launcher.TABLE_WIDTH: table_width,
            launcher.LANES: lanes,
            launcher.TASK_BLOCKS: _TASK_BLOCKS,
            launcher.VARIABLES: written.count(Sharing.OWN) * len(sizes),
        }
        records: list[int] = []
        buffer_bytes: list[int] = []
        for each in operands:
            record = {
                launcher.FIRST_BUFFER: len(buffer_bytes),
                launcher.BUFFER_STEP: each.sharing == Sharing.OWN,
                launcher.STRIDE: each.stride(sizes[0]),
                launcher.ITEM_BYTES: each.item_size,
                launcher.PER_BLOCK: {Access.ELEMENT: lanes, Access.BLOCK: 1}.get(each.access, 0),
                launcher.IS_WRITTEN: each.is_written,
                launcher.INNER: each.inner,
                launcher.COUNT: each.count,
            }
            records += [record[field] for field in range(launcher.OPERAND_FIELDS)]
            buffer_bytes += [length * each.item_size for length in each.buffer_lengths(sizes)]
        buffer_bytes.append(len(plan.results) * len(sizes) * fields[launcher.SCALAR_BYTES])
        head = [fields[field] for field in range(launcher.FIELDS)]
        return np.array([*head, *records, *tasks[:-1], *sizes, *columns, *buffer_bytes], np.int64)

    def check(self, stage: Stage) -> None:
        def launch(
            operands: Sequence[Operand],
            size: int,
            buffers: list[np.ndarray],
            settings: dict[str, np.ndarray],
        ) -> np.ndarray:
            table = np.zeros((len(stage.layout.names), 2), stage.layout.dtype)
            for name, values in settings.items():
                table[stage.layout.names.index(name)] = values
            schedule = self.schedule(stage.plan, (size, size), (0, 1), 2, 2, operands=operands)
            addresses = np.array([each.ctypes.data for each in buffers], np.int64)
            results = np.zeros((len(stage.plan.results), 2), table.dtype)
            launcher.launch.ctypes(*(x.ctypes.data for x in (schedule, addresses, table, results)))
            return results

        check.check(stage.plan, 173, launch)


def useful_threads(sizes: Sequence[int], available: int, has_pool: bool = False) -> int:
    """The number of threads worth using. A pool's are already running, so need less work each."""
    if has_pool:
        return max(1, min(available, sum(sizes) // (_ELEMENTS_PER_THREAD // 8)))
    return max(1, min(available, _MOST_THREADS, sum(sizes) // _ELEMENTS_PER_THREAD))


_by_text: dict[str, CpuKernel] = {}
_checked: set[str] = set()


@global_compiler_lock
def compiled(stage: Stage) -> CpuKernel:
    """The stage's kernel, checked against NumPy. Stages that differ only in shape share one."""
    rows = {name: stage.layout.names.index(name) for name in stage.plan.settings}
    text = assembly.emit(stage.plan, rows, platform.host())
    if text not in _by_text:
        _by_text[text] = CpuKernel(text, stage)
    if text not in _checked:
        _by_text[text].check(stage)
        _checked.add(text)
    return _by_text[text]


def trial_launch() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs of a tiny launch that triples a weight, to test that a backend can launch it."""
    weight = np.arange(40, dtype="float32")
    product = nodes.tensor("weight", weight.shape, "float32", "float32") * nodes.setting("factor")
    stage = Stage(Graph({"weight": product}), True, TableLayout(("factor",), "float32"))
    schedule = compiled(stage).schedule(stage.plan, [weight.size], [0], 1, 1)
    return np.full((1, 1), 3, "float32"), weight, schedule
