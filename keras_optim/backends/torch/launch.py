"""The base class of kernel launches on a CPU and on a GPU."""

from typing import Any

import torch

from keras_optim.backends.base import Tensor, TensorLists
from keras_optim.backends.job import Job, Table
from keras_optim.lowering.lowered import Stage
from keras_optim.lowering.passes import KernelPlan, Sharing


class KernelLaunch:
    """Runs one stage of one job. `tensors` are the job's variables, which must not move."""

    def __init__(
        self, job: Job, stage: Stage, plan: KernelPlan, tensors: TensorLists, device: torch.device
    ) -> None:
        self.job, self.stage, self.plan, self.device = job, stage, plan, device
        self._written = tensors["weight"] if "weight" in stage.writes else []
        self._others = [each for each in plan.operands if each.sharing != Sharing.OWN]

    def __call__(
        self, step: Any, table: Table, temporaries: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Launch the kernel, and return the stage's temporaries and results."""
        outputs, buffers = {}, []
        for operand in self._others:
            if operand.is_written:
                shape = (len(self.job.weights), *self.stage.graph.outputs[operand.name].shape)
                dtype = getattr(torch, operand.dtype)
                buffer = outputs[operand.name] = torch.empty(shape, dtype=dtype, device=self.device)
            elif operand.sharing == Sharing.SHARED:
                buffer = table.shared[operand.source].to(self.device)
            else:
                buffer = temporaries[operand.source].contiguous()
            buffers.append(buffer)
        sums = self._launch(step, table, [buffer.data_ptr() for buffer in buffers])
        if self._written:  # Autograd must notice that a saved weight has changed.
            torch.autograd.graph.increment_version(self._written)
        outputs.update(zip(self.plan.results, sums, strict=False))
        return outputs

    def _launch(self, step: Any, table: Table, others: list[int]) -> tuple[Tensor, ...]:
        """Call the kernel. Returns a vector for each result, with one entry for each weight."""
        raise NotImplementedError
