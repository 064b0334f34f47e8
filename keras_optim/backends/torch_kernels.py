"""PyTorch's fused kernels, called in the terms of our rules."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from keras_optim.backends.base import Kernel, Scalars, Tensor

#: Tensors by role ("weight", "gradient", slot names), one for each weight.
Columns = dict[str, list[Tensor]]


class Fused(NamedTuple):
    #: Updates the tensors in place.
    run: Callable[[Columns], None]
    #: Whether it applies decoupled weight decay.
    shrinks: bool = False
    #: Whether it reads each tensor once, so that blocks would gain nothing.
    single_pass: bool = True
    #: Whether it walks raw memory, whatever the strides and dtypes.
    needs_packing: bool = True


def choose(kernel: Kernel | None, shrinkage: float, like: Tensor) -> Fused | None:
    """The kernel that computes this rule for weights like this one, if PyTorch has one."""
    if kernel is None or not (like.is_cpu or like.is_cuda):
        return None
    match kernel.name, kernel.arguments:
        case "descent", {"learning_rate": rate}:
            return Fused(lambda columns: _descend(columns, rate), needs_packing=False)
        case "momentum", arguments if arguments["momentum"]:
            return _momentum(arguments, like)
        case "adagrad", arguments if like.is_cpu:
            return _adagrad(arguments, like.device)
        case "adam", arguments:
            return _adam(arguments, shrinkage, like.device)
    return None


def _descend(columns: Columns, rate: float) -> None:
    torch._foreach_add_(columns["weight"], columns["gradient"], alpha=-rate)


@functools.cache
def _late_step(device: torch.device) -> Tensor:
    """A step count at which a kernel's own bias correction is exactly 1."""
    return torch.full((), 1e30, dtype=torch.float32, device=device)


def _momentum(arguments: Scalars, like: Tensor) -> Fused | None:
    rate, momentum, nesterov = (arguments[key] for key in ("learning_rate", "momentum", "nesterov"))

    def run(columns: Columns, **settings: float) -> None:
        tensors = (columns[name] for name in ("weight", "gradient", "velocity"))
        fixed = {"weight_decay": 0.0, "maximize": False, "is_first_step": False}
        torch._fused_sgd_(*tensors, momentum=momentum, **settings, **fixed)

    if not arguments["inside"]:
        return Fused(functools.partial(run, lr=rate, dampening=0.0, nesterov=nesterov))
    # The kernel adds `(1 − dampening)·g` to the velocity, so a dampening of 1 + η puts the rate
    # inside. The CPU kernel subtracts in double precision, which gives η back to float32's.
    if not (like.is_cpu and like.dtype == torch.float32 and rate > 1e-8):
        return None

    def run_inside(columns: Columns) -> None:
        run(columns, lr=-momentum if nesterov else -1.0, dampening=1 + rate, nesterov=False)
        if nesterov:
            _descend(columns, rate)

    return Fused(run_inside, single_pass=not nesterov)


def _adagrad(arguments: Scalars, device: torch.device) -> Fused:
    def run(columns: Columns) -> None:
        torch._fused_adagrad_(
            columns["weight"],
            columns["gradient"],
            columns["accumulator"],
            [_late_step(device)] * len(columns["weight"]),
            lr=arguments["learning_rate"],
            eps=arguments["epsilon"],
            lr_decay=0.0,
            weight_decay=0.0,
            maximize=False,
        )

    return Fused(run)


def _adam(arguments: Scalars, shrinkage: float, device: torch.device) -> Fused:
    step_size = arguments["step_size"]

    def run(columns: Columns) -> None:
        torch._fused_adamw_(
            columns["weight"],
            columns["gradient"],
            columns["first_moment"],
            columns["second_moment"],
            columns.get("max_second_moment", []),
            [_late_step(device)] * len(columns["weight"]),
            lr=step_size,
            beta1=1 - arguments["beta_1"].complement,
            beta2=1 - arguments["beta_2"].complement,
            eps=arguments["epsilon"],
            weight_decay=shrinkage / step_size if step_size else 0.0,
            amsgrad="max_second_moment" in columns,
            maximize=False,
        )

    return Fused(run, shrinks=True)
