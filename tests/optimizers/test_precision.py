import keras
import numpy as np
import pytest

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, array, descend, stepper, tensor, weight, x64
from tests.optimizers.cases import every_optimizer

BFLOAT16_STEP = 2.0**-9


def test_adam_moves_a_bfloat16_weight():
    moved = descend(keras_optim.Adam(0.1), 1.0, 3, dtype="bfloat16")
    assert moved == pytest.approx(0.7, abs=BFLOAT16_STEP)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_steps_below_the_spacing_add_up(dtype, compiled):
    """Compilers like to cancel the rounding that the compensation measures."""
    variable, gradient = weight([1.0] * 3, dtype), tensor([1.0] * 3, dtype)
    step = stepper(keras_optim.SGD(2e-4), [variable], compiled, xla=True)
    for _ in range(100):
        step([gradient])
    assert array(variable) == pytest.approx(0.98, abs=BFLOAT16_STEP)


def test_slots_of_a_bfloat16_weight_keep_counting():
    optimizer, variable = keras_optim.Adagrad(0.1), weight(1.0, "bfloat16")
    step, gradient = stepper(optimizer, [variable]), tensor(1.0, "bfloat16")
    for _ in range(1000):
        step([gradient])
    assert array(optimizer.slots(variable)["accumulator"]) == 1000


@every_optimizer
def test_float32_weights_carry_only_the_rules_slots(name):
    optimizer, variable = BY_NAME[name](), weight(np.ones((3, 5)))
    optimizer.build([variable])
    shaped_alike = [each for each in optimizer.variables if tuple(each.shape) == (3, 5)]
    others = set(map(id, shaped_alike)) - set(map(id, optimizer.slots(variable).values()))
    # These two keep the weight's last value, to notice when something else has changed it.
    assert len(others) == (name in ("schedulefreeadamw", "prodigy"))


def test_weights_of_every_dtype_in_one_optimizer():
    dtypes = ["bfloat16", "float32", "float16", "float64"]
    with x64():
        weights = [weight(1.0, dtype) for dtype in dtypes]
        optimizer = keras_optim.Adam(0.1, epsilon=0, global_clipnorm=1.0, use_ema=True)
        optimizer.apply([tensor(1.0, dtype) for dtype in dtypes], weights)
        for variable, tolerance in zip(weights, [2e-3, 1e-6, 3e-4, 1e-15], strict=True):
            assert array(variable) == pytest.approx(0.9, abs=tolerance, rel=0)


@pytest.mark.parametrize(("gradient", "expected"), [(1e-3, 0.9), (300, 0.9), (0, 1)])
def test_float16_gradients_neither_underflow_nor_overflow(gradient, expected):
    moved = descend(keras_optim.Adam(0.1), gradient, dtype="float16")
    assert moved == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("mode", ["both", "second"])
def test_beta_2_close_to_one(mode):
    optimizer = keras_optim.Adam(0.1, beta_1=0, beta_2=0.999999, bias_correction=mode)
    assert descend(optimizer, 1.0, start=0.0) == pytest.approx(-0.1, rel=1e-6)


def test_beta_2_of_zero_forgets_a_huge_gradient():
    variable, optimizer = weight(0.0), keras_optim.Adam(0.1, beta_1=0, beta_2=0)
    for gradient in (1e4, 0.5):
        optimizer.apply([tensor(gradient)], [variable])
    assert array(variable) == pytest.approx(-0.2, rel=1e-6)


def test_centered_variance_does_not_round_below_zero():
    assert np.isfinite(descend(keras_optim.RMSprop(0.1, centered=True), 11.0, 300))


@pytest.mark.parametrize("name", ["adagrad", "rmsprop", "adam", "adamax"])
def test_zero_gradient_with_zero_epsilon_does_not_move(name):
    assert descend(BY_NAME[name](0.1, epsilon=0), 0.0) == 1


@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("gradient", [1e20, 3e38])
@pytest.mark.parametrize(("compiled", "xla"), [(False, False), (True, False), (True, True)])
def test_clipping_a_gradient_whose_square_overflows(clipping, gradient, compiled, xla):
    huge, modest = weight([1.0] * 4), weight(1.0)
    step = stepper(
        keras_optim.SGD(0.1, **{clipping: 1}), [huge, modest], compiled, xla and BACKEND != "torch"
    )
    step([tensor([gradient] * 4), tensor(2.0)])
    assert array(huge) == pytest.approx(0.95, rel=1e-6)
    assert array(modest) == pytest.approx(0.9 if clipping == "clipnorm" else 1.0, rel=1e-6)


def test_global_clipping_over_float16_and_float32():
    weights = [weight(1.0, "float16"), weight(1.0)]
    keras_optim.SGD(0.1, global_clipnorm=1).apply([tensor(300, "float16"), tensor(400)], weights)
    assert [array(each) for each in weights] == pytest.approx([0.94, 0.92], abs=3e-4)


def test_a_complex_weight_is_refused():
    variable = keras.Variable(np.ones(2, "complex64"), dtype="complex64", name="phase")
    with pytest.raises(ValueError, match=r"phase.*complex64"):
        keras_optim.SGD().build([variable])
