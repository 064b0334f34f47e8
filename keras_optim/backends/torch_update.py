"""Eager PyTorch updates, in place: a fused kernel where one fits, else the rule's `Program`.

Work of several passes is cut into blocks that stay in the cache, and small tensors are bundled
into blocks so that they share each call.
"""

import operator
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
    if not layout.are_parameters:
        return False
    shrinkage = job.scalars["shrinkage"] if job.recipe.shrinks else 0.0
    fused = torch_kernels.choose(job.kernel(), shrinkage, layout.like)
    if fused and shrinkage and not fused.shrinks:
        fused = None
    at_once = fused and fused.single_pass and not job.recipe.alters_gradient
    columns = {**layout.columns, "gradient": job.gradients}
    if not (fused and at_once) or fused.needs_packing:
        if not all(map(torch.Tensor.is_contiguous, columns["weight"])):
            return False
        columns["gradient"] = _packed(job.gradients, layout.like.dtype)

    if fused is None:
        _run_rule(job, layout, columns)
    elif at_once:
        fused.run(columns)
    else:
        _run_kernel_in_blocks(job, layout, columns, fused)
    return True


def _packed(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    dtypes = set(map(operator.attrgetter("dtype"), tensors))
    if dtypes == {dtype} and all(map(torch.Tensor.is_contiguous, tensors)):
        return tensors
    return [tensor.to(dtype).contiguous() for tensor in tensors]


def _run_rule(job: Job, layout: "_Layout", columns: Columns) -> None:
    inputs = {name: Term(Node(None)) for name in columns}
    values = {name: inputs[name] for name in layout.columns}
    rule = Program(inputs, job.recipe.advance(values, inputs["gradient"], job.scalars))
    for bundle in layout.bundles:
        members = bundle.members(columns)
        for name, results in bundle.execute(rule, members, layout).items():
            torch._foreach_copy_(members[name], results)
    for block in layout.blocks(columns):
        layout.execute(rule, block)


def _run_kernel_in_blocks(job: Job, layout: "_Layout", columns: Columns, fused: Fused) -> None:
    """The caller's gradients are left alone: altered ones go to scratch memory."""
    alter = None
    if job.recipe.alters_gradient:
        inputs = {name: Term(Node(None)) for name in ("weight", "gradient", "altered")}
        altered = job.recipe.gradient(inputs["gradient"], inputs["weight"], job.scalars)
        alter = Program(inputs, {"altered": altered})
    for bundle in layout.bundles:
        members = bundle.members(columns)
        if alter:
            members["gradient"] = bundle.execute(alter, members, layout)["altered"]
        fused.run(members)
    for block in layout.blocks(columns):
        if alter:
            scratch = layout.spare("altered", block["weight"].numel())
            layout.execute(alter, {**block, "altered": scratch})
            block["gradient"] = scratch
        fused.run({name: [part] for name, part in block.items()})


class _Layout:
    """What stays the same from step to step for one list of weights, scratch memory included."""

    def __init__(self, job: Job) -> None:
        self.variables = job.variables
        self.columns = {
            name: [each[name]._value for each in job.variables] for name in job.variables[0]
        }
        weights = self.columns["weight"]
        self.like = weights[0]
        #: False for sharded and fake weights, which are not plain memory.
        self.are_parameters = all(type(weight) is torch.nn.Parameter for weight in weights)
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

    def spare(self, name: str | int, size: int) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self.like.new_empty(self._capacity)
        return self._buffers[name][:size]

    def blocks(self, columns: Columns) -> Iterator[Block]:
        for index in self._large:
            flat = [column[index].view(-1) for column in columns.values()]
            split = [t.split(self._block) if t.numel() > self._block else (t,) for t in flat]
            for parts in zip(*split, strict=True):
                yield dict(zip(columns, parts, strict=True))

    def execute(self, program: Program, block: Block) -> None:
        registers = [block[name] for name in program.reads]
        size = registers[0].numel()
        program.run(registers + [self.spare(i, size) for i in range(program.scratch_count)])


class _Bundle:
    """Small tensors that are copied into one block and worked on there."""

    def __init__(self) -> None:
        self.size = 0
        self._indices: list[int] = []
        self._shapes: list[torch.Size] = []
        self._views: Columns = {}

    def add(self, index: int, weight: Tensor) -> None:
        self.size += weight.numel()
        self._indices.append(index)
        self._shapes.append(weight.shape)

    def members(self, columns: Columns) -> Columns:
        return {name: [column[i] for i in self._indices] for name, column in columns.items()}

    def execute(self, program: Program, members: Columns, layout: _Layout) -> Columns:
        """Run the program on copies of the members, and return the copies that it wrote."""
        block = {name: layout.spare(name, self.size) for name in program.reads}
        for name, flat in block.items():
            if name not in self._views:
                parts = flat.split([shape.numel() for shape in self._shapes])
                self._views[name] = list(map(torch.Tensor.view, parts, self._shapes))
            if name in members:
                torch._foreach_copy_(self._views[name], members[name])
        layout.execute(program, block)
        return {name: self._views[name] for name in program.writes}
