"""Every optimizer with its defaults, and variants that cover every option."""

import pytest

from keras_optim.modifiers import MODIFIERS
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND

OUTSIDE = {"learning_rate_placement": "outside"}
UNCORRECTED = ("adamw", "adamax", "nadam", "adabelief", "yogi", "lamb", "ademamix")
#: One of each kind of graph: with kept scalars, norms, sums over all weights, and matrices.
KINDS = ("adagrad", "nadam", "lamb", "schedulefreeadamw", "prodigy", "adafactor", "muon")

VARIANTS = [
    *((name, {}) for name in BY_NAME),
    ("momentum", OUTSIDE),
    ("nesterov", OUTSIDE),
    ("lars", {"nesterov": True, "trust_coefficient": 0.5, "weight_decay": 0.3}),
    ("adagrad", {"initial_accumulator_value": 0.1, "epsilon": 0.1}),
    ("adagrad", {"epsilon": 0.1, "epsilon_placement": "inside"}),
    ("rmsprop", {"epsilon": 0.1, "momentum": 0.8, "centered": True}),
    ("rmsprop", {"epsilon": 0.1, "epsilon_placement": "inside", "momentum": 0.8, **OUTSIDE}),
    *(
        ("adam", {"bias_correction": mode, "epsilon": 0.01, "epsilon_placement": placement})
        for mode in ("both", "first", "second", "none")
        for placement in ("outside", "inside", "uncorrected")
    ),
    ("adam", {"beta_1": 0, "beta_2": 0}),
    ("adam", {"beta_2": 0.999999, "bias_correction": "second"}),
    ("adam", {"amsgrad": True, "beta_2": 0.6}),
    ("adam", {"weight_decay": 0.3, "weight_decay_mode": "l2"}),
    ("adamw", {"amsgrad": True, "beta_2": 0.6, "weight_decay": 0.5}),
    *((name, {"bias_correction": False}) for name in UNCORRECTED),
    *((name, {"bias_correction": "second"}) for name in UNCORRECTED if name != "adamax"),
    ("adamax", {"epsilon": 0.1, "epsilon_placement": "inside"}),
    ("nadam", {"momentum_decay": None}),
    ("radam", {"threshold": 5, "beta_2": 0.99999, "epsilon_placement": "uncorrected"}),
    ("radam", {"beta_2": 0.8}),
    ("radam", {"beta_2": 0.0}),
    ("adabelief", {"epsilon": 0.01}),
    ("yogi", {"initial_accumulator_value": 0.5, "beta_2": 0.9}),
    ("lamb", {"weight_decay": 0.3}),
    ("lamb", {"weight_decay": 0.3, "weight_decay_mode": "decoupled"}),
    ("ademamix", {"warmup_steps": 6, "beta_3": 0.99}),
    ("muon", {"nesterov": False, "rms_rate": None, "ns_steps": 3, "momentum": 0.5}),
    ("muon", {"adam_lr_ratio": 0.3, "adam_weight_decay": 0.5, "bias_correction": False}),
    ("soap", {"precondition_frequency": 2, "weight_decay": 0.3, "bias_correction": "second"}),
    ("soap", {"precondition_frequency": 3, "max_precondition_dim": 4}),
    ("schedulefreeadamw", {"warmup_steps": 4, "weight_decay": 0.3, "beta_1": 0.6}),
    ("schedulefreeadamw", {"bias_correction": False}),
    ("adafactor", {"relative_step": False, "beta_2_decay": -0.5, "clip_threshold": 0.5}),
    ("prodigy", {"bias_correction": True, "beta_3": 0.9, "initial_distance": 0.1}),
    ("prodigy", {"initial_distance": 0.1, "weight_decay": 0.3}),
    ("prodigy", {"initial_distance": 1e-3, "safeguard_warmup": True}),
    ("ftrl", {"l1_regularization_strength": 0.5, "l2_regularization_strength": 0.2, "beta": 0.1}),
    ("ftrl", {"learning_rate_power": -0.3, "l2_shrinkage_regularization_strength": 0.2}),
]


def make(name, *arguments, **options):
    """The name may start with modifiers, as in "lookahead+adam"."""
    outer, _, inner = name.partition("+")
    if not inner:
        return BY_NAME[name](*arguments, **options)
    own = {key: options.pop(key) for key in MODIFIERS[outer].declared_options() if key in options}
    return MODIFIERS[outer](make(inner, *arguments, **options), **own)


def label(value):
    if isinstance(value, dict):
        return ",".join(f"{key}={setting}" for key, setting in value.items()) or "defaults"
    return None


every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=label)
# Every backend runs every variant. What goes around a rule is shared, so for that the backends that
# must compile each case try one rule of each kind.
every_optimizer = pytest.mark.parametrize(
    "name", BY_NAME if BACKEND == "torch" else ("adam", "soap", *KINDS)
)
every_way = pytest.mark.parametrize("way", ["kernel", "portable", "plain"], indirect=True)
MATRIX_RULES = ("muon", "soap", "adafactor")
