"""Matrix rules on singular, tiny, huge and non-finite gradients."""

import re

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_optim import SOAP, Muon
from tests.helpers import BACKEND, array, stepper, tensor, weight


def gradients(family, random):
    values = random.normal(size=(7, 48, 16))
    if family == "few rows":
        values[:, 3:] = 0
    elif family == "rare rows":
        values *= random.random((7, 48, 1)) < 1 / np.arange(1, 49)[:, None]
    elif family == "rank one":
        values = values[:, :, :1] * values[:1, :1]
    elif family == "spike":
        values[2] *= 1e15
    return values * {"tiny": 1e-18, "zero": 0.0}.get(family, 1.0)


@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [False])
def test_soaps_bases_stay_orthogonal(xla):
    optimizer, variable = SOAP(precondition_frequency=2), weight(np.ones((48, 16)))
    step = stepper(optimizer, [variable], BACKEND != "torch", xla)
    for family in ("few rows", "rare rows", "rank one", "spike", "tiny", "zero"):
        for each in optimizer.variables[2:]:
            each.assign(np.zeros(each.shape, each.dtype))
        optimizer.iterations.assign(0)
        for gradient in gradients(family, np.random.default_rng(0)):
            step([tensor(gradient)])
            for side in ("left", "right"):
                basis = array(optimizer.slots(variable)[f"{side}_basis"])
                assert_allclose(basis.T @ basis, np.eye(len(basis)), atol=1e-4, err_msg=family)
        assert np.isfinite(array(variable)).all(), family


def test_a_nan_in_soaps_first_batch_reaches_keras_callback():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile(SOAP(), "mse")
    x, stop = np.full((8, 4), np.nan), keras.callbacks.TerminateOnNaN()
    assert model.fit(x, x[:, :3], 4, 5, 0, [stop]).epoch == [0]


def test_soap_trains_on_inputs_that_are_mostly_zero():
    random = np.random.default_rng(0)
    x = np.pad(random.normal(size=(1920, 6)), [(0, 0), (0, 194)]).astype("float32")
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(256, "relu", bias_initializer=keras.initializers.Constant(-0.3))
    model = keras.Sequential([keras.Input((200,)), hidden, keras.layers.Dense(1)])
    model.compile(SOAP(), "mse")
    losses = model.fit(x, np.sin(x[:, :1]), 32, 2, 0).history["loss"]
    assert losses[1] < losses[0] / 2


@pytest.mark.parametrize("shape", [(8000, 32), (192, 32), (32, 32), (3000, 600)])
def test_soaps_state_is_at_most_sixteen_times_the_weight(shape):
    optimizer = SOAP()
    optimizer.build([variable := weight(np.zeros(shape))])
    sizes = [np.prod(each.shape) for each in optimizer.slots(variable).values()]
    assert 2 * np.prod(shape) < sum(sizes) <= 16 * np.prod(shape)


def test_muon_without_epsilon_survives_a_momentum_that_fades_away():
    optimizer, variable = Muon(0.01, epsilon=0, momentum=0.5), weight(np.zeros((6, 4)))
    step = stepper(optimizer, [variable], BACKEND != "torch")
    for factor in [1] + [0] * 160:
        step([tensor(factor * np.arange(24).reshape(6, 4))])
    assert abs(array(variable)).max() < 2


@pytest.mark.backend("jax")
def test_no_stack_is_factorised_at_once_on_a_cpu_where_that_can_deadlock():
    import jax

    optimizer, weights = SOAP(), [weight(np.ones((6, 4))) for _ in range(3)]
    optimizer.build(weights)
    values = [each.value for each in weights]
    traced = jax.jit(optimizer.stateless_apply).trace(
        [v.value for v in optimizer.variables], values, values
    )
    program = traced.lower(lowering_platforms=("cpu",)).as_text()
    shapes = re.findall(r"custom_call @lapack_.* : \(tensor<(\w+)>", program)
    assert set(shapes) == {"6x6xf32", "4x4xf32"}
