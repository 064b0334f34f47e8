"""What is measured: shapes of weights, and each optimizer with its counterparts."""

from dataclasses import dataclass, field
from typing import Any

_BLOCK = [(512, 1536), (1536,), (512, 512), (512,), (512, 2048), (2048,), (2048, 512), (512,)]
_NORMS = [(512,)] * 4

SHAPES = {
    # Six transformer blocks of width 512, and a vocabulary of 16,000: 27 million weights.
    "large": [(16_000, 512), *(_BLOCK + _NORMS) * 6],
    "small": [(32, 32), (32,), (3, 3, 8, 16), (16,), (64, 16), (64,)] * 50,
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
    #: Options of ours that are measured in the same race, by label.
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)


def _named(ours: str, keras: bool = True, torch: str | None = None, **more: Any) -> Case:
    return Case(
        (ours, {}), (ours, {}) if keras else None, torch and (torch, {}), (ours.lower(), {}), **more
    )


def _momentum(name: str, nesterov: bool) -> Case:
    options = {"momentum": 0.9, "nesterov": nesterov}
    kernel = ("KerasMomentum", ("accum",), {"momentum": 0.9, "use_nesterov": nesterov})
    peers = ("SGD", options), ("SGD", options), ("sgd", options)
    variants = {"rate outside": {"learning_rate_placement": "outside"}} if nesterov else {}
    return Case((name, {}), *peers, kernel, variants)


_ADAM = {"beta1": 0.9, "beta2": 0.999, "beta1_power": 0.5, "beta2_power": 0.9, "epsilon": 1e-8}
_AMSGRAD = ("Adam", {"amsgrad": True})

CASES = {
    "SGD": _named("SGD", torch="SGD", kernel=("GradientDescent", (), {})),
    "Momentum": _momentum("Momentum", False),
    "Nesterov": _momentum("Nesterov", True),
    "Adagrad": _named(
        "Adagrad", torch="Adagrad", kernel=("AdagradV2", ("accum",), {"epsilon": 1e-7})
    ),
    "RMSprop": _named(
        "RMSprop",
        torch="RMSprop",
        kernel=("RMSProp", ("ms", "mom"), {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7}),
    ),
    "Adam": _named(
        "Adam",
        torch="Adam",
        kernel=("Adam", ("m", "v"), _ADAM),
        variants={mode: {"bias_correction": mode} for mode in ("first", "second", "none")},
    ),
    "AdamW": _named("AdamW", torch="AdamW"),
    "AMSGrad": Case(
        _AMSGRAD,
        _AMSGRAD,
        _AMSGRAD,
        ("amsgrad", {}),
        ("AdamWithAmsgrad", ("m", "v", "vhat"), _ADAM),
    ),
    "Adamax": _named("Adamax", torch="Adamax"),
    "Nadam": _named("Nadam", torch="NAdam"),
    "RAdam": _named("RAdam", keras=False, torch="RAdam"),
    "AdaBelief": _named("AdaBelief", keras=False),
    "Yogi": _named("Yogi", keras=False),
    "Lamb": _named("Lamb"),
    "AdEMAMix": _named("AdEMAMix", keras=False),
    "Adadelta": _named("Adadelta", torch="Adadelta"),
    "Lion": _named("Lion"),
}
