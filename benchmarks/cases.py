"""What is measured: shapes of weights, and each optimizer with its counterparts."""

from dataclasses import dataclass
from typing import Any

_BLOCK = [(512, 1536), (1536,), (512, 512), (512,), (512, 2048), (2048,), (2048, 512), (512,)]
_NORMS = [(512,)] * 4

SHAPES = {
    # Six transformer blocks of width 512, and a vocabulary of 16,000: 27 million weights.
    "large": [(16_000, 512), *(_BLOCK + _NORMS) * 6],
    "small": [(32, 32), (32,), (3, 3, 8, 16), (16,), (64, 16), (64,)] * 50,
}
#: For rules that multiply matrices: four blocks of width 256, 3 million weights.
MATRIX_SHAPES = [tuple(size // 2 for size in shape) for shape in (_BLOCK + _NORMS) * 4]


def _gpt_2(width, depth):
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*(shape for layer in layers for shape in (layer, layer[1:])), *[(width,)] * 4]
    return [(50_257, width), (1_024, width), *block * depth, (width,), (width,)]


def _resnet_50():
    kernels, inputs = [(7, 7, 3, 64)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            kernels += [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            kernels += [(1, 1, inputs, 4 * width)] * (block == 0)
            inputs = 4 * width
    normalised = (shape for each in kernels for shape in (each, each[-1:], each[-1:]))
    return [*normalised, (2_048, 1_000), (1_000,)]


GPU_SHAPES = {
    "GPT-2 small": _gpt_2(768, 12),
    "ResNet-50": _resnet_50(),
    "1.3 billion": _gpt_2(2_048, 24),
}
EMBEDDING, TOUCHED_ROWS = (1_000_000, 64), 1_000

Spec = tuple[str, dict[str, Any]]


@dataclass
class Case:
    """A class name and its arguments in each library, or None where the library lacks it."""

    ours: Spec
    keras: Spec | None = None
    torch: Spec | None = None
    optax: Spec | None = None
    #: TensorFlow's `ResourceApply...` op, the names of its slot inputs, and its constants.
    kernel: tuple[str, tuple[str, ...], dict[str, Any]] | None = None
    #: The float32 tensors of a weight's size that a step must read or write. 0 if not elementwise.
    streams: int = 0


def _named(
    ours: str, streams: int, keras: bool = True, torch: str | None = None, **more: Any
) -> Case:
    return Case(
        (ours, {}),
        (ours, {}) if keras else None,
        torch and (torch, {}),
        (ours.lower(), {}),
        streams=streams,
        **more,
    )


def _momentum(name: str, nesterov: bool) -> Case:
    options = {"momentum": 0.9, "nesterov": nesterov}
    kernel = ("KerasMomentum", ("accum",), {"momentum": 0.9, "use_nesterov": nesterov})
    peers = ("SGD", options), ("SGD", options), ("sgd", options)
    return Case((name, {}), *peers, kernel, streams=5)


_ADAM = {"beta1": 0.9, "beta2": 0.999, "beta1_power": 0.5, "beta2_power": 0.9, "epsilon": 1e-8}
_AMSGRAD = ("Adam", {"amsgrad": True})

_RMSPROP = ("RMSProp", ("ms", "mom"), {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7})
_MUON = ("Muon", {})

CASES = {
    "SGD": _named("SGD", 3, torch="SGD", kernel=("GradientDescent", (), {})),
    "Momentum": _momentum("Momentum", False),
    "Nesterov": _momentum("Nesterov", True),
    "Adagrad": _named(
        "Adagrad", 5, torch="Adagrad", kernel=("AdagradV2", ("accum",), {"epsilon": 1e-7})
    ),
    "RMSprop": _named("RMSprop", 5, torch="RMSprop", kernel=_RMSPROP),
    "Adam": _named("Adam", 7, torch="Adam", kernel=("Adam", ("m", "v"), _ADAM)),
    "AdamW": _named("AdamW", 7, torch="AdamW"),
    "AMSGrad": Case(
        *[_AMSGRAD] * 3, ("amsgrad", {}), ("AdamWithAmsgrad", ("m", "v", "vhat"), _ADAM), 9
    ),
    "Adamax": _named("Adamax", 7, torch="Adamax"),
    "Nadam": _named("Nadam", 7, torch="NAdam"),
    "RAdam": _named("RAdam", 7, keras=False, torch="RAdam"),
    "AdaBelief": _named("AdaBelief", 7, keras=False),
    "Yogi": _named("Yogi", 7, keras=False),
    "Lamb": _named("Lamb", 0),
    "AdEMAMix": _named("AdEMAMix", 9, keras=False),
    "Adadelta": _named("Adadelta", 7, torch="Adadelta"),
    "Lion": _named("Lion", 5),
    "Ftrl": Case(("Ftrl", {}), ("Ftrl", {}), streams=7),
    "ScheduleFreeAdamW": Case(
        *[("ScheduleFreeAdamW", {})] * 2,
        ("schedulefree.AdamWScheduleFree", {}),
        ("schedule_free_adamw", {}),
        streams=7,
    ),
    # The sums need the weight, its start, the gradient and one slot before anything is written.
    "Prodigy": Case(("Prodigy", {}), None, ("prodigyopt.Prodigy", {}), ("prodigy", {}), streams=13),
    "Adafactor": _named("Adafactor", 0, torch="Adafactor"),
}
#: PyTorch's Muon is no peer here, since it computes in bfloat16.
MATRIX_CASES = {
    "Muon": Case(_MUON, _MUON, optax=("muon", {})),
    "SOAP": Case(("SOAP", {}), torch=("pytorch_optimizer.SOAP", {})),
}
