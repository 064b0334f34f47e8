"""PyTorch: scalars live on the host, so an eager step never waits for the device."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from keras_optim.backends import torch_update
from keras_optim.backends.base import Backend, Job, Rows, Scalars, Tensor, Variable
from keras_optim.backends.torch_program import FUNCTIONS, Term

_HOST_SCALAR = (int, float, np.generic, np.ndarray)
_SUMMED_AT_ONCE = 4_096


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _may_mutate() -> bool:
    return not (torch.compiler.is_compiling() or in_stateless_scope())


def _squared_norms_on_cpu(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The CPU kernels add up naively, which loses digits on a long vector, so it goes in pieces."""
    is_short = [tensor.numel() <= _SUMMED_AT_ONCE for tensor in tensors]
    short = list(itertools.compress(tensors, is_short))
    norms = iter(torch._foreach_norm(short, 2, dtype=dtype) if short else ())

    def long_norm(tensor: Tensor) -> Tensor:
        flat = tensor.ravel()
        whole = flat.numel() // _SUMMED_AT_ONCE * _SUMMED_AT_ONCE
        pieces = (flat[:whole].view(-1, _SUMMED_AT_ONCE), flat[None, whole:])
        return torch.cat([torch.linalg.vector_norm(p, dim=1, dtype=dtype) for p in pieces]).norm()

    pairs = zip(tensors, is_short, strict=True)
    return torch.stack([next(norms) if short else long_norm(t) for t, short in pairs]).square()


class Torch(Backend):
    def call(self, function: str, *arguments: Any) -> Tensor:
        first = arguments[0]
        if function == "where" and isinstance(first, _HOST_SCALAR):
            return arguments[1] if first else arguments[2]
        if isinstance(first, Term):
            return Term.of(function, *arguments)
        if isinstance(first, _HOST_SCALAR):
            with np.errstate(all="ignore"):
                return getattr(np, function)(*arguments)
        return (FUNCTIONS.get(function) or getattr(torch, function))(*arguments)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if isinstance(tensor, torch.Tensor):
            return tensor.to(getattr(torch, dtype))
        return tensor if isinstance(tensor, Term) else float(tensor)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        # Inductor drops a cast down and up again, unless the bits are looked at in between.
        rounded = self.cast(tensor, dtype)
        return (rounded.view(torch.int16) | 0).view(rounded.dtype)

    def average(self, old: Tensor, new: Tensor, decay: Any) -> Tensor:
        if isinstance(old, Term):
            return Term.of("lerp", old, new, decay.complement)
        return torch.lerp(old, new, decay.complement)

    def squared_norms(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        wide = getattr(torch, dtype)
        if _is_on_host(tensors[0]) and type(tensors[0]) is torch.Tensor:
            return _squared_norms_on_cpu(tensors, wide)
        norms = torch._foreach_norm(list(tensors), 2, dtype=wide)
        return torch.stack([norm.to(norms[0].device) for norm in norms]).square()

    def choose(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor:
        if _is_on_host(condition):
            return if_true() if condition else if_false()
        return torch.where(condition, if_true(), if_false())

    def scalar(self, tensor: Tensor) -> Tensor:
        is_readable = isinstance(tensor, torch.Tensor) and _is_on_host(tensor)
        return tensor.item() if is_readable else tensor

    def unstack(self, vector: Tensor) -> list[Tensor]:
        return vector.tolist() if _is_on_host(vector) else list(vector.unbind())

    def cast_scalars(self, scalars: Scalars, dtype: str) -> Scalars:
        return scalars  # In PyTorch, a scalar takes the dtype of the tensor that it meets.

    def write(self, variable: Variable, value: Tensor) -> None:
        # `assign` would move the value through Keras' default device.
        if in_stateless_scope():
            variable.assign(value)
        elif isinstance(value, torch.Tensor):
            variable._value.detach().copy_(value)
        else:
            variable._value.fill_(value)

    def add(self, variable: Variable, amount: Tensor) -> None:
        if _may_mutate():
            variable._value.add_(amount)
        else:
            super().add(variable, amount)

    def clear(self, variable: Variable) -> None:
        if _may_mutate():
            variable._value.zero_()
        else:
            super().clear(variable)

    def read_rows(self, variable: Variable, indices: Tensor) -> Tensor:
        return variable.value.index_select(0, indices)

    def write_rows(self, variable: Variable, rows: Rows) -> None:
        if _may_mutate():
            variable._value.index_copy_(0, *rows)
        else:
            self.write(variable, variable.value.index_copy(0, *rows))

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: Iterable[Variable]
    ) -> None:
        if not torch.compiler.is_compiling():
            if condition:
                action()
            return
        # A branch would split the graph. The compiler removes these copies.
        before = [(variable, variable.value.clone()) for variable in variables]
        action()
        for variable, value in before:
            self.write(variable, torch.where(condition, variable.value, value))

    def beside(self, weight: Variable) -> contextlib.AbstractContextManager[Any]:
        return keras.device(str(weight._value.device))

    def scalar_scope(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if torch.compiler.is_compiling() else keras.device("cpu")

    def device_of(self, weight: Variable) -> str:
        return str(weight._value.device)

    def entry_point(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return torch.no_grad()(method)

    def is_tracing(self, counter: Variable) -> bool:
        return False  # `torch.compile` guards on what it read, and compiles again.

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, torch.Tensor) and gradient.layout != torch.strided

    def standardize(self, gradients: list[Any], weights: list[Variable]) -> list[Tensor | Rows]:
        # With hundreds of small tensors, a Python loop over them costs as much as their update.
        if (
            not torch.compiler.is_compiling()
            and set(map(type, gradients)) == {torch.Tensor}
            and set(map(operator.attrgetter("layout"), gradients)) == {torch.strided}
        ):
            return gradients
        return [self._standardize(gradient) for gradient in gradients]

    def _standardize(self, gradient: Any) -> Tensor | Rows:
        if not self.is_sparse(gradient):
            is_tensor = isinstance(gradient, torch.Tensor)
            return gradient if is_tensor else keras.ops.convert_to_tensor(gradient)
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            merged = gradient.coalesce()
            return Rows(merged.indices()[0], merged.values())
        return gradient.to_dense()

    def densify(self, rows: Rows, weight: Variable) -> Tensor:
        return rows.values.new_zeros(weight.shape).index_copy_(0, *rows)

    def update(self, job: Job) -> None:
        if not (job.fused and _may_mutate() and torch_update.run(job)):
            super().update(job)

    def compile_reader(
        self, function: Callable[..., Tensor], variables: Sequence[Variable]
    ) -> Callable[..., Tensor]:
        return torch.no_grad()(function)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def watch(self, model: keras.Model, variables: Sequence[Variable]) -> Callable[[], list[float]]:
        return lambda: [variable.value.item() for variable in variables]

    def is_chief(self, model: keras.Model) -> bool:
        return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    def device_name(self) -> str:
        device = keras.ops.zeros(()).device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


BACKEND = Torch()
