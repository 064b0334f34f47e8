"""Every optimizer with its defaults, and variants that cover every option."""

import pytest

from keras_optim.optimizers import BY_NAME

OUTSIDE = {"learning_rate_placement": "outside"}
UNCORRECTED = ("adamw", "adamax", "nadam", "adabelief", "yogi", "lamb", "ademamix")

VARIANTS = [
    *((name, {}) for name in BY_NAME),
    ("momentum", OUTSIDE),
    ("nesterov", OUTSIDE),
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
]


def label(value):
    if isinstance(value, dict):
        return ",".join(f"{key}={setting}" for key, setting in value.items()) or "defaults"
    return None


every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=label)
every_optimizer = pytest.mark.parametrize("name", BY_NAME)
