"""PyTorch's fused kernels, called in the terms of our rules."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from keras_optim.backends.base import Kernel, Scalars, Tensor

#: Tensors by role ("weight", "gradient", slot names), one for each weight.
Columns = dict[str, list[Tensor]]


class Fused(NamedTuple):
    """`run` updates in place, given gradients that are already multiplied by `gradient_factor`."""

    run: Callable[[Columns], None]
    gradient_factor: float = 1.0
    shrinks: bool = False


def choose(kernel: Kernel | None, shrinkage: float, device: torch.device) -> Fused | None:
    """The kernel that computes this rule on this device, if PyTorch has one."""
    if kernel is None or device.type not in ("cpu", "cuda"):
        return None
    match kernel.name, kernel.arguments:
        case "descent", {"learning_rate": rate}:
            return Fused(lambda c: torch._foreach_add_(c["weight"], c["gradient"], alpha=-rate))
        case "momentum", arguments if arguments["momentum"]:
            return _momentum(arguments)
        case "adagrad", arguments if device.type == "cpu":
            return _adagrad(arguments, device)
        case "adam", arguments:
            return _adam(arguments, shrinkage, device)
    return None


@functools.cache
def _late_step(device: torch.device) -> Tensor:
    """A step count at which a kernel's own bias correction is exactly 1."""
    return torch.full((), 1e30, dtype=torch.float32, device=device)


def _momentum(arguments: Scalars) -> Fused:
    rate, inside = arguments["learning_rate"], arguments["inside"]

    def run(columns: Columns) -> None:
        torch._fused_sgd_(
            columns["weight"],
            columns["gradient"],
            columns["velocity"],
            lr=-1.0 if inside else rate,
            momentum=arguments["momentum"],
            nesterov=arguments["nesterov"],
            weight_decay=0.0,
            dampening=0.0,
            maximize=False,
            is_first_step=False,
        )

    # The kernel keeps the rate outside the velocity; to get it inside, it goes into the gradient.
    return Fused(run, gradient_factor=-rate if inside else 1.0)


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
