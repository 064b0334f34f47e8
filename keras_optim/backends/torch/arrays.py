"""A graph's operations in PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from keras_optim.lowering.arrays import Arrays, Tensor

_RENAMED = {
    "equal": "eq",
    "power": "pow",
    "transpose": "permute",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
}
#: Devices without `eigh` and `qr`. Their matrices are factorised on the CPU.
_WITHOUT_FACTORISATIONS = ("mps",)


class TorchArrays(Arrays):
    """Array operations that create every tensor on one device, since PyTorch refuses a mix."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch)
        self.device = device

    def apply(self, function: str, *operands: Tensor) -> Tensor:
        return getattr(torch, _RENAMED.get(function, function))(*operands)

    def from_host(self, x: Tensor, float_dtype: str | None = None) -> Tensor:
        if not torch.is_tensor(x):
            with np.errstate(over="ignore"):
                x = torch.from_numpy(x.astype(float_dtype if x.dtype == np.float64 else x.dtype))
        # Only eager CUDA has read the host's memory by the time that the call returns. Inductor
        # would pin that memory, and then reuse it while the copy still waits in the queue.
        is_safe = x.is_cpu and self.device.type == "cuda" and not torch.compiler.is_compiling()
        return x.to(self.device, non_blocking=is_safe)

    def constant(self, value: Any, dtype: str) -> Tensor:
        if isinstance(value, int | float | np.floating):
            value = value if isinstance(value, int) else float(value)
            # `full` refuses a number that would round to infinity.
            is_huge = (
                dtype in ("float32", "float16")
                and abs(value) > torch.finfo(getattr(torch, dtype)).max
            )
            value = value * math.inf if is_huge else value
            return torch.full((), value, dtype=getattr(torch, dtype), device=self.device)
        return self.from_host(torch.as_tensor(value, dtype=getattr(torch, dtype), device="cpu"))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype)) if torch.is_tensor(x) else self.constant(x, dtype)

    def round(self, x: Tensor, dtype: str) -> Tensor:
        rounded = self.cast(x, dtype)
        if not torch.compiler.is_compiling():
            return rounded
        # Inductor drops a cast down and up again, unless the bits are looked at in between.
        return (rounded.view(torch.int16) | 0).view(rounded.dtype)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def total(self, vector: Tensor) -> Tensor:
        return vector.sum()

    def sum(self, x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
        return x.sum(axes, keepdims) if axes else x

    def squares(self, x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
        # `vector_norm` needs no temporary, but on a CPU it is slow, and inexact for long rows.
        if axes and not x.is_cpu:
            return torch.linalg.vector_norm(x, 2, axes, keepdims).square()
        return super().squares(x, axes, keepdims)

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.amax(axis)

    def count_to(self, shape: Sequence[int]) -> Tensor:
        return torch.arange(math.prod(shape), dtype=torch.int32, device=self.device).reshape(shape)

    def unstack(self, x: Tensor) -> list[Tensor]:
        return list(x.unbind())

    def pick(self, x: Tensor, positions: Sequence[int]) -> Tensor:
        return x[..., list(positions)]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return (_compiled_product if torch.compiler.is_compiling() else _product)(a, b, None, 1, 0)

    def matmul_add(self, a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
        return (_compiled_product if torch.compiler.is_compiling() else _product)(
            a, b, c, alpha, beta
        )

    def eigh(self, x: Tensor) -> Tensor:
        # In float32 it can fail to converge on a matrix with many rows of zeros.
        matrix = self._for_factorisation(x)
        has_float64 = self.device.type in ("cpu", "cuda", *_WITHOUT_FACTORISATIONS)
        vectors = torch.linalg.eigh(matrix.double() if has_float64 else matrix)[1]
        return self.from_host(vectors.flip(-1).to(x.dtype))

    def qr(self, x: Tensor) -> Tensor:
        return self.from_host(torch.linalg.qr(self._for_factorisation(x))[0])

    def _for_factorisation(self, x: Tensor) -> Tensor:
        return x.cpu() if self.device.type in _WITHOUT_FACTORISATIONS else x

    def argsort(self, x: Tensor) -> Tensor:
        return x.argsort(stable=True).int()

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return x.take_along_dim(positions.long(), -1)

    def choose(
        self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        if not torch.compiler.is_compiling():
            return super().choose(condition, if_true, if_false)

        def copies(branch: Callable[[], Any]) -> Callable[[], Any]:
            """`cond` wants both branches to return new tensors, laid out alike."""
            return lambda: [each.clone(memory_format=torch.contiguous_format) for each in branch()]

        return torch.cond(condition, copies(if_true), copies(if_false))


@contextlib.contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32, bfloat16 matmuls and autocast, which the user may have on for the model."""
    flags = torch.backends.mkldnn.matmul if device.type == "cpu" else torch.backends.cuda.matmul
    with contextlib.ExitStack() as stack:
        if (before := flags.fp32_precision) not in ("none", "ieee"):
            flags.fp32_precision = "ieee"
            stack.callback(setattr, flags, "fp32_precision", before)
        if torch._C._is_any_autocast_enabled():
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _product(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None, alpha: float, beta: float
) -> torch.Tensor:
    with _full_precision(a.device):
        if c is None:
            return a @ b
        if a.ndim == 3 and len(a) == len(b):
            return torch.baddbmm(c, a, b, alpha=alpha, beta=beta)
        return (a @ b).mul_(alpha).add_(c, alpha=beta)


# Opaque to `torch.compile`, which would otherwise follow the script's flags.
_compiled_product = torch.library.custom_op("keras_optim::product", _product, mutates_args=())
_compiled_product.register_fake(_product)
