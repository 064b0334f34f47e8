"""Long trajectories beside Optax and `torch.optim`. Keras is the peer in `test_convert`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, array, stepper, tensor, weight
from tests.optimizers.cases import OUTSIDE

STEPS = 300
START = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)
INSIDE = {"epsilon_placement": "inside"}


def gradients():
    """Their size fades, so a misplaced ε of 1e-3 or a missing maximum changes the path."""
    noise = np.random.default_rng(0).normal(0.2, 1, (STEPS, *START.shape))
    return (noise * np.geomspace(1, 1e-3, STEPS)[:, None, None]).astype("float32")


def assert_ends_at(expected, name, options):
    variable = weight(START)
    step = stepper(BY_NAME[name](0.01, **options), [variable], compiled=BACKEND != "torch")
    for gradient in gradients():
        step([tensor(gradient)])
    travelled = np.abs(expected - START).max()
    assert_allclose(array(variable), expected, rtol=0, atol=1e-4 * travelled + 1e-6)


EPS, EPSILON = {"eps": 1e-3}, {"epsilon": 1e-3}
OPTAX = [
    ("sgd", {}, "sgd", {}),
    ("momentum", OUTSIDE, "sgd", {"momentum": 0.9}),
    ("nesterov", OUTSIDE, "sgd", {"momentum": 0.9, "nesterov": True}),
    ("adagrad", {**EPSILON, **INSIDE, "initial_accumulator_value": 0.1}, "adagrad", EPS),
    ("rmsprop", {**EPSILON, **INSIDE, "momentum": 0.5}, "rmsprop", {**EPS, "momentum": 0.5}),
    ("rmsprop", {**EPSILON, **INSIDE, "centered": True}, "rmsprop", {**EPS, "centered": True}),
    ("adam", EPSILON, "adam", EPS),
    ("adam", {**EPSILON, **INSIDE}, "adam", {"eps": 0, "eps_root": 1e-3}),
    ("adamw", {**EPSILON, "weight_decay": 0.1}, "adamw", {**EPS, "weight_decay": 0.1}),
    ("adamax", {**EPSILON, **INSIDE}, "adamax", EPS),
    ("nadam", {**EPSILON, "momentum_decay": None}, "nadam", EPS),
    ("radam", {**EPSILON, "threshold": 5, "beta_2": 0.9}, "radam", {**EPS, "b2": 0.9}),
    ("adabelief", EPSILON, "adabelief", {**EPS, "eps_root": 1e-3}),
    ("yogi", {"initial_accumulator_value": 1e-6}, "yogi", {}),
    ("lamb", {**EPSILON, "weight_decay": 0.1}, "lamb", {**EPS, "weight_decay": 0.1}),
    ("ademamix", {**EPSILON, "beta_3": 0.99}, "ademamix", {**EPS, "b3": 0.99, "alpha": 5.0}),
    (
        "lars",
        {"weight_decay": 0.1, "trust_coefficient": 0.1},
        "lars",
        {"weight_decay": 0.1, "trust_coefficient": 0.1},
    ),
    ("adadelta", {"rho": 0.9, **EPSILON}, "adadelta", EPS),
    ("lion", {"weight_decay": 0.1}, "lion", {"weight_decay": 0.1}),
    (
        "muon",
        {"nesterov": False},
        "muon",
        {"consistent_rms": 0.2, "nesterov": False, "weight_decay": 0.004},
    ),
]


@pytest.mark.parametrize(("name", "options", "peer_name", "peer_options"), OPTAX)
def test_follows_optax(name, options, peer_name, peer_options):
    optax, jax = pytest.importorskip("optax"), pytest.importorskip("jax")
    make = getattr(optax, peer_name, None) or getattr(optax.contrib, peer_name)
    peer = make(0.01, **peer_options)

    def step(carry, gradient):
        change, state = peer.update(gradient, carry[1], carry[0])
        return (carry[0] + change, state), None

    (end, _), _ = jax.lax.scan(step, (START, peer.init(START)), gradients())
    assert_ends_at(np.asarray(end), name, options)


TORCH = [
    ("nesterov", OUTSIDE, "SGD", {"momentum": 0.9, "nesterov": True}),
    ("adagrad", EPSILON, "Adagrad", EPS),
    ("rmsprop", {**EPSILON, "rho": 0.99}, "RMSprop", EPS),
    ("adam", EPSILON, "Adam", EPS),
    ("adam", {"amsgrad": True, "beta_2": 0.9}, "Adam", {"amsgrad": True, "betas": (0.9, 0.9)}),
    ("nadam", EPSILON, "NAdam", EPS),
    ("radam", {**EPSILON, "threshold": 5, "epsilon_placement": "uncorrected"}, "RAdam", EPS),
    ("adafactor", {}, "Adafactor", {}),
]


@pytest.mark.parametrize(("name", "options", "peer_name", "peer_options"), TORCH)
def test_follows_torch(name, options, peer_name, peer_options):
    torch = pytest.importorskip("torch")
    parameter = torch.tensor(START, dtype=torch.float64, requires_grad=True)
    peer = getattr(torch.optim, peer_name)([parameter], lr=0.01, **peer_options)
    for gradient in gradients():
        parameter.grad = torch.tensor(gradient, dtype=torch.float64)
        peer.step()
    assert_ends_at(parameter.detach().numpy(), name, options)


@pytest.mark.parametrize(
    ("name", "options", "peer_class", "peer_options"),
    [
        ("soap", {"weight_decay": 0.1}, "pytorch_optimizer.SOAP", {"weight_decay": 0.1}),
        (
            "schedulefreeadamw",
            {"weight_decay": 0.1, "warmup_steps": 20},
            "schedulefree.AdamWScheduleFree",
            {"weight_decay": 0.1, "warmup_steps": 20},
        ),
        # From the default distance, the first steps would be as small as float32's rounding.
        (
            "prodigy",
            {"initial_distance": 0.01, "weight_decay": 0.1},
            "prodigyopt.Prodigy",
            {"d0": 0.01, "weight_decay": 0.1},
        ),
        (
            "prodigy",
            {"initial_distance": 0.01, "bias_correction": True},
            "prodigyopt.Prodigy",
            {"d0": 0.01, "use_bias_correction": True},
        ),
        (
            "prodigy",
            {"initial_distance": 0.01, "bias_correction": True, "safeguard_warmup": True},
            "prodigyopt.Prodigy",
            {"d0": 0.01, "use_bias_correction": True, "safeguard_warmup": True},
        ),
    ],
)
def test_follows_the_authors_code_down_a_noisy_bowl(name, options, peer_class, peer_options):
    """Prodigy's estimate and Schedule-Free's average mean something only if gradients answer."""
    module, _, class_name = peer_class.partition(".")
    make, torch = getattr(pytest.importorskip(module), class_name), pytest.importorskip("torch")
    random, rate = np.random.default_rng(0), 1.0 if name == "prodigy" else 0.01
    starts = [random.normal(size=shape).astype("float32") for shape in [(4, 4), (3,)]]
    parameters = [torch.tensor(start, dtype=torch.float64, requires_grad=True) for start in starts]
    peer, weights = make(parameters, lr=rate, **peer_options), list(map(weight, starts))
    getattr(peer, "train", int)()
    optimizer = BY_NAME[name](rate, **options)
    step = stepper(optimizer, weights, compiled=BACKEND != "torch")
    for _ in range(STEPS):
        noise = [random.normal(0, 0.3, start.shape) for start in starts]
        for parameter, each in zip(parameters, noise, strict=True):
            parameter.grad = parameter.detach() + torch.tensor(each)
        peer.step()
        step([tensor(array(w) + each) for w, each in zip(weights, noise, strict=True)])
    getattr(peer, "eval", int)()
    with optimizer.averaged_weights():
        for variable, parameter in zip(weights, parameters, strict=True):
            assert_allclose(array(variable), parameter.detach().numpy(), rtol=0, atol=2e-4)
