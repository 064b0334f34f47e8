"""Training that meets a bad batch: `skip_nonfinite`, `skip_spikes` and `Recover`."""

import pickle

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import Adam, Recover
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    regression,
    small_model,
    sparse,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.cases import every_optimizer, every_way, make

GRADIENTS = np.random.default_rng(0).normal(size=(6, 2, 4, 4)).astype("float32")


def trained(optimizer, gradients, dtype="float32", **how):
    weights = [weight(np.ones((4, 4)), dtype, name) for name in "ab"]
    step = stepper(optimizer, weights, **({"compiled": False} | how))
    for batch in gradients:
        step([tensor(each, dtype) for each in batch])
    return weights


def spoiled(positions, value=np.nan):
    bad = np.ones((2, 4, 4), "float32")
    bad[1, 2, 3] = value
    return np.insert(GRADIENTS, positions, bad, 0)


def assert_skips(name, bad, dtype="float32", how={}, **options):  # noqa: B006
    schedule = keras_optim.schedules.inverse_time_decay(0.1, 1)
    guarded, clean = (make(name, schedule, **options) for _ in range(2))
    ends = trained(guarded, bad, dtype, **how), trained(clean, GRADIENTS, dtype, **how)
    for one, other in zip(*ends, strict=True):
        assert_array_equal(array(one), array(other))
        for slot, expected in zip(
            guarded.slots(one).values(), clean.slots(other).values(), strict=True
        ):
            assert_array_equal(array(slot), array(expected))
    assert int(guarded.iterations) == int(clean.iterations) > 0
    assert clean.skipped_updates == 0
    return guarded


@every_optimizer
def test_a_skipped_update_changes_nothing(name):
    guarded = assert_skips(name, spoiled([0, 3]), skip_nonfinite=True, weight_decay=0.1)
    assert guarded.skipped_updates == pickle.loads(pickle.dumps(guarded)).skipped_updates == 2


@pytest.mark.triton
@every_way
def test_nor_with_compact_state_halves_and_averages(way):
    options = {"state_dtype": "int8", "use_ema": True, "global_clipnorm": 1.0, **way}
    assert_skips(
        "lookahead+adamw", spoiled([2], np.inf), "bfloat16", skip_nonfinite=True, **options
    )


@pytest.mark.parametrize("xla", [False, True])
def test_a_compiled_step_drops_all_micro_batches_of_the_update(xla):
    how = {"compiled": True, "xla": xla and BACKEND != "torch"}
    options = {"gradient_accumulation_steps": 2, "skip_nonfinite": True}
    bad = np.insert(spoiled([2]), 3, 1.0, 0)
    assert assert_skips("nadam", bad, how=how, **options).skipped_updates == 1


def test_the_guard_alone_changes_no_result():
    plain, guarded = (trained(Adam(0.1, skip_spikes=k), GRADIENTS) for k in (None, 10))
    assert_allclose(list(map(array, guarded)), list(map(array, plain)), rtol=1e-6)


def test_a_huge_gradient_is_finite():
    optimizer = keras_optim.SGD(1e-30, skip_nonfinite=True)
    assert array(trained(optimizer, np.full((1, 2, 4, 4), 5e29))[0]) == pytest.approx(0.5)


def test_a_sparse_gradient_is_skipped_too():
    optimizer, table = keras_optim.Adagrad(0.1, skip_nonfinite=True), weight(np.ones((3, 2)))
    for value in (np.nan, 1.0):
        optimizer.apply([sparse([0, 2], [[1, 1], [value, 1]], (3, 2))], [table])
    assert_allclose(array(table), [[0.9] * 2, [1] * 2, [0.9] * 2], rtol=1e-6)


def test_spikes_are_skipped_but_a_lasting_change_is_accepted():
    assert assert_skips("adam", spoiled([3, 5], 1e3), skip_spikes=10).skipped_updates == 2
    optimizer = Adam(skip_spikes=10)
    trained(optimizer, np.concatenate([GRADIENTS, *[1e3 * GRADIENTS] * 3]))
    assert (optimizer.skipped_updates, int(optimizer.iterations)) == (8, 16)


