import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim import schedules
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    small_model,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.reference import Reference

STEPS = np.arange(90)


def correction(t):
    return np.sqrt(1 - 0.999**t) / (1 - 0.9**t)


CASES = [
    (schedules.step_decay(0.1, 41), 0.1 * 0.5 ** (STEPS // 41)),
    (schedules.step_decay(0.1, 2, 0.1, steps_per_epoch=10), 0.1 * 0.1 ** (STEPS // 20)),
    (schedules.exponential_decay(0.1, 0.05), 0.1 * np.exp(-0.05 * STEPS)),
    (schedules.exponential_decay(0.1, 0), np.full(90, 0.1)),
    (schedules.exponential_decay(0.1, 0.5, 41), 0.1 * np.exp(-0.5 * (STEPS // 41))),
    (schedules.inverse_time_decay(0.1, 0.3), 0.1 / (1 + 0.3 * STEPS)),
    (schedules.inverse_time_decay(1, 2, steps_per_epoch=7), 1 / (1 + 2 * (STEPS // 7))),
    (schedules.linear_warmup(0.1, 10), 0.1 * np.minimum(1, (STEPS + 1) / 10)),
    (
        schedules.linear_warmup(schedules.inverse_time_decay(0.1, 1), 10),
        0.1 / (1 + STEPS) * np.minimum(1, (STEPS + 1) / 10),
    ),
    (
        schedules.warmup_stable_decay(0.1, 80, 10, 20),
        np.interp(STEPS, [-1, 9, 60, 80], [0, 0.1, 0.1, 0]),
    ),
    (schedules.warmup_stable_decay(0.1, 80, 0, 0), np.full(90, 0.1)),
    (schedules.bias_correction(0.1, 0.9, 0.999), 0.1 * correction(STEPS + 1)),
    (schedules.bias_correction(0.1, 0, 0.999999), 0.1 * np.sqrt(1 - 0.999999 ** (STEPS + 1))),
]


@pytest.mark.parametrize(("schedule", "expected"), CASES)
def test_a_compiled_optimizer_follows_the_formula(schedule, expected):
    config = keras.optimizers.serialize(keras_optim.SGD(schedule))
    variable = weight(0.0)
    step = stepper(keras.optimizers.deserialize(config), [variable], xla=BACKEND != "torch")
    rates = []
    for _ in STEPS:
        variable.assign(0.0)
        step([tensor(-1.0)])
        rates.append(array(variable))
    assert_allclose(rates, expected, rtol=2e-6)
    assert_allclose([array(schedule(step)) for step in (0, 41)], expected[[0, 41]], rtol=2e-6)


def test_a_slow_exponential_decay_keeps_its_rate():
    rate = array(schedules.exponential_decay(1.0, 1e-8)(10**8))
    assert rate == pytest.approx(np.exp(-1), rel=1e-6)


def test_correction_is_a_schedule_when_epsilon_is_zero():
    corrected = keras_optim.Adam(0.1, epsilon=0)
    scheduled = keras_optim.Adam(schedules.bias_correction(0.1), epsilon=0, bias_correction=False)
    weights = [weight(np.zeros(5)), weight(np.zeros(5))]
    for gradient in np.random.default_rng(0).normal(size=(30, 5)):
        for optimizer, variable in zip((corrected, scheduled), weights, strict=True):
            optimizer.apply([tensor(gradient)], [variable])
    assert_allclose(*map(array, weights), rtol=2e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (schedules.step_decay, (0.1, 0), "every"),
        (schedules.exponential_decay, (0.1, -1), "k"),
        (schedules.inverse_time_decay, (-0.1, 1), "learning_rate"),
        (schedules.linear_warmup, (0.1, 2.5), "steps"),
        (schedules.one_cycle, (0.1, 0), "steps"),
        (schedules.warmup_stable_decay, (0.1, 10, 6, 6), "steps=10"),
        (schedules.bias_correction, (0.1, 0.9, 1), "beta_2"),
    ],
)
def test_bad_arguments_are_named(function, arguments, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        function(*arguments)


@pytest.mark.parametrize(
    ("factor", "expected"), [(3.0, 0.3), (schedules.linear_warmup(1.0, 4), 0.05)]
)
def test_a_scaled_schedule_survives_its_config(factor, expected):
    schedule = schedules.scaled(schedules.inverse_time_decay(0.2, 1), factor)
    config = keras.optimizers.schedules.serialize(schedule)
    assert float(keras.optimizers.schedules.deserialize(config)(1)) == pytest.approx(expected)


@pytest.mark.parametrize("steps", [2, 7, 50])
def test_one_cycle_is_pytorchs_and_stays_at_its_last_value(steps):
    torch = pytest.importorskip("torch")
    peer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], momentum=0.9)
    cycle, expected = torch.optim.lr_scheduler.OneCycleLR(peer, 0.1, steps), []
    for _ in range(steps):
        expected += cycle.get_last_lr()
        peer.step()
        cycle.step()
    ours = [array(schedules.one_cycle(0.1, steps)(step)) for step in range(steps + 2)]
    assert_allclose(ours, expected + expected[-1:] * 2, rtol=1e-5)


def with_scheduled_options():
    optimizer = keras_optim.AdamW(
        0.1,
        weight_decay=schedules.linear_warmup(0.5, 4),
        beta_1=keras.optimizers.schedules.PolynomialDecay(0.9, 5, 0.3),
    )
    optimizer.add_group(var_names="bias", beta_1=schedules.inverse_time_decay(0.8, 1))
    return optimizer


@pytest.mark.parametrize("compiled", [False, True])
def test_options_follow_their_schedules_also_in_a_group(compiled):
    weights, optimizer = (
        [weight(name=name) for name in ("kernel", "bias")],
        with_scheduled_options(),
    )
    step, references = (
        stepper(optimizer, weights, compiled),
        [Reference("adamw", {}, [1.0], 0.1) for _ in weights],
    )
    for t, gradient in enumerate([1.0, -2.0, 0.5, 3.0, -1.0, 0.25]):
        step([tensor(gradient)] * 2)
        for reference, beta in zip(references, (0.9 - 0.12 * t, 0.8 / (1 + t)), strict=True):
            vars(reference.options).update(beta_1=beta, weight_decay=0.5 * min(1, (t + 1) / 4))
            reference.apply([gradient])
    assert_allclose(list(map(array, weights)), [x.weights[0] for x in references], rtol=1e-5)
    assert array(optimizer.beta_1) == pytest.approx(0.3)


@pytest.mark.filterwarnings("error:.*(afresh|plain function)")
def test_scheduled_options_are_saved():
    model, other = (small_model(with_scheduled_options()) for _ in range(2))
    fit(model)
    model.save("model.keras")
    other.load_weights("model.keras")
    loaded = keras.saving.load_model("model.keras")
    for each in (model, other, loaded):
        fit(each)
        assert_same_weights(each, model)
    with pytest.raises(ValueError, match="the schedule of"):
        keras_optim.to_keras(model.optimizer)


@pytest.mark.parametrize("option", ["learning_rate", "beta_1"])
def test_a_function_that_cannot_be_loaded_says_so_when_it_is_saved(option):
    def fading(step):
        return 0.5 / (1 + step)

    model = small_model(keras_optim.Adam(**{option: fading}))
    with pytest.warns(UserWarning, match="`fading` is a plain function"):
        model.save("model.keras")


def test_a_schedule_that_starts_out_of_range_is_refused():
    with pytest.raises(ValueError, match="`beta_1`"):
        keras_optim.Adam(beta_1=schedules.inverse_time_decay(1.5, 1))
