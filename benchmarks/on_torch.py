"""Steps on PyTorch. Each function returns a step that ends when the device has finished."""

import functools
import inspect

import torch

from benchmarks.cases import Case


def _finished(function):
    def step():
        with torch.no_grad():
            function()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    return step


def keras_step(optimizer, weights, gradients, xla=False):
    optimizer.build(weights)
    return _finished(lambda: optimizer.apply(gradients, weights))


def native_steps(case: Case, make_tensors):
    """`torch.optim` at each of its settings."""
    if case.torch is None:
        return {}
    name, options = case.torch
    cls = getattr(torch.optim, name)

    def make(setting):
        parameters = [torch.nn.Parameter(tensor) for tensor in make_tensors()]
        for parameter, gradient in zip(parameters, make_tensors(), strict=True):
            parameter.grad = gradient
        return _finished(cls(parameters, lr=1e-3, **options, **setting).step)

    settings = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
    # Adagrad's kernel is for the CPU only.
    if "fused" in inspect.signature(cls).parameters and not (
        name == "Adagrad" and torch.accelerator.is_available()
    ):
        settings["fused"] = {"fused": True}
    return {f"torch {label}": functools.partial(make, each) for label, each in settings.items()}


def sparse_rows(indices, values, shape):
    return torch.sparse_coo_tensor(indices[None].long(), values, shape, check_invariants=True)


def copier(tensor):
    """Reads two tensors and writes one, in place."""
    target = tensor.clone()
    return _finished(lambda: target.add_(tensor))


def idler(state, gradients):
    """Takes a step's tensors, and does nothing with them. Here, passing a list is free."""
    return _finished(lambda: None)
