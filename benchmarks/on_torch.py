"""Steps on PyTorch. Each function returns a step that ends when the device has finished."""

import functools
import importlib.util
import inspect

import keras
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
    module, _, name = name.rpartition(".")
    if module and importlib.util.find_spec(module) is None:
        return {}
    cls = getattr(importlib.import_module(module or "torch.optim"), name)

    def make(setting):
        parameters = [torch.nn.Parameter(tensor) for tensor in make_tensors()]
        for parameter, gradient in zip(parameters, make_tensors(), strict=True):
            parameter.grad = gradient
        peer = cls(parameters, lr=1e-3, **options, **setting)
        getattr(peer, "train", int)()  # Schedule-Free has modes.
        return _finished(peer.step)

    if "foreach" not in inspect.signature(cls).parameters:
        return {module: functools.partial(make, {})}
    settings = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
    # Adagrad's kernel is for the CPU only.
    if "fused" in inspect.signature(cls).parameters and not (
        name == "Adagrad" and torch.accelerator.is_available()
    ):
        settings["fused"] = {"fused": True}
    return {
        f"{module or 'torch'} {label}": functools.partial(make, each)
        for label, each in settings.items()
    }


def lookahead_peer(make_tensors):
    import pytorch_optimizer

    parameters = [torch.nn.Parameter(tensor) for tensor in make_tensors()]
    for parameter, gradient in zip(parameters, make_tensors(), strict=True):
        parameter.grad = gradient
    peer = pytorch_optimizer.Lookahead(torch.optim.AdamW(parameters, fused=True), k=6)
    return "pytorch-optimizer around fused AdamW", _finished(peer.step)


def lbfgs_peer(model, x, y):
    """Yields the loss before each ten iterations."""
    x, y = map(keras.ops.convert_to_tensor, (x, y))
    peer = torch.optim.LBFGS(
        [each.value for each in model.trainable_weights],
        max_iter=10,
        history_size=10,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def loss():
        peer.zero_grad()
        (value := torch.mean((model(x) - y) ** 2)).backward()
        return value

    while True:
        yield float(peer.step(loss).detach())


def sparse_rows(indices, values, shape):
    return torch.sparse_coo_tensor(indices[None].long(), values, shape, check_invariants=True)


def copier(tensor):
    """Reads two tensors and writes one, in place."""
    target = tensor.clone()
    return _finished(lambda: target.add_(tensor))


# On a GPU, steps are queued, and `wait` ends a burst of them. Each maker returns the step, and a
# function that measures its scratch memory.


def random_tensors(shapes, dtype):
    device = keras.ops.zeros(()).device
    return [
        (0.02 * torch.randn(shape, device=device)).to(getattr(torch, dtype)) for shape in shapes
    ]


def wait(_step):
    _finished(int)()


def _with_scratch(step):
    def scratch():
        if not torch.cuda.is_available():
            return 0
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    return torch.no_grad()(step), torch.no_grad()(scratch)


def queued_keras_step(optimizer, weights, gradients):
    optimizer.build(weights)
    return _with_scratch(lambda: optimizer.apply(gradients, weights))


def _peer(path, clips=False, looks_ahead=False, **options):
    def make(shapes, dtype):
        module, _, name = path.rpartition(".")
        cls = getattr(importlib.import_module(module), name)
        parameters = list(map(torch.nn.Parameter, random_tensors(shapes, dtype)))
        for parameter, gradient in zip(parameters, random_tensors(shapes, dtype), strict=True):
            parameter.grad = gradient
        if name == "Muon":  # It takes only the hidden matrices.
            others = parameters[:2] + [each for each in parameters if each.ndim < 2]
            matrices = [each for each in parameters[2:] if each.ndim == 2]
            peers = [cls(matrices), torch.optim.AdamW(others, fused=True)]
        else:
            peers = [cls(parameters, lr=1e-3, **options)]

        if looks_ahead:
            peers = [importlib.import_module("pytorch_optimizer").Lookahead(peers[0], k=6)]

        def step():
            if clips:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            for peer in peers:
                peer.step()

        return _with_scratch(step)

    return "pytorch_optimizer.Lookahead" if looks_ahead else path, make


_FUSED = _peer("torch.optim.AdamW", fused=True)
_FLASH = _peer("flashoptim.FlashAdamW", master_weight_bits=None)
GPU_ROWS = None
#: Each at its fastest setting. With bfloat16 weights, `torch.optim` keeps bfloat16 state.
GPU_PEERS = {
    **dict.fromkeys(("AdamW", "AdamW, bfloat16 weights"), _FUSED),
    **dict.fromkeys(("AdamW, ResNet-50", "AdamW, 1.3 billion"), _FUSED),
    **dict.fromkeys(("AdamW, int8 state", "AdamW, 1.3 billion, int8 state"), _FLASH),
    "AdamW, `global_clipnorm`": _peer("torch.optim.AdamW", clips=True, fused=True),
    "AdamW, bfloat16 weights, int8 state": _peer("flashoptim.FlashAdamW"),
    "Lookahead(AdamW)": _peer("torch.optim.AdamW", looks_ahead=True, fused=True),
    "Momentum": _peer("torch.optim.SGD", momentum=0.9, fused=True),
    "RMSprop": _peer("torch.optim.RMSprop", foreach=True),
    "Nadam": _peer("torch.optim.NAdam", foreach=True),
    "Lion": _peer("optimi.Lion"),
    "Adafactor": _peer("torch.optim.Adafactor"),
    "Muon": _peer("torch.optim.Muon"),
}
