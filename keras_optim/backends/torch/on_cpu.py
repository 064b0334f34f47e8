"""Launching a CPU kernel on PyTorch's tensors, with PyTorch's threads."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keras_optim.backends import cpu_kernels
from keras_optim.backends.base import Tensor, TensorLists
from keras_optim.backends.job import Job, Table
from keras_optim.backends.torch.launch import KernelLaunch
from keras_optim.kernels.cpu import platform
from keras_optim.lowering.lowered import GRADIENT, Stage
from keras_optim.lowering.passes import Sharing


class CpuLaunch(KernelLaunch):
    def __init__(self, job: Job, stage: Stage, tensors: TensorLists, device: torch.device) -> None:
        super().__init__(job, stage, stage.plan, tensors, device)
        addresses: list[int] = []
        self._gradients, self._positions = slice(0), np.zeros(0, int)
        for operand in self.plan.operands:
            if operand.name == GRADIENT:
                self._gradients = slice(len(addresses), len(addresses) + len(job.positions))
                self._positions = np.array(job.positions)
                addresses += [0] * len(job.positions)
            elif operand.sharing == Sharing.OWN:
                addresses += [tensor.data_ptr() for tensor in tensors[operand.name]]
        self._first_other = len(addresses)
        self._buffers = np.array(addresses + [0] * len(self._others), np.int64)
        self._threads = 0
        self._function = importlib.import_module("keras_optim.kernels.cpu.launcher").launch.ctypes

    def _launch(self, step: Any, table: Table, others: list[int]) -> tuple[Tensor, ...]:
        if self._threads != (threads := torch.get_num_threads()):
            pool = platform.torch_thread_pool(str(Path(torch.__file__).parent))
            width = table.settings.shape[1]
            self._schedule = cpu_kernels.schedule(
                self.job.lowered, self.stage, width, threads, pool
            )
            self._fixed = (self._schedule.ctypes.data, self._buffers.ctypes.data)
            self._threads = threads
        self._buffers[self._gradients] = step.addresses[self._positions]
        self._buffers[self._first_other :] = others
        settings = np.ascontiguousarray(table.settings, self.plan.number_dtype)
        if not self.plan.results:
            self._function(*self._fixed, settings.ctypes.data, 0)
            return ()
        results = np.empty((len(self.plan.results), len(self.job.weights)), settings.dtype)
        self._function(*self._fixed, settings.ctypes.data, results.ctypes.data)
        return tuple(map(torch.from_numpy, results))
