"""Convert in mid-training, then continue both optimizers side by side."""

import keras
import numpy as np
import pytest
from keras import optimizers
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import array, assert_same_weights, fit, small_model, tensor, weight

DECAY = optimizers.schedules.ExponentialDecay(0.05, 10, 0.5)
SHAPES = [(3, 3), (3,)]
IS_RECENT = hasattr(optimizers, "ScheduleFreeAdamW")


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
        ("Ftrl", {"l1_regularization_strength": 0.1, "l2_shrinkage_regularization_strength": 0.1}),
        ("Adafactor", {"weight_decay": 0.1}),
        *[("Muon", {"adam_lr_ratio": 0.5, "adam_weight_decay": 0.2})] * IS_RECENT,
    ],
)
@pytest.mark.parametrize("trained", [0, pytest.param(7, marks=pytest.mark.oldest)])
def test_continues_keras_and_goes_back(name, options, trained):
    theirs, weights = getattr(optimizers, name)(DECAY, **options), make_weights()
    theirs.exclude_from_weight_decay(var_list=weights[1:])
    for batch in batches(trained):
        theirs.apply(list(map(tensor, batch)), weights)
    ours, start, ends = keras_optim.from_keras(theirs), list(map(array, weights)), []
    assert isinstance(ours, getattr(keras_optim, name))
    ours.build(weights)
    back = keras_optim.to_keras(ours)
    assert type(back) is type(theirs)
    for optimizer in (theirs, ours, back):
        for variable, value in zip(weights, start, strict=True):
            variable.assign(value)
        for batch in batches(12):
            optimizer.apply(list(map(tensor, batch)), weights)
        ends.append(np.concatenate([array(variable).ravel() for variable in weights]))
    assert_allclose(ends[1:], ends[:1] * 2, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "adamw", "adamax", "lamb"]
)
def test_our_defaults_go_on_in_keras(name):
    rate = keras_optim.schedules.step_decay(0.02, 3)
    unbroken, moved = (small_model(BY_NAME[name](rate, clipnorm=5.0)) for _ in range(2))
    fit(unbroken, 2)
    fit(moved)
    moved.compile(keras_optim.to_keras(moved.optimizer), "mse")
    assert type(moved.optimizer).__module__.startswith("keras.")
    fit(moved)
    assert_same_weights(moved, unbroken, 1e-5)


def stepped(optimizer, gradient=1.0, dtype="float32"):
    optimizer.apply([tensor(gradient, dtype)], [weight(dtype=dtype)])
    return optimizer


def test_what_keras_lacks_is_refused_by_name():
    grouped = keras_optim.Adam()
    grouped.add_group(var_names="w", rate_multiplier=0.1)
    for optimizer, message in [
        (keras_optim.Yogi(), "Yogi"),
        (keras_optim.Adam(bias_correction=False), "bias_correction='none'"),
        (keras_optim.Adam(epsilon=1e-3), "epsilon_placement='outside'"),
        (stepped(keras_optim.Adam(), 1e-7), "epsilon_placement='outside'"),
        (keras_optim.Adam(weight_decay=0.1, weight_decay_mode="l2"), "weight_decay_mode"),
        (keras_optim.Nadam(), "momentum_decay=0.004"),
        (keras_optim.Momentum(learning_rate_placement="outside"), "learning_rate_placement"),
        (grouped, "`groups`"),
        (stepped(keras_optim.Adam(), dtype="bfloat16"), "bfloat16"),
    ]:
        with pytest.raises(ValueError, match=message):
            keras_optim.to_keras(optimizer)


@pytest.mark.parametrize("wrapper", ["scaled", *["multi"] * hasattr(optimizers, "MultiOptimizer")])
@pytest.mark.oldest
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


def built(optimizer, shape, name="w"):
    optimizer.build([weight(np.ones(shape), name=name)])
    return optimizer


