"""Runs an elementwise graph with PyTorch's `_foreach` calls, each on all weights of a job.

Eager steps use these operations of PyTorch's own where our kernels can't run, as on Apple's GPUs or
without Triton.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from keras_optim.backends.base import Tensor, TensorLists
from keras_optim.backends.torch.arrays import TorchArrays
from keras_optim.lowering.lowered import Lowered
from keras_optim.lowering.program import Call, Program
from keras_optim.rules.graph import Graph, in_order, substitute
from keras_optim.rules.node import Node
from keras_optim.rules.operations import OPERATIONS, Category

#: The most elements that `_foreach` calls work on at a time, which bounds their scratch memory.
_PORTION = 1 << 26
_NAMES = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    **{name: name for name in ("abs", "exp", "expm1", "floor", "log", "sign", "sqrt", "tanh")},
    "maximum": "maximum",
    "minimum": "minimum",
}
#: Tensors with fewer elements are stacked, since the copy costs less than a call for each.
_SMALL = 1 << 18
_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")


class Tensors(list[Tensor]):
    """A tensor for each weight, as opposed to a scalar for each."""

    #: Whether they are temporaries, which may be overwritten.
    is_scratch = False


def run(
    lowered: Lowered,
    arrays: TorchArrays,
    tensors: TensorLists,
    prepared: dict[str, np.ndarray],
    shared: dict[str, Tensor],
) -> dict[str, Tensor]:
    """Update the tensors in place, and return each result as a vector over the weights."""
    stage = lowered.whole
    results: TensorLists = {name: [] for name in stage.results}
    for part in _portions(lowered.sizes):
        own = {name: each[part] for name, each in tensors.items()}
        settings = _as_numbers({name: vector[part] for name, vector in prepared.items()})
        known = {
            name: bool(value) for name, value in settings.items() if value is True or value == 0
        }
        key = ("foreach", *known.items())
        if key not in stage.cache:
            stage.cache[key] = _Foreach(
                _simplified(stage.prepared_graph, known), stage.layout.dtype
            )
        outputs = stage.cache[key].run(arrays, own, settings | shared)
        for name, value in outputs.items():
            if name in results:
                results[name].append(value)
            else:
                _write(own[name], value)
    return {name: torch.cat(parts) for name, parts in results.items()}


def _portions(sizes: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > _PORTION:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def _write(targets: list[Tensor], values: Any) -> None:
    if not isinstance(values, list):
        torch._foreach_zero_(targets)
        if values:
            torch._foreach_add_(targets, values)
    elif values[0] is not targets[0]:
        torch._foreach_copy_(targets, values)


def _as_numbers(prepared: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Each setting as one number if all weights agree on it, and else as a list."""
    return {n: v[0].item() if (v == v[0]).all() else v.tolist() for n, v in prepared.items()}


def _simplified(graph: Graph, known: Mapping[str, bool]) -> Graph:
    """The graph without the work that is unused. `known` marks settings that are true or zero."""

    def truth(node: Node) -> bool | None:
        source = node.operands[0] if node.op == "lift" else node
        return known.get(source.detail) if source.op == "input" else None

    def shortcut(node: Node) -> Node | None:
        first, *others = node.operands or (node,)
        if node.op == "logical_and" and False in map(truth, node.operands):
            return next(each for each in node.operands if truth(each) is False)
        if node.op == "where" and truth(first) is not None:
            chosen = others[0 if truth(first) else 1]
            return chosen if chosen.type == node.type else None
        is_sum = node.op in ("add", "subtract") and first.type == node.type
        is_idle = is_sum and others[0].op == "multiply" and False in map(truth, others[0].operands)
        return first if is_idle else None

    outputs = graph.outputs
    while True:
        found = ((node, shortcut(node)) for node in in_order(outputs.values()))
        pair = next(((node, other) for node, other in found if other is not None), None)
        if pair is None:
            changed = {k: v for k, v in outputs.items() if (v.op, v.detail) != ("input", k)}
            # One variable's value goes to another as a copy, since it may be written first.
            return Graph({k: v * 1 if v.op == "input" else v for k, v in changed.items()})
        outputs = substitute(outputs, dict([pair]))


