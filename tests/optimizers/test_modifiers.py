"""Modifiers beside the reference and their peers, and as ordinary optimizers."""

import pickle

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import SWA, Adam, AdamW, Cautious, Centralized, Lookahead, Update
from keras_optim.modifiers import MODIFIERS
from keras_optim.optimizers import BY_NAME
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    small_model,
    sparse,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.cases import KINDS, every_way, make
from tests.optimizers.reference import Reference

SHAPES = [(5, 5), (3,)]
OFTEN = {"lookahead": {"sync_period": 3}, "swa": {"start_averaging": 1, "average_period": 2}}
EVERY_MODIFIER = "swa+lookahead+cautious+centralized"


def options_for(name, **options):
    return options | {k: v for part in name.split("+") for k, v in OFTEN.get(part, {}).items()}


def assert_follows_the_reference(name, steps=7, compiled=False, **options):
    random, options = np.random.default_rng(0), options_for(name, **options)
    starts = [random.normal(size=shape).astype("float32") for shape in SHAPES]
    optimizer, weights = make(name, 0.05, **options), list(map(weight, starts))
    reference, step = Reference(name, options, starts, 0.05), stepper(optimizer, weights, compiled)
    for _ in range(steps):
        gradients = [random.normal(size=shape).astype("float32") for shape in SHAPES]
        step(list(map(tensor, gradients)))
        reference.apply(gradients)
    for variable, expected in zip(weights, reference.weights, strict=True):
        assert_allclose(array(variable), expected, rtol=0, atol=2e-5)
    if "swa" in name:
        with optimizer.averaged_weights():
            for variable, expected in zip(weights, reference.averaged(), strict=True):
                assert_allclose(array(variable), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", BY_NAME if BACKEND == "torch" else KINDS)
def test_all_modifiers_together_wrap_every_optimizer(name):
    modifiers = EVERY_MODIFIER.removeprefix("swa+" * (name == "schedulefreeadamw"))
    own = {"prodigy": {"initial_distance": 0.5}, "soap": {"max_precondition_dim": 1}}.get(name, {})
    assert_follows_the_reference(f"{modifiers}+{name}", weight_decay=0.2, **own)


@pytest.mark.triton
@every_way
@pytest.mark.parametrize("modifiers", [*MODIFIERS, "centralized+cautious+lookahead+swa"])
def test_each_modifier_in_each_way(modifiers, way):
    assert_follows_the_reference(f"{modifiers}+adamw", global_clipnorm=2.0, **way)


def test_a_compiled_step_with_accumulation():
    name = f"{EVERY_MODIFIER}+adamw"
    assert_follows_the_reference(name, 14, compiled=True, gradient_accumulation_steps=2)


def test_soap_keeps_its_rotation_inside_a_modifier():
    """Until it synchronises, Lookahead changes nothing."""
    models = [small_model(each) for each in (keras_optim.SOAP(), Lookahead(keras_optim.SOAP(), 99))]
    for model in models:
        fit(model)
    assert_same_weights(*models, 1e-6)
    assert list(models[1].optimizer.matrix_shapes().values()) == [(4, 3), None, (3, 1), None]


GRADIENTS = np.random.default_rng(0).normal(0.1, 1, (40, 4, 3)).astype("float32")


def end_of(optimizer):
    variable = weight(np.ones((4, 3)))
    step = stepper(optimizer, [variable], compiled=BACKEND != "torch")
    for gradient in GRADIENTS:
        step([tensor(gradient)])
    with optimizer.averaged_weights():
        return array(variable)


@pytest.mark.once
def test_lookahead_follows_optax():
    optax = pytest.importorskip("optax")
    peer = optax.lookahead(optax.adam(0.05), 6, 0.5)
    weights = optax.LookaheadParams.init_synced(np.ones((4, 3), "float32"))
    state = peer.init(weights)
    for gradient in GRADIENTS:
        change, state = peer.update(gradient, state, weights)
        weights = optax.apply_updates(weights, change)
    assert_allclose(end_of(Lookahead(Adam(0.05))), weights.fast, atol=2e-5)


@pytest.mark.once
def test_swa_follows_pytorch():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(3, 4, bias=False)
    torch.nn.init.ones_(layer.weight)
    peer, mean = (
        torch.optim.Adam(layer.parameters(), 0.05),
        torch.optim.swa_utils.AveragedModel(layer),
    )
    for number, gradient in enumerate(GRADIENTS, 1):
        layer.weight.grad = torch.tensor(gradient)
        peer.step()
        if number > 5 and number % 5 == 0:
            mean.update_parameters(layer)
    assert_allclose(end_of(SWA(Adam(0.05), 5, 5)), mean.module.weight.detach(), atol=2e-5)


def test_swa_averages_the_constrained_weights():
    variable, optimizer, path = weight([0.1, 0.1]), SWA(keras_optim.SGD(1.0), 0, 1), []
    variable.constraint = keras.constraints.NonNeg()
    for gradient in ([1.0, -1.0], [-1.0, 0.5], [2.0, 2.0]):
        optimizer.apply([tensor(gradient)], [variable])
        path.append(array(variable))
    with optimizer.averaged_weights():
        assert_allclose(array(variable), np.mean(path, 0), rtol=1e-6)


def test_centralized_goes_by_the_layers_input_axes():
    layer = keras.layers.EinsumDense("abc,cde->abde", (None, 2, 3), kernel_initializer="zeros")
    layer.build((None, None, 4))
    gradient = np.random.default_rng(0).normal(size=(4, 2, 3))
    Centralized(keras_optim.SGD(1.0)).apply([tensor(gradient)], layer.weights)
    assert_allclose(array(layer.kernel), gradient.mean(0) - gradient, atol=1e-6)


def test_a_sparse_gradient_equals_a_dense_one():
    ends = []
    for gradient in (sparse([1], [[1.0, 2.0]], (3, 2)), tensor([[0, 0], [1, 2], [0, 0]])):
        optimizer, variable = Lookahead(keras_optim.SGD(0.1), 2), weight(np.ones((3, 2)))
        optimizer.apply([tensor(np.ones((3, 2)))], [variable])
        optimizer.apply([gradient], [variable])
        ends.append(array(variable))
    assert_array_equal(*ends)


def nested():
    inner = AdamW(0.05, state_dtype="int8", beta_1=0.8)
    inner.add_group(var_names="bias", rate_multiplier=0.5, weight_decay=0)
    return SWA(Lookahead(Cautious(inner), sync_period=3), average_period=2)


@pytest.mark.oldest
@pytest.mark.filterwarnings("error:.*afresh")
def test_every_route_resumes_exactly():
    model, other = small_model(nested()), small_model(nested())
    fit(model, callbacks=[keras_optim.AveragedWeights()])
    model.optimizer.slow_step_size, model.optimizer.beta_2 = 0.75, 0.9
    model.save("model.keras")
    other.load_weights("model.keras")
    copies = [other, keras.saving.load_model("model.keras"), pickle.loads(pickle.dumps(model))]
    for each in (model, *copies):
        fit(each)
        assert_same_weights(each, model)
        assert each.optimizer.get_config()["slow_step_size"] == 0.75


def test_the_options_of_both_can_be_read_and_assigned():
    optimizer, variable = Lookahead(inner := keras_optim.Momentum(0.1), 2), weight(0.0)
    step = stepper(optimizer, [variable])
    step([tensor(1.0)])
    optimizer.learning_rate, optimizer.momentum, optimizer.slow_step_size = 1.0, 0.5, 0.25
    step([tensor(1.0)])
    assert array(variable) == pytest.approx(0.25 * (-0.1 - 0.05 - 1))
    assert (optimizer.momentum, inner.momentum, optimizer.nesterov) == (0.5, 0.9, False)
    assert optimizer.slots(variable).keys() == {"velocity", "slow_weight"}
    with pytest.raises(ValueError, match="`momentum`"):
        optimizer.momentum = 2


@pytest.mark.parametrize("library", [keras_optim, keras.optimizers], ids=["ours", "stock"])
def test_a_trained_optimizer_goes_on_inside_a_modifier(library):
    """After 4 updates, Lookahead starts from those weights and goes halfway at the 8th."""
    plain, model = (small_model(library.Adam(0.05)) for _ in range(2))
    fit(plain), fit(model)
    starts = plain.get_weights()
    model.compile(Lookahead(model.optimizer, sync_period=8), "mse")
    fit(plain), fit(model)
    for start, fast, end in zip(starts, plain.get_weights(), model.get_weights(), strict=True):
        assert_allclose(end, (start + fast) / 2, atol=1e-5)


@keras.saving.register_keras_serializable("tests")
class Plain(keras_optim.Optimizer):
    def __init__(self, learning_rate=0.1, boost=1.0, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.boost = boost

    def rule(self, gradient, slots, step):
        return Update(-step.learning_rate * self.boost * gradient)


@keras.saving.register_keras_serializable("tests")
class Smoothed(keras_optim.Modifier):
    smoothing = keras_optim.options.decay_rate(default=0.5)

    def initial_slots(self):
        return {"smooth_change": 0.0}

    def modify(self, change, gradient, slots, step):
        change = keras_optim.ops.average(slots["smooth_change"], change, step.smoothing)
        return Update(change, smooth_change=change)


def test_a_users_own_modifier_around_their_own_rule():
    optimizer, variable = Lookahead(Smoothed(Plain(boost=2.0), smoothing=0.75)), weight(0.0)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    optimizer.apply([tensor(1.0)], [variable])
    optimizer.boost = 4.0
    optimizer.apply([tensor(1.0)], [variable])
    assert array(variable) == pytest.approx(-0.05 - (0.75 * 0.05 + 0.1))
    assert optimizer.get_config()["boost"] == 4


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: SWA(keras_optim.ScheduleFreeAdamW()), "each keeps its own average"),
        (lambda: SWA(Lookahead(keras_optim.ScheduleFreeAdamW())), "each keeps its own average"),
        (lambda: SWA(Adam(use_ema=True)), "use_ema=True.*each keeps its own average"),
        (lambda: Lookahead(Cautious(Lookahead(Adam()))), "has it already"),
        (lambda: Lookahead(keras.optimizers.LossScaleOptimizer(Adam())), "around Lookahead"),
        (lambda: Lookahead(Adam), "wraps an optimizer"),
        (lambda: Lookahead(Adam(), sync_period=0), "`sync_period`"),
        (lambda: Lookahead(Adam(), k=5), "`k`"),
        (lambda: keras_optim.to_keras(Cautious(Adam())), r"Cautious\+Adam"),
    ],
)
@pytest.mark.once
def test_what_has_no_meaning_is_refused_with_the_reason(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


def test_lars_does_not_scale_what_is_excluded_from_decay():
    weights = [weight([3.0, 4.0], name=name) for name in ("kernel", "bias")]
    optimizer = keras_optim.LARS(1.0, weight_decay=0.5, trust_coefficient=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([tensor([-1.5, 8.0])] * 2, weights)
    assert_allclose(list(map(array, weights)), [[3, 3.5], [4.5, -4]], rtol=1e-6)
