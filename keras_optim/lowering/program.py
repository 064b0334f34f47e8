"""Runs a graph without a generated kernel, as a list of calls to the backend's own operations."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_optim.lowering.arrays import NUMPY, Arrays, Tensor
from keras_optim.rules.graph import Graph
from keras_optim.rules.operations import NUMBER, OPERATIONS, Instruction, named


class Call(NamedTuple):
    instruction: Instruction
    #: The function that computes the operation, or None for an input.
    meaning: Callable[..., Tensor] | None
    #: The indices of the earlier calls whose results are the operands.
    operands: tuple[int, ...]
    is_scalar: bool
    #: The operands that no later call needs, and which can be freed.
    last_uses: tuple[int, ...]


def _constant(arrays: Arrays, instruction: Instruction) -> Tensor:
    return arrays.constant(instruction.detail, instruction.dtype)


_MEANINGS = {name: each.meaning for name, each in OPERATIONS.items()} | {"constant": _constant}


class Program:
    """A graph as a flat list of calls. They are plain tuples, which `torch.compile` can unroll.

    Args:
        number_dtype: The dtype that scalars are computed in.
        is_stacked: Whether tensors hold several weights along a further first axis. Scalars are
            then vectors along it.
    """

    def __init__(self, graph: Graph, number_dtype: str, is_stacked: bool = False) -> None:
        positions = {node: position for position, node in enumerate(graph.nodes)}
        last_user = {each: node for node in graph.nodes for each in node.operands}
        kept = set(graph.outputs.values())
        self.outputs = {name: positions[node] for name, node in graph.outputs.items()}
        self.tensor_names = (*graph.reads, *graph.writes)
        self.calls = tuple(
            Call(
                Instruction(
                    node.op,
                    Program(node.detail, number_dtype, True) if node.op == "when" else node.detail,
                    number_dtype if node.dtype == NUMBER else node.dtype,
                    node.ndim,
                    int(is_stacked),
                ),
                _MEANINGS.get(node.op),
                tuple(positions[each] for each in node.operands),
                node.is_scalar,
                tuple(
                    {positions[x] for x in node.operands if last_user[x] is node and x not in kept}
                ),
            )
            for node in graph.nodes
        )

    def run(self, arrays: Arrays, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values: list[Any] = []
        for instruction, meaning, operands, _, last_uses in self.calls:
            if meaning is None:
                values.append(inputs[instruction.detail])
            else:
                values.append(meaning(arrays, instruction, *[values[each] for each in operands]))
            for position in last_uses:
                values[position] = None
        return {name: values[position] for name, position in self.outputs.items()}

    def on_numpy(self) -> Callable[[Mapping[str, Tensor]], list[Tensor]]:
        """A faster `run` for NumPy, which looks up constants and functions only once.

        It is used for each step's settings, where most of the time goes to Python's overhead.
        """
        start: list[Any] = [None] * len(self.calls)
        inputs, steps = [], []
        for position, (instruction, meaning, operands, _, _) in enumerate(self.calls):
            if meaning is None:
                inputs.append((position, instruction.detail))
            elif not operands:
                start[position] = meaning(NUMPY, instruction)
            else:
                own = functools.partial(meaning, NUMPY, instruction)
                steps.append(
                    (position, getattr(np, instruction.op) if meaning is named else own, operands)
                )

        def run(given: Mapping[str, Tensor]) -> list[Tensor]:
            values = start.copy()
            for position, name in inputs:
                values[position] = given[name]
            for position, function, operands in steps:
                values[position] = function(*map(values.__getitem__, operands))
            return [values[position] for position in self.outputs.values()]

        return run
