"""A weight of any rank, seen as a linear map from inputs to outputs."""

import dataclasses
import math

from keras_optim.rules import node as nodes
from keras_optim.rules.node import Node
from keras_optim.rules.operations import Shape


@dataclasses.dataclass(frozen=True)
class Matrix:
    """How to reshape a weight to (inputs, outputs). `stack_axes` index a batch of matrices."""

    weight_shape: Shape
    input_axes: Shape
    stack_axes: Shape = ()

    @property
    def _order(self) -> Shape:
        named = (*self.stack_axes, *self.input_axes)
        return (*named, *(axis for axis in range(len(self.weight_shape)) if axis not in named))

    @property
    def shape(self) -> Shape:
        """The stack's sizes, then the number of inputs and of outputs."""
        sizes = [self.weight_shape[axis] for axis in self._order]
        start = len(self.stack_axes)
        stop = start + len(self.input_axes)
        return (*sizes[:start], math.prod(sizes[start:stop]), math.prod(sizes[stop:]))

    def fold(self, tensor: Node) -> Node:
        """Transpose and reshape a tensor from the weight's shape to the matrix's."""
        return nodes.reshape(nodes.transpose(tensor, self._order), self.shape)

    def unfold(self, matrix: Node) -> Node:
        order = self._order
        tensor = nodes.reshape(matrix, tuple(self.weight_shape[axis] for axis in order))
        return nodes.transpose(tensor, tuple(map(order.index, range(len(order)))))
