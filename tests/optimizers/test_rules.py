"""Each rule, in each way of running it, against the float64 reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, HAS_GPU, array, descend, stepper, tensor, weight, x64
from tests.optimizers.cases import every_optimizer, every_variant, every_way
from tests.optimizers.reference import Reference


def follow_reference(name, options, shapes, dtype="float32", steps=9, tolerance=2e-5, **how):
    """Compare the distance travelled, under a changing rate, and every slot."""
    random = np.random.default_rng(0)
    if name == "soap":  # A singular factor has an arbitrary basis.
        shapes = [(min(*shape, 5),) * 2 if len(shape) == 2 else shape for shape in shapes]
    starts = [(0.1 * random.normal(size=shape)).astype(dtype) for shape in shapes]
    weights = [weight(start, dtype, f"w{index}") for index, start in enumerate(starts)]
    optimizer = BY_NAME[name](0.1, **options)
    reference = Reference(name, options, starts, lambda finished: 0.1 / (1 + finished))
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
        if name == "soap":
            continue
        assert optimizer.slots(variable).keys() == slots.keys()
        for slot_name, slot in optimizer.slots(variable).items():
            size = np.abs(slots[slot_name]).max()
            assert_allclose(array(slot), slots[slot_name], rtol=0, atol=tolerance * size)


@every_variant
@every_way
def test_follows_the_reference(name, options, way):
    follow_reference(name, options | way, [(5, 7), (5, 7), ()])


@pytest.mark.oldest
@pytest.mark.triton
@pytest.mark.parametrize("name", ["adam", "nadam", "lamb", "muon", "soap", "adafactor", "prodigy"])
@pytest.mark.parametrize("way", ["kernel", "portable"], indirect=True)
def test_a_rule_of_each_kind_with_clipping(name, way):
    follow_reference(name, {"global_clipnorm": 3.0}, [(9, 4), (9, 4), (3,)], steps=3)


@pytest.mark.parametrize("shape", [(24, 100), (100, 24), (40, 40)], ids=str)
@pytest.mark.parametrize(
    ("ns_dtype", "error"),
    [(None, 2e-2 if HAS_GPU else 1e-4), ("float16", 2e-2), ("bfloat16", 0.15)],
)
def test_muon_in_each_precision(shape, ns_dtype, error):
    """The singular values fall as a power law, as those of a real momentum do."""
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    gradient = left / np.arange(1, 1 + min(shape)) @ right
    reference = Reference("muon", {}, [np.zeros(shape)], 1.0)
    reference.apply([gradient])
    moved = descend(keras_optim.Muon(1.0, ns_dtype=ns_dtype), gradient, start=np.zeros(shape))
    relative = np.linalg.norm(moved - reference.weights[0]) / np.linalg.norm(reference.weights[0])
    assert error / 1000 < relative < error


@every_optimizer
def test_float64_weights_get_double_precision(name):
    with x64():
        follow_reference(name, {"weight_decay": 0.1}, [(5, 7)], "float64", tolerance=1e-12)


@every_optimizer
def test_compiled_step_follows_the_reference(name):
    follow_reference(
        name, {"weight_decay": 0.1}, [(5, 7), (3,)], compiled=True, xla=BACKEND != "torch"
    )


@pytest.mark.parametrize("name", ["momentum", "adam", "lamb", "adafactor", "prodigy"])
@pytest.mark.parametrize(
    "extras", [{"clipnorm": 30.0}, {"weight_decay": 0.1, "global_clipnorm": 300.0}], ids=str
)
def test_large_and_small_weights_together(name, extras):
    """The first is shared among threads, and ends in the middle of a block."""
    shapes = [(900, 1001), (90, 100), (3,), (32,)]
    follow_reference(name, extras, shapes, steps=3, compiled=BACKEND != "torch")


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
