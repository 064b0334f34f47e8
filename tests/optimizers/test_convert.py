"""Convert in mid-training, then continue both optimizers side by side."""

import keras
import numpy as np
import pytest
from keras import optimizers
from numpy.testing import assert_allclose

import keras_optim
from tests.helpers import array, assert_same_weights, fit, small_model, tensor, weight

DECAY = optimizers.schedules.ExponentialDecay(0.05, 10, 0.5)
SHAPES = [(3, 3), (3,)]


def batches(count):
    random = np.random.default_rng(count)
    return [
        [0.1 * random.normal(0.2, 1, s).astype("float32") for s in SHAPES] for _ in range(count)
    ]


def make_weights():
    random = np.random.default_rng(1)
    return [weight(random.normal(size=s), name=n) for s, n in zip(SHAPES, "kb", strict=True)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"clipvalue": 0.05}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "gradient_accumulation_steps": 3}),
        ("Adagrad", {"epsilon": 0.01, "loss_scale_factor": 4.0}),
        ("RMSprop", {"epsilon": 0.01, "momentum": 0.5, "centered": True}),
        ("Adam", {"epsilon": 0.01, "global_clipnorm": 0.2}),
        ("Adam", {"amsgrad": True, "beta_2": 0.7, "use_ema": True, "ema_overwrite_frequency": 5}),
        ("AdamW", {"epsilon": 0.01, "weight_decay": 0.3, "clipnorm": 0.2}),
        ("Adamax", {"epsilon": 0.01}),
        ("Nadam", {"epsilon": 0.01}),
        ("Lamb", {"epsilon": 0.01, "weight_decay": 0.3}),
        ("Adadelta", {"epsilon": 0.01}),
        ("Lion", {}),
    ],
)
@pytest.mark.parametrize("trained", [0, 7])
def test_continues_keras(name, options, trained):
    theirs, weights = getattr(optimizers, name)(DECAY, **options), make_weights()
    theirs.exclude_from_weight_decay(var_list=weights[1:])
    for batch in batches(trained):
        theirs.apply(list(map(tensor, batch)), weights)
    ours, start, ends = keras_optim.from_keras(theirs), list(map(array, weights)), []
    assert isinstance(ours, getattr(keras_optim, name))
    for optimizer in (theirs, ours):
        for variable, value in zip(weights, start, strict=True):
            variable.assign(value)
        for batch in batches(20):
            optimizer.apply(list(map(tensor, batch)), weights)
        ends.append(np.concatenate([array(variable).ravel() for variable in weights]))
    assert_allclose(*ends, rtol=0, atol=1e-5)


@pytest.mark.parametrize("wrapper", ["scaled", "multi"])
def test_wrappers_keep_their_state(wrapper):
    def make():
        if wrapper == "scaled":
            return optimizers.LossScaleOptimizer(optimizers.Adam(0.05), 4.0, dynamic_growth_steps=3)
        mapping = optimizers.OptimizerMap(
            optimizers.Adam(0.05), {".*bias": optimizers.SGD(0.1, 0.9)}
        )
        return optimizers.MultiOptimizer(mapping)

    unbroken, moved = small_model(make()), small_model(make())
    fit(unbroken, 2)
    fit(moved)
    moved.compile(keras_optim.from_keras(moved.optimizer), "mse")
    fit(moved)
    assert_same_weights(moved, unbroken, 1e-5)
    if wrapper == "scaled":
        assert array(moved.optimizer.dynamic_scale) == 16


def test_keras_exclusions_by_name_come_along():
    theirs = optimizers.SGD(0.1, weight_decay=1.0)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    weights = [weight(name="kernel"), weight(name="bias")]
    keras_optim.from_keras(theirs).apply([tensor(0.0)] * 2, weights)
    assert list(map(array, weights)) == pytest.approx([0.9, 1.0])


def test_what_keras_does_differently_is_refused():
    class Custom(optimizers.Adam):
        pass

    for optimizer, message in [
        (optimizers.Ftrl(), "Ftrl"),
        (Custom(), "Custom.*no subclasses"),
        (optimizers.SGD(use_ema=True, gradient_accumulation_steps=2), "`use_ema` together with"),
    ]:
        with pytest.raises(ValueError, match=message):
            keras_optim.from_keras(optimizer)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "eps": 0.01}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "eps": 0.01}),
        ("Adam", {"amsgrad": True, "betas": (0.8, 0.7), "eps": 0.01}),
        ("AdamW", {"eps": 0.01}),
        ("Adamax", {"eps": 0.01}),
        ("NAdam", {"eps": 0.01, "decoupled_weight_decay": True}),
        ("RAdam", {"eps": 0.01}),
        ("Adadelta", {"eps": 0.01}),
    ],
)
def test_continues_torch(torch, name, options):
    """The square kernel is transposed, as between a Linear and a Dense layer."""
    weights = make_weights()
    parameters = [torch.tensor(array(each).T, requires_grad=True) for each in weights]
    groups = [{"params": parameters[:1]}, {"params": parameters[1:], "weight_decay": 0.0}]
    theirs = getattr(torch.optim, name)(groups, lr=0.05, weight_decay=0.3, **options)

    def train_theirs(count):
        for batch in batches(count):
            for parameter, gradient in zip(parameters, batch, strict=True):
                parameter.grad = torch.tensor(gradient.T, dtype=torch.float64)
            theirs.step()
        return [parameter.detach().numpy().T for parameter in parameters]

    for variable, value in zip(weights, train_theirs(3), strict=True):
        variable.assign(value)
    ours = keras_optim.from_torch(theirs, weights)
    for batch in batches(20):
        ours.apply(list(map(tensor, batch)), weights)
    for variable, expected in zip(weights, train_theirs(20), strict=True):
        assert_allclose(array(variable), expected, rtol=0, atol=1e-5)


def test_a_convolution_kernel_changes_layout(torch):
    parameter = torch.randn(5, 4, 3, 2, requires_grad=True)
    parameter.grad = torch.randn(5, 4, 3, 2)
    theirs = torch.optim.SGD([parameter], momentum=0.9)
    theirs.step()
    kernel = keras.Variable(np.zeros((3, 2, 4, 5), "float32"))
    velocity = keras_optim.from_torch(theirs, [kernel]).slots(kernel)["velocity"]
    assert_allclose(array(velocity), np.einsum("oihw->hwio", parameter.grad.numpy()))


def test_what_torch_does_differently_is_refused(torch):
    first, second = torch.eye(3, requires_grad=True), torch.ones(3, requires_grad=True)
    scheduled, uneven = torch.optim.Adam([first]), torch.optim.Adam([second, first])
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    second.grad = torch.ones(3)
    uneven.step()
    for optimizer, variables, message in [
        (torch.optim.LBFGS([first]), None, "LBFGS"),
        (torch.optim.Adam([first], maximize=True), None, "`maximize`"),
        (torch.optim.SGD([first], momentum=0.9, dampening=0.1), None, "`dampening`"),
        (torch.optim.Adam([{"params": [first]}, {"params": [second], "lr": 1}]), None, "in `lr`"),
        (scheduled, None, "scheduler"),
        (uneven, make_weights()[::-1], "`step` counts differ"),
        (torch.optim.Adam([first]), [], "1 parameters"),
        (torch.optim.Adam([first]), [weight(np.ones(4))], r"shape \(4,\)"),
        (torch.optim.Adam([first]), make_weights()[:1], "transpose"),
    ]:
        with pytest.raises(ValueError, match=message):
            keras_optim.from_torch(optimizer, variables)
