"""Checks, made on every step, that tensors are safe to pass to a kernel as raw pointers."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards

from keras_optim.backends.base import Tensor

address_of = torch.Tensor.data_ptr


@functools.cache
def _dispatch_keys(device: torch.device) -> int:
    with torch.inference_mode(False):
        return int(torch._C._dispatch_keys(torch.empty(0, device=device)).raw_repr())


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a plain dense tensor, whose values can be read straight from its memory.

    That rules out subclasses, as of sharded tensors, and whatever PyTorch marks with a further
    dispatch key: sparse, lazily negated, functorch-wrapped and memoryless zero tensors.
    """
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return not torch._C._dispatch_keys(tensor).raw_repr() & ~_dispatch_keys(tensor.device)


def is_packed(tensor: Tensor) -> bool:
    """Whether an ordinary tensor is contiguous and has memory, which FSDP frees at times."""
    return bool(tensor.is_contiguous() and (address_of(tensor) or not tensor.numel()))


def guards_of(tensors: Sequence[Tensor]) -> Any:
    """Checks type, dispatch keys, dtype, device, shape and strides, as `torch.compile` does."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    if tensor.is_meta or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return address_of(tensor), address_of(tensor) + (last + 1) * tensor.itemsize


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two share memory, as tied weights do."""
    spans = np.array(sorted(map(_span, tensors)), np.int64).reshape(-1, 2)
    return bool((spans[1:, 0] < spans[:-1, 1]).any())


class CheckedGradients(list[Tensor]):
    """Gradients that are plain, contiguous tensors, and share no memory with any weight."""

    addresses: "array[int]"


class GradientGuard:
    """A fast check that gradients have the same layout as those of an earlier step."""

    def __init__(self, gradients: list[Tensor], weights: list[Tensor]) -> None:
        self._guards = guards_of(gradients)
        self._weights = weights
        self._lengths = np.array([gradient.nbytes for gradient in gradients])
        self._weight_addresses: list[int] = []
        self._harmless = array("q")

    def checked(self, gradients: list[Tensor]) -> CheckedGradients | None:
        if not self._guards.check(*gradients):
            return None
        checked = CheckedGradients(gradients)
        checked.addresses = array("q", map(address_of, gradients))
        if checked.addresses != self._harmless:
            starts = np.frombuffer(checked.addresses, np.int64)
            if self._overlapping(starts).any() or self._lengths[starts == 0].any():
                return None
            self._harmless = checked.addresses
        return checked

    def _overlapping(self, starts: np.ndarray) -> np.ndarray:
        """For each gradient's address, whether its memory is also that of any weight."""
        addresses = list(map(address_of, self._weights))
        if addresses != self._weight_addresses:
            self._weight_addresses = addresses
            self._starts, self._ends = np.sort(np.array(list(map(_span, self._weights))).T)
        begun = self._starts.searchsorted(starts + self._lengths)
        return begun > self._ends.searchsorted(starts, "right")

    def separated(self, gradients: list[Tensor]) -> list[Tensor]:
        """The gradients, where each that shares memory with a weight is replaced by a copy."""
        shared = self._overlapping(np.array(list(map(address_of, gradients))))
        return [x.clone() if copies else x for x, copies in zip(gradients, shared, strict=True)]
