"""Each rule, on its fused path and its plain one, against the float64 reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, array, descend, stepper, tensor, weight, x64
from tests.optimizers.cases import every_optimizer, every_variant
from tests.optimizers.reference import Reference


def follow_reference(name, options, shapes, dtype="float32", steps=9, tolerance=2e-5, **how):
    """Compare the distance travelled, under a changing rate, and every slot."""
    random = np.random.default_rng(0)
    starts = [(0.1 * random.normal(size=shape)).astype(dtype) for shape in shapes]
    weights = [weight(start, dtype, f"w{index}") for index, start in enumerate(starts)]
    optimizer = BY_NAME[name](0.1, **options)
    reference = Reference(optimizer, starts, lambda finished: 0.1 / (1 + finished))
    step = stepper(optimizer, weights, **{"compiled": False, **how})
    for finished in range(steps):
        gradients = [random.normal(0.3, 1, shape).astype(dtype) for shape in shapes]
        optimizer.learning_rate = 0.1 / (1 + finished)
        step([tensor(gradient, dtype) for gradient in gradients])
        reference.apply(gradients)
    for variable, start, expected, slots in zip(
        weights, starts, reference.weights, reference.slots, strict=True
    ):
        travelled = np.abs(expected - start).max()
        assert_allclose(array(variable), expected, rtol=tolerance / 20, atol=tolerance * travelled)
        assert optimizer.slots(variable).keys() == slots.keys()
        for slot_name, slot in optimizer.slots(variable).items():
            size = np.abs(slots[slot_name]).max()
            assert_allclose(array(slot), slots[slot_name], rtol=0, atol=tolerance * size)


@every_variant
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
def test_follows_the_reference(name, options, fused):
    follow_reference(name, {**options, "fused": fused}, [(5, 7), (5, 7), ()])


@every_optimizer
def test_float64_weights_get_double_precision(name):
    with x64():
        follow_reference(name, {"weight_decay": 0.1}, [(5, 7)], "float64", tolerance=1e-12)


@every_optimizer
def test_compiled_step_follows_the_reference(name):
    follow_reference(
        name, {"weight_decay": 0.1}, [(5, 7), (3,)], compiled=True, xla=BACKEND != "torch"
    )


@pytest.mark.backend("tensorflow", "torch")
@pytest.mark.parametrize(
    "name", ["sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "nadam", "lamb"]
)
@pytest.mark.parametrize("extras", [{}, {"weight_decay": 0.1, "global_clipnorm": 300.0}], ids=str)
def test_large_and_small_weights_together(name, extras):
    """Size decides between kernels, compiled rules, blocks and bundles."""
    shapes = [(700, 1001), (90, 100), (3,), (3,)]
    follow_reference(name, extras, shapes, steps=3, compiled=BACKEND == "tensorflow")


@pytest.mark.parametrize(
    ("mode", "first_step"),
    [(True, 1), ("first", 1000**0.5), ("second", 0.1), (False, 10**0.5)],
)
def test_first_step_of_each_correction_mode(mode, first_step):
    moved = -descend(keras_optim.Adam(1, bias_correction=mode), 1.0, start=0.0)
    assert moved == pytest.approx(first_step, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "placement", "moved"),
    [
        ("adam", "outside", 0.1 / 1.1),
        ("adam", "uncorrected", 0.1 / (1 + 0.1 * 1000**0.5)),
        ("rmsprop", "outside", 0.1 / (0.1**0.5 + 0.1)),
        ("rmsprop", "inside", 1e-7 / (1e-13 + 1e-7) ** 0.5),
    ],
)
def test_epsilon_placement_on_a_tiny_gradient(name, placement, moved):
    optimizer = BY_NAME[name](0.1, epsilon=1e-7, epsilon_placement=placement)
    assert -descend(optimizer, 1e-6, start=0.0) == pytest.approx(moved, rel=1e-5)


def test_nesterov_stores_the_look_ahead_point():
    """The textbook form takes its gradient at `W + ρ·v`, which is the weight that we keep."""
    curvature = np.array([1.0, 7.0])
    position, velocity = np.array([1.0, -2.0]), np.zeros(2)
    variable, optimizer = weight(position), keras_optim.Nesterov(0.05)
    for _ in range(30):
        velocity = 0.9 * velocity - 0.05 * curvature * (position + 0.9 * velocity)
        position = position + velocity
        optimizer.apply([tensor(curvature * array(variable))], [variable])
        assert_allclose(array(variable), position + 0.9 * velocity, atol=2e-6)


def test_a_subclass_that_changes_the_rule_does_not_inherit_the_kernel():
    class Halved(keras_optim.Adam):
        def change(self, moments, step):
            return 0.5 * super().change(moments, step)

    assert descend(Halved(0.1), 1.0) == pytest.approx(0.95)
