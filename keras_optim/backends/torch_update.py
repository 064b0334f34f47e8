"""Eager PyTorch updates, in place: a fused kernel where one fits, else the rule's `Program`.

Work of several passes is cut into blocks that stay in the cache, and small tensors are bundled
into blocks so that they share each call.
"""

from collections.abc import Iterator

import torch

from keras_optim.backends import torch_kernels
from keras_optim.backends.base import Job, Tensor
from keras_optim.backends.torch_kernels import Columns, Fused
from keras_optim.backends.torch_program import Node, Program, Term

Block = dict[str, Tensor]

#: Up to this many elements, a call costs more than the copy that lets tensors share it.
SMALL = 8_192
#: Elements in a block, for each CPU thread.
CPU_BLOCK = 262_144
#: Elements in a block on an accelerator, where blocks only bound the scratch memory.
DEVICE_BLOCK = 1 << 24


def run(job: Job) -> bool:
    """Do the job and return True, or return False if its tensors need the plain rule."""
    if job.recipe.compensated or not job.recipe.elementwise:
        return False
    layout = job.recipe.cache.get("layout")
    if layout is None or layout.variables is not job.variables:
        layout = job.recipe.cache["layout"] = _Layout(job)
    if not layout.is_plain():
        return False

    # The kernels walk raw memory, whatever the strides and dtypes.
    dtype = layout.like.dtype
    gradients = [
        g if g.dtype is dtype and g.is_contiguous() else g.to(dtype).contiguous()
        for g in job.gradients
    ]
    columns = {**layout.columns, "gradient": gradients}
    shrinkage = job.scalars["shrinkage"] if job.recipe.shrinks else 0.0
    fused = torch_kernels.choose(job.kernel(), shrinkage, layout.like.device)
    if fused and shrinkage and not fused.shrinks:
        fused = None
    if fused and fused.gradient_factor == 1 and not job.recipe.alters_gradient:
        fused.run(columns)
    else:
        _run_in_blocks(job, layout, columns, fused)
    return True


def _run_in_blocks(job: Job, layout: "_Layout", columns: Columns, fused: Fused | None) -> None:
    inputs = {name: Term(Node(None)) for name in columns}
    values = {name: inputs[name] for name in layout.columns}
    rule = Program(inputs, job.recipe.advance(values, inputs["gradient"], job.scalars))
    for bundle in layout.bundles:
        bundle.run(rule, columns, layout)
    if fused is None:
        for block in layout.blocks(columns):
            layout.execute(rule, block)
        return

    gradient = job.recipe.gradient(inputs["gradient"], inputs["weight"], job.scalars)
    prepare = Program(
        {**inputs, "prepared": Term(Node(None))}, {"prepared": gradient * fused.gradient_factor}
    )
    for block in layout.blocks(columns):
        prepared = layout.spare("prepared", block["weight"].numel())
        layout.execute(prepare, {**block, "prepared": prepared})
        fused.run({name: [part] for name, part in block.items()} | {"gradient": [prepared]})


class _Layout:
    """What stays the same from step to step for one list of weights, scratch memory included."""

    def __init__(self, job: Job) -> None:
        self.variables = job.variables
        self.columns = {
            name: [each[name]._value for each in job.variables] for name in job.variables[0]
        }
        weights = self.columns["weight"]
        self.like = weights[0]
        self._are_parameters = all(type(weight) is torch.nn.Parameter for weight in weights)
        self._block = CPU_BLOCK * torch.get_num_threads() if self.like.is_cpu else DEVICE_BLOCK
        self._capacity = min(self._block, sum(weight.numel() for weight in weights))
        self._buffers: dict[str | int, Tensor] = {}
        self._large = [index for index, weight in enumerate(weights) if weight.numel() > SMALL]
        self.bundles: list[_Bundle] = []
        for index, weight in enumerate(weights):
            if weight.numel() <= SMALL:
                if not self.bundles or self.bundles[-1].size + weight.numel() > self._block:
                    self.bundles.append(_Bundle())
                self.bundles[-1].add(index, weight)

    def is_plain(self) -> bool:
        """False for sharded, fake and strided weights, whose memory is not one run of values."""
        return self._are_parameters and all(map(torch.Tensor.is_contiguous, self.columns["weight"]))

    def spare(self, name: str | int, size: int) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self.like.new_empty(self._capacity)
        return self._buffers[name][:size]

    def blocks(self, columns: Columns) -> Iterator[Block]:
        for index in self._large:
            split = (column[index].view(-1).split(self._block) for column in columns.values())
            for parts in zip(*split, strict=True):
                yield dict(zip(columns, parts, strict=True))

    def execute(self, program: Program, block: Block) -> None:
        registers = [block[name] for name in program.reads]
        size = registers[0].numel()
        program.run(registers + [self.spare(i, size) for i in range(program.scratch_count)])


class _Bundle:
    """Small tensors that are copied into one block, updated there and copied back."""

    def __init__(self) -> None:
        self.size = 0
        self._indices: list[int] = []
        self._shapes: list[torch.Size] = []
        self._views: Columns = {}

    def add(self, index: int, weight: Tensor) -> None:
        self.size += weight.numel()
        self._indices.append(index)
        self._shapes.append(weight.shape)

    def run(self, program: Program, columns: Columns, layout: _Layout) -> None:
        block = {name: layout.spare(name, self.size) for name in program.reads}
        members = {name: [columns[name][index] for index in self._indices] for name in block}
        for name, flat in block.items():
            if name not in self._views:
                parts = flat.split([shape.numel() for shape in self._shapes])
                self._views[name] = list(map(torch.Tensor.view, parts, self._shapes))
            torch._foreach_copy_(self._views[name], members[name])
        layout.execute(program, block)
        for name in program.writes:
            torch._foreach_copy_(members[name], self._views[name])
