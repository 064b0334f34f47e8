import keras
import numpy as np
import pytest

import keras_optim
from tests.helpers import array, assert_same_weights, fit, small_model, stepper, tensor, weight

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def test_fit_on_micro_batches_equals_fit_on_large_ones():
    def trained(batch_size, accumulation):
        optimizer = keras_optim.Adam(
            keras_optim.schedules.exponential_decay(0.1, 0.3),
            gradient_accumulation_steps=accumulation,
            global_clipnorm=0.5,
            weight_decay=0.1,
            use_ema=True,
            ema_momentum=0.5,
        )
        model = small_model(optimizer)
        # Only halfway to the limit each time, so that it shows how often it ran.
        model.weights[0].constraint = keras.constraints.MinMaxNorm(0.1, 0.2, rate=0.5)
        fit(model, 2, batch_size)
        return model

    assert_same_weights(trained(4, 4), trained(16, None), 1e-5)


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.parametrize("xla", [False, True])
def test_a_gradient_missing_from_the_last_micro_batch_is_applied_now(xla):
    early, never, late = weight(), weight(), weight()
    optimizer = keras_optim.SGD(0.1, weight_decay=1.0, gradient_accumulation_steps=2)
    step = stepper(optimizer, [early, never, late], xla=xla)
    step([tensor(4.0), None, None])
    step([None, None, tensor(2.0)])
    assert [array(each) for each in (early, never, late)] == pytest.approx([0.7, 1.0, 0.8])


def test_a_last_micro_batch_with_no_gradient_at_all():
    variable, optimizer = weight(), keras_optim.SGD(0.1, gradient_accumulation_steps=2)
    for gradient in (tensor(4.0), None):
        optimizer.apply([gradient], [variable])
    assert array(variable) == pytest.approx(0.8)


def test_an_infinite_gradient_is_clipped_and_forgotten():
    variable = weight()
    optimizer = keras_optim.SGD(0.1, clipvalue=1.0, gradient_accumulation_steps=2)
    for gradient in (np.inf, 1.0, 0.5, 0.5):
        optimizer.apply([tensor(gradient)], [variable])
    assert array(variable) == pytest.approx(0.85)


def test_ema_before_the_first_update_keeps_the_weights():
    model = small_model(keras_optim.SGD(use_ema=True, gradient_accumulation_steps=8))
    fit(model)
    assert_same_weights(model, small_model())


@pytest.mark.parametrize(("accumulation", "expected"), [(None, 2.0), (2, 5.0)])
def test_float8_scales_take_their_gradient_as_their_value(accumulation, expected):
    scale, trained = weight(), weight()
    scale.overwrite_with_gradient = True
    optimizer = keras_optim.Adam(0.1, clipvalue=1.0, gradient_accumulation_steps=accumulation)
    for gradient in (5.0, 2.0):
        optimizer.apply([tensor(gradient), tensor(1.0)], [scale, trained])
    assert array(scale) == expected
    assert array(trained) == pytest.approx(0.9 if accumulation else 0.8)
    assert optimizer.slots(scale) == {}