class _Foreach:
    """Runs a graph, and computes in place wherever a variable's old value is no longer needed."""

    def __init__(self, graph: Graph, number_dtype: str) -> None:
        self._program = Program(graph, number_dtype)
        self._in_place: dict[int, int] = {}
        for name in graph.writes:
            self._in_place |= self._chain(self._program.outputs[name], name) or {}

    def _chain(self, position: int, name: str) -> dict[int, int] | None:
        """The calls that can compute `position` in place in variable `name`: {call: operand}."""
        call = self._program.calls[position]
        op = call.instruction.op
        if op == "input":
            return {} if call.instruction.detail == name else None
        for operand in call.operands[: 2 if op in _COMMUTATIVE else 1] if op in _NAMES else ():
            if operand in call.last_uses and (earlier := self._chain(operand, name)) is not None:
                return earlier | {position: operand}
        return None

    def run(
        self, arrays: TorchArrays, tensors: TensorLists, scalars: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the outputs. The caller copies those that were not computed in place."""
        inputs = {**scalars, **{name: Tensors(each) for name, each in tensors.items()}}
        values: list[Any] = []
        for position, call in enumerate(self._program.calls):
            op, detail, dtype = call.instruction[:3]
            operands = [values[each] for each in call.operands]
            if op == "input":
                value = inputs[detail]
            elif op == "constant":
                value = _python_type(dtype)(detail)
            elif op == "size":
                value = [each.numel() for each in operands[0]]
            elif op in ("sum", "squares"):
                value = arrays.cast(_sums(arrays, call, operands[0]), dtype)
            elif call.is_scalar:
                value = _apply(
                    arrays, call, [self._as_tensor(arrays, call, *x) for x in enumerate(operands)]
                )
            elif op == "lift":
                value = _lifted(arrays, operands[0], dtype)
            elif op == "fill" and isinstance(operands[1], int | float):
                value = operands[1]
            else:
                value = self._on_tensors(arrays, position, operands)
            values.append(value)
            for finished in call.last_uses:
                values[finished] = None
        return {name: values[position] for name, position in self._program.outputs.items()}

    def _as_tensor(self, arrays: TorchArrays, call: Call, index: int, value: Any) -> Tensor:
        if torch.is_tensor(value):
            return value
        return arrays.constant(value, self._program.calls[call.operands[index]].instruction.dtype)

    def _on_tensors(self, arrays: TorchArrays, position: int, operands: list[Any]) -> Any:
        call = self._program.calls[position]
        op, order = call.instruction.op, list(range(len(operands)))
        reusable = [
            index
            for index in order[: 2 if op in _COMMUTATIVE else 1]
            if call.operands[index] == self._in_place.get(position)
            or (
                position not in self._in_place
                and call.operands[index] in call.last_uses
                and getattr(operands[index], "is_scratch", False)
            )
        ]
        if op in _COMMUTATIVE and (reusable == [1] or not isinstance(operands[0], Tensors)):
            order.reverse()
        first, *others = (operands[index] for index in order)
        # PyTorch has no `_foreach` form for some mixtures of tensors and scalars.
        is_on_device = any(map(torch.is_tensor, others))
        has_form = op in ("add", "multiply", "divide") or (op in _NAMES and not is_on_device)
        if not (has_form and isinstance(first, Tensors)):
            return self._one_by_one(arrays, call, operands)
        name = f"_foreach_{_NAMES[op]}{'_' * bool(reusable)}"
        # Unless it is named, `add` takes the overload that reads its scalar from the device.
        function = getattr(torch.ops.aten, name).Tensor if is_on_device else getattr(torch, name)
        if reusable:
            function(first, *others)
            return first
        result = Tensors(function(first, *others))
        result.is_scratch = True
        return result

    def _one_by_one(self, arrays: TorchArrays, call: Call, operands: list[Any]) -> Any:
        lists = [
            [self._as_tensor(arrays, call, index, each) for each in operand]
            if isinstance(operand, list)
            else itertools.repeat(self._as_tensor(arrays, call, index, operand))
            for index, operand in enumerate(operands)
        ]
        if not any(isinstance(each, list) for each in operands):
            return _apply(arrays, call, [next(iter(each)) for each in lists])
        has_own_scalars = any(type(each) is list for each in operands)
        if OPERATIONS[call.instruction.op].category == Category.ELEMENTWISE and not has_own_scalars:
            return _by_shape(arrays, call, [x if isinstance(x, list) else next(x) for x in lists])
        return Tensors(_apply(arrays, call, each) for each in zip(*lists, strict=False))


def _apply(arrays: TorchArrays, call: Call, operands: Sequence[Tensor]) -> Tensor:
    assert call.meaning is not None
    return call.meaning(arrays, call.instruction, *operands)


def _by_shape(arrays: TorchArrays, call: Call, operands: list[Any]) -> Tensors:
    """Apply an elementwise operation, with one call for all small tensors of the same shape."""
    tensors = next(each for each in operands if isinstance(each, list))
    alike: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        alike.setdefault(tensor.shape if tensor.numel() < _SMALL else index, []).append(index)
    results: dict[int, Tensor] = {}
    for indices in alike.values():
        stacks = [
            x
            if not isinstance(x, list)
            else x[indices[0]][None]
            if len(indices) == 1
            else torch.stack([x[index] for index in indices])
            for x in operands
        ]
        stack = _apply(arrays, call, stacks)
        # A bitcast is a view of what a later call may overwrite.
        is_view = call.instruction.op == "bitcast" and len(indices) == 1
        results.update(zip(indices, (stack.clone() if is_view else stack).unbind(), strict=True))
    return Tensors(results[index] for index in range(len(tensors)))


def _python_type(dtype: str) -> type:
    return bool if dtype == "bool" else int if "int" in dtype else float


def _lifted(arrays: TorchArrays, value: Any, dtype: str) -> Any:
    if torch.is_tensor(value):
        value = arrays.cast(value, dtype)
        return list(value.unbind()) if value.ndim else value
    convert = _python_type(dtype)
    return list(map(convert, value)) if isinstance(value, list) else convert(value)


def _sums(arrays: TorchArrays, call: Call, tensors: Tensors) -> Tensor:
    if tensors[0].is_cpu:  # On a CPU, PyTorch's norm loses digits over a long tensor.
        return torch.stack([_apply(arrays, call, [each]) for each in tensors])
    if call.instruction.op == "squares":
        return torch.stack(torch._foreach_norm(tensors, 2)).square()
    # There is no `_foreach_sum`.
    parts = (torch._foreach_clamp_min(tensors, 0), tensors)
    gains, sizes = (torch.stack(torch._foreach_norm(each, 1)) for each in parts)
    return 2 * gains - sizes