def test_loss_scaling_still_lowers_its_scale():
    optimizer = keras.optimizers.LossScaleOptimizer(inner := Adam(0.1, skip_spikes=10), 4.0)
    bad = spoiled([2], np.inf)
    bad[:2], bad[3:] = 4 * bad[:2], 2 * bad[3:]
    actual, expected = (
        trained(optimizer, bad, compiled=BACKEND == "jax"),
        trained(Adam(0.1), GRADIENTS),
    )
    assert_allclose(array(actual[0]), array(expected[0]), rtol=1e-5)
    assert (array(optimizer.dynamic_scale), inner.skipped_updates) == (2, 0)


def fitted(model, changes, batches=24, epochs=1, **arguments):
    """`changes` has a factor for the inputs of some batches, counted from 1."""
    x, y = regression(4 * batches)
    for batch, factor in changes.items():
        x[4 * batch - 4 : 4 * batch] *= factor
    callbacks = [recover := Recover(**arguments), keras.callbacks.TerminateOnNaN()]
    return model.fit(x, y, 4, epochs, 0, callbacks, shuffle=False).history, recover


def normalised(optimizer):
    first, last = small_model().layers
    model = keras.Sequential([keras.Input((4,)), first, keras.layers.BatchNormalization(), last])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.oldest
@pytest.mark.parametrize("library", [keras_optim, keras.optimizers], ids=["ours", "stock"])
def test_recover_equals_a_fit_without_the_batches_since_the_copy(library):
    """Copies are taken after batches 4 and 12, and each is trusted three batches later."""
    model, expected = (normalised(library.Adam(0.05)) for _ in range(2))
    history, recover = fitted(model, {17: np.nan})
    x, y = (np.delete(each, slice(48, 68), 0) for each in regression(96))
    clean = expected.fit(x, y, 4, verbose=0, shuffle=False).history
    assert_same_weights(model, expected)
    assert history == clean
    assert recover.events == [
        "At batch 17 the loss became nan. Training goes on from the copy after batch 12, "
        "which undoes 5 batches."
    ]


def linear(optimizer, loss="mse"):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(optimizer, loss)
    return model


def test_recover_leaves_a_healthy_fit_alone():
    model, expected = (small_model(Adam(0.05)) for _ in range(2))
    assert not fitted(model, {}, epochs=3)[1].events
    expected.fit(*regression(96), 4, 3, 0, shuffle=False)
    assert_same_weights(model, expected)


def test_a_bad_batch_in_every_epoch_neither_lowers_the_rate_nor_stops_the_fit():
    model = linear(keras_optim.SGD(0.05))
    history, recover = fitted(model, {20: 1e4}, epochs=8)
    assert (len(recover.events), recover.stop_reason) == (8, None)
    assert array(model.optimizer.learning_rate) == pytest.approx(0.05)
    assert history["loss"][-1] < 1e-3


@pytest.mark.parametrize(
    "rate", [5.0, keras_optim.schedules.linear_warmup(5.0, 2)], ids=["number", "schedule"]
)
def test_a_rate_that_is_too_high_is_lowered(rate):
    history, recover = fitted(model := linear(keras_optim.SGD(rate)), {}, epochs=4)
    assert "times the rate" not in recover.events[0]
    assert "at 0.3 times the rate" in recover.events[1]
    assert array(model.optimizer.learning_rate) < 0.5
    assert history["loss"][-1] < 1e-3


def test_it_gives_up_at_the_good_copy_and_says_why():
    model, expected = (linear(Adam(0.05)) for _ in range(2))
    _, recover = fitted(model, dict.fromkeys(range(9, 25), np.nan), tries=2)
    expected.fit(*(each[:16] for each in regression(96)), 4, verbose=0, shuffle=False)
    assert_same_weights(model, expected)
    assert "3 times in a row" in recover.stop_reason


def test_weights_that_break_in_the_last_batch_under_a_finite_loss():
    """The root's gradient at 0 is not finite."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(Adam(0.01), lambda _, out: keras.ops.sqrt(out * out))
    _, recover = fitted(model, {24: 0.0})
    assert "is no longer finite" in recover.events[0]
    assert np.isfinite(model.get_weights()[0]).all()
