import random

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import find_learning_rate
from tests.helpers import array, assert_same_weights, fit, regression, small_model


def noisy_model(optimizer, noise):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), noise(0.2)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=2)
    return model


@pytest.mark.parametrize("library", [keras_optim, keras.optimizers], ids=["ours", "keras"])
@pytest.mark.parametrize("has_trained", [False, pytest.param(True, marks=pytest.mark.oldest)])
def test_training_goes_on_as_if_nothing_had_happened(library, has_trained):
    # Whoever first builds a model draws a batch for it, and on PyTorch dropout's noise too.
    ends, noise = [], keras.layers.Dropout if has_trained else keras.layers.GaussianNoise
    for sweeps in (True, False):
        model = noisy_model(library.Adam(keras.optimizers.schedules.CosineDecay(0.01, 20)), noise)
        if has_trained:
            fit(model)
        if sweeps:
            find_learning_rate(model, *regression(), batch_size=8, steps=24, start_rate=1e-4)
        assert model.optimizer.built == has_trained
        fit(model, shuffle=has_trained)
        ends.append((model, random.random(), np.random.rand()))
    assert_same_weights(ends[0][0], ends[1][0])
    assert ends[0][1:] == ends[1][1:]


@pytest.mark.parametrize("curvature", [0.02, 200.0])
def test_the_suggestion_follows_a_quadratics_stable_range(curvature):
    """Gradient descent on it converges below 2 / curvature, and soonest at half of that."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model.compile(keras_optim.SGD(), "mse")
    x = np.full((4, 1), (curvature / 2) ** 0.5, "float32")
    sweep = find_learning_rate(model, x, 0 * x, end_rate=1e4)
    assert 0.02 < sweep.suggestion * curvature < 1
    assert sweep.losses[0] == pytest.approx(curvature / 2)
    assert array(model.weights[0]) == 1


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return tuple(each[8 * index : 8 * index + 8] for each in regression())


def endless():
    while True:
        yield from (Batches()[index] for index in range(4))


def test_datasets_generators_and_a_model_that_is_not_built():
    sweeps = []
    for data in (Batches(), endless()):
        start = keras.initializers.GlorotUniform(1)
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer=start)])
        model.compile(keras_optim.Momentum(), "mse")
        sweeps.append(find_learning_rate(model, data, steps=60))
    assert sweeps[0].suggestion == pytest.approx(sweeps[1].suggestion, rel=0.9)


def test_the_figure_marks_the_suggestion():
    pytest.importorskip("matplotlib")
    sweep = find_learning_rate(small_model(keras_optim.Adam()), *regression(), steps=40)
    lines = sweep.figure().axes[0].lines
    assert (list(lines[0].get_ydata()), lines[-1].get_xdata()[0]) == (
        list(sweep.losses),
        sweep.suggestion,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start_rate": 0}, "`start_rate`"),
        ({"end_rate": 1e-8}, "`end_rate`"),
        ({"steps": 5}, "`steps`"),
        ({"batch_size": 0}, "`batch_size`"),
        (
            {"start_rate": 1e-30, "end_rate": 1e-29, "steps": 20, "batch_size": 32},
            "did not fall.*`end_rate`",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        find_learning_rate(small_model(keras_optim.SGD()), *regression(), **arguments)


def test_the_model_must_be_compiled():
    with pytest.raises(ValueError, match="`model` must be compiled"):
        find_learning_rate(small_model(), *regression())


def test_a_second_optimizer_would_be_left_changed_and_is_refused():
    model = small_model(keras_optim.SGD())
    model.critic_optimizer = keras_optim.SGD()
    with pytest.raises(ValueError, match="one optimizer"):
        find_learning_rate(model, *regression())