@pytest.mark.skipif(not IS_RECENT, reason="needs today's Muon and Schedule-Free")
def test_keras_faults_are_not_converted():
    for optimizer, message in [
        (optimizers.ScheduleFreeAdamW(), "never gives the average"),
        (built(optimizers.Muon(), (2, 3), "bias"), "'bias'.*a vector"),
        (built(optimizers.Muon(), (2, 3, 4)), "a matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            keras_optim.from_keras(optimizer)


def test_what_keras_does_differently_is_refused():
    class Custom(optimizers.Adam):
        pass

    for optimizer, message in [
        (optimizers.Adafactor(relative_step=False), "relative_step"),
        (built(optimizers.Adafactor(), (2, 3, 4)), r"rank of 'w'.*a matrix \(6, 4\)"),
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
    own = {
        "weight_decay": 0.0,
        "lr": 0.02,
        **({"eps": 0.1} if "eps" in options else {"momentum": 0.5}),
    }
    groups = [{"params": parameters[:1]}, {"params": parameters[1:], **own}]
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


def test_a_depthwise_kernel_changes_layout(torch):
    """The same convolution in both libraries has the same gradient, which is the first velocity."""
    theirs, ours = (
        torch.nn.Conv2d(2, 6, 3, groups=2, bias=False),
        keras.layers.DepthwiseConv2D(3, depth_multiplier=3, use_bias=False),
    )
    images = np.random.default_rng(0).normal(size=(1, 3, 3, 2)).astype("float32")
    (theirs(torch.tensor(images).permute(0, 3, 1, 2)).ravel() @ torch.arange(6.0)).backward()
    optimizer = torch.optim.SGD(theirs.parameters(), momentum=0.9)
    optimizer.step()
    ours.build(images.shape)
    velocity = keras_optim.from_torch(optimizer, ours.weights).slots(ours.kernel)["velocity"]
    assert_allclose(array(velocity), images[0, ..., None] * np.arange(6).reshape(2, 3), rtol=1e-6)


@pytest.mark.parametrize("lists_frozen", [False, True])
def test_a_frozen_backbone_and_a_late_starter_convert(torch, lists_frozen):
    frozen, early, late = (torch.ones(2, requires_grad=index > 0) for index in range(3))
    theirs = torch.optim.NAdam([frozen, early, late], lr=0.1)

    def step_theirs(*parameters):
        for parameter in parameters:
            parameter.grad = torch.tensor([1.0, -2.0])
        theirs.step()

    for parameters in ([early], [early], [early, late]):
        step_theirs(*parameters)
    weights = [weight(each.detach().numpy()) for each in (frozen, early, late)]
    weights[0].trainable = False
    ours = keras_optim.from_torch(theirs, weights if lists_frozen else weights[1:])
    ours.apply([tensor([1.0, -2.0])] * 2, weights[1:])
    step_theirs(early, late)
    assert_allclose(list(map(array, weights[1:])), [early.tolist(), late.tolist()], atol=1e-6)


def test_what_torch_does_differently_is_refused(torch):
    first, second = torch.eye(3, requires_grad=True), torch.ones(3, requires_grad=True)
    scheduled = torch.optim.Adam([first])
    mixed = torch.optim.Adam(
        [{"params": [torch.ones(3, requires_grad=True)]}, {"params": [second], "amsgrad": True}]
    )
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    for optimizer, variables, message in [
        (torch.optim.LBFGS([first]), None, "LBFGS"),
        (torch.optim.Adam([first], maximize=True), None, "`maximize`"),
        (torch.optim.SGD([first], momentum=0.9, dampening=0.1), None, "`dampening`"),
        (
            torch.optim.Adam([{"params": [first]}, {"params": [second], "lr": 1}]),
            None,
            "in `learning_rate`",
        ),
        (scheduled, None, "scheduler"),
        (mixed, [weight(np.ones(3)), weight(np.ones(3))], "`amsgrad`"),
        (torch.optim.Adam([first]), [], "1 parameters"),
        (torch.optim.Adam([first]), [weight(np.ones(4))], r"shape \(4,\)"),
        (torch.optim.Adam([first]), make_weights()[:1], "transpose"),
    ]:
        with pytest.raises(ValueError, match=message):
            keras_optim.from_torch(optimizer, variables)
