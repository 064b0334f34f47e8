"""Decides which jobs of an eager step run as kernels, and keeps what their launches need."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keras_optim.backends import cpu_kernels
from keras_optim.backends.base import Tensor
from keras_optim.backends.job import Job, JobList, Table, Way
from keras_optim.backends.torch import memory, on_cpu, on_gpu
from keras_optim.lowering.lowered import Stage

_OWN_OPERATIONS = "PyTorch's operations"


class BoundJob:
    """A job's kernel launches for its variables' current addresses, or why it can't use kernels."""

    def __init__(self, job: Job) -> None:
        lowered, first = job.lowered, job.weights[0]._value
        self.device = first.device
        self.tensors = {name: [v._value for v in each] for name, each in job.variables.items()}
        variables = list(itertools.chain(*job.variables.values()))
        tensors = [variable._value for variable in variables]
        #: Whether it is safe to update all its weights in place with one call.
        self.is_batchable = (
            lowered.is_fused
            and all(memory.is_ordinary(x) and x.device == self.device for x in (first, *tensors))
            and not memory.overlap(tensors)
        )
        self.launches: dict[Stage, Any] = {}
        has_triton = on_gpu.serves(self.device)
        reason: str | None
        if not lowered.is_fused:
            reason = "`fused=False` is set"
        elif not self.is_batchable:
            reason = (
                "the weights share memory, have moved to other devices, or are not plain tensors"
            )
        elif not (has_triton or first.is_cpu):
            reason = f"there are no kernels for the device '{self.device.type}'"
        elif not all(map(_fits, variables, tensors)):
            reason = "a weight is not contiguous, or not of its variable's dtype and shape"
        else:
            reason = (
                on_gpu.why_not(lowered, self.device) if has_triton else cpu_kernels.why_not(lowered)
            )
        self.way = Way(_OWN_OPERATIONS, reason)
        if not reason:
            self.way = Way(on_gpu.NAME if has_triton else cpu_kernels.NAME)
            kind = on_gpu.GpuLaunch if has_triton else on_cpu.CpuLaunch
            stages = (stage for stage in lowered.stages if stage.is_elementwise)
            self.launches = {each: kind(job, each, self.tensors, self.device) for each in stages}


def _fits(variable: Any, tensor: Tensor) -> bool:
    expected = (getattr(torch, variable.dtype), tuple(variable.shape))
    return (tensor.dtype, tensor.shape) == expected and memory.is_packed(tensor)


class Launcher:
    """Checks the memory of one step's jobs, and prepares their kernel launches."""

    def __init__(self, jobs: JobList) -> None:
        self._jobs = list(jobs)
        variables = (v for job in jobs for each in job.variables.values() for v in each)
        self._tensors = list({id(v): v._value for v in variables}.values())
        self._weights = list({id(v): v._value for job in jobs for v in job.weights}.values())
        self._bind()

    def _bind(self) -> None:
        self._has_memory = all(map(memory.is_ordinary, (*self._weights, *self._tensors)))
        self._addresses = list(map(memory.address_of, self._tensors)) if self._has_memory else []
        self._guards: Any = memory.guards_of(self._weights) if self._has_memory else None
        self.bound = {job: BoundJob(job) for job in self._jobs}
        launches = [each for bound in self.bound.values() for each in bound.launches.values()]
        on_gpus = [each for each in launches if isinstance(each, on_gpu.GpuLaunch)]
        devices = dict.fromkeys(each.device for each in on_gpus)
        self._uploads = [on_gpu.Upload([x for x in on_gpus if x.device == d]) for d in devices]

    def begin(self, gradients: Sequence[Any], table: Table) -> "StepGradients":
        # `tensor.data = ...` can give a variable other memory, or another layout of the same.
        if self._has_memory and not (
            self._guards.check(*self._weights)
            and self._addresses == list(map(memory.address_of, self._tensors))
        ):
            self._bind()
        step = StepGradients(gradients)
        step.bound = self.bound
        if isinstance(gradients, memory.CheckedGradients):
            step.addresses, step.unusable = np.frombuffer(gradients.addresses, np.int64), set()
        else:
            usable = [
                memory.is_ordinary(x) and (x.is_meta or memory.is_packed(x)) for x in gradients
            ]
            pairs = zip(gradients, usable, strict=True)
            step.addresses = np.array([x.data_ptr() if ok else 0 for x, ok in pairs], np.int64)
            step.unusable = {position for position, ok in enumerate(usable) if not ok}
        step.uploaded = {each.device: each.send(step.addresses, table) for each in self._uploads}
        return step


class StepGradients(list[Any]):
    """One step's gradients, with the addresses and uploads that its kernel launches need."""

    bound: dict[Job, BoundJob]
    addresses: np.ndarray
    #: The positions of the gradients that are missing, sparse or not plain memory.
    unusable: set[int]
    #: By GPU, the step's settings and the gradients' addresses.
    uploaded: dict[torch.device, Tensor]
