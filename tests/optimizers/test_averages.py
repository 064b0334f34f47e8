"""`averaged_weights`, its callback, and what `fit` leaves behind."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import AveragedWeights, ScheduleFreeAdamW
from tests.helpers import array, assert_same_weights, fit, regression, small_model, tensor, weight
from tests.optimizers.reference import Reference


def schedule_free():
    return ScheduleFreeAdamW(0.1, warmup_steps=3)


def moving():
    return keras_optim.Adam(0.1, use_ema=True, ema_momentum=0.7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "options"), [("schedulefreeadamw", {}), ("adam", {"use_ema": True}), ("adam", {})]
)
def test_the_context_holds_the_average_and_restores_exactly(name, options, dtype):
    optimizers = [keras_optim.optimizers.BY_NAME[name](0.1, **options) for _ in range(2)]
    variable, undisturbed = weight(np.ones(5), dtype), weight(np.ones(5), dtype)
    reference = Reference(name, options, [np.ones(5)], 0.1)
    for gradient in np.random.default_rng(0).integers(-8, 8, (6, 5)) / 4:
        for optimizer, each in zip(optimizers, (variable, undisturbed), strict=True):
            optimizer.apply([tensor(gradient, dtype)], [each])
        reference.apply([gradient])
        [average] = (
            reference.averages
            if options
            else [getattr(reference.slots[0], "x", reference.weights[0])]
        )
        with optimizers[0].averaged_weights(), optimizers[0].averaged_weights():
            assert_allclose(array(variable), average, atol=1e-5 if dtype == "float32" else 2**-8)
        assert_array_equal(array(variable), array(undisturbed))


def test_an_exception_inside_the_context_restores_too():
    optimizer, variable = schedule_free(), weight()
    for gradient in (1.0, -3.0):
        optimizer.apply([tensor(gradient)], [variable])
    before = array(variable)
    with pytest.raises(KeyError), optimizer.averaged_weights():
        raise KeyError
    assert array(variable) == before


def by_batches(optimizer, epochs):
    """No `fit`, so nothing is ever swapped."""
    model, (x, y) = small_model(optimizer), regression()
    for start in [*range(0, 32, 8)] * epochs:
        model.train_on_batch(x[start : start + 8], y[start : start + 8])
    return model


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.oldest
def test_fit_leaves_the_average_and_every_route_goes_on_exactly(is_wrapped):
    def make():
        return (
            keras.optimizers.LossScaleOptimizer(schedule_free(), 1.0)
            if is_wrapped
            else schedule_free()
        )

    model, resumed, unbroken = (
        small_model(make()),
        small_model(make()),
        by_batches(schedule_free(), 2),
    )
    fit(model)
    model.save("model.keras")
    model.save_weights("model.weights.h5")
    if is_wrapped:
        resumed.optimizer.build(resumed.trainable_weights)
    resumed.load_weights("model.weights.h5")
    routes = [model, resumed, keras.saving.load_model("model.keras")]
    assert_same_weights(routes[2], model)
    with unbroken.optimizer.averaged_weights():
        for each in routes:
            fit(each)
            assert_same_weights(each, unbroken, 1e-6 * is_wrapped)


def test_weights_that_are_set_after_fit_are_the_ones_that_train():
    model = small_model(ScheduleFreeAdamW(0.1))
    fit(model)
    model.set_weights([np.full(each.shape, 5.0) for each in model.weights])
    model.optimizer.resume_training()
    assert all((array(each) == 5).all() for each in model.weights)


@pytest.mark.parametrize("make", [schedule_free, moving])
@pytest.mark.parametrize("validates", [True, False])
def test_the_callback_validates_and_saves_the_average_and_changes_no_step(make, validates):
    model, data = small_model(make()), regression()
    saving = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    arguments = {"validation_data": data} if validates else {}
    history = fit(model, 2, callbacks=[AveragedWeights(), saving], **arguments).history
    first, unbroken, resumed = by_batches(make(), 1), by_batches(make(), 2), small_model(make())
    resumed.load_weights("1.weights.h5")
    with first.optimizer.averaged_weights(), unbroken.optimizer.averaged_weights():
        assert_same_weights(resumed, first)
        assert_same_weights(model, unbroken)
        fit(resumed)
        assert_same_weights(resumed, unbroken)
        if validates:
            assert history["val_loss"][0] == pytest.approx(first.evaluate(*data, 8, verbose=0))


def test_evaluate_with_the_callback_swaps_back():
    model, data = by_batches(schedule_free(), 1), regression()
    plain = model.evaluate(*data, verbose=0)
    with model.optimizer.averaged_weights():
        averaged = model.evaluate(*data, verbose=0)
    assert model.evaluate(*data, verbose=0, callbacks=[AveragedWeights()]) == averaged != plain
    assert model.evaluate(*data, verbose=0) == plain


def test_batch_normalisation_is_renewed_at_the_average():
    def trained(callback):
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Dense(3),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
        model.compile(schedule_free(), "mse")
        fit(model, 2, callbacks=[callback])
        return model

    x, _ = regression()
    model, plain = trained(AveragedWeights(x, batch_size=8)), trained(AveragedWeights())
    dense, normalisation = model.layers[:2]
    batches = (x @ array(dense.kernel) + array(dense.bias)).reshape(4, 8, 3)
    assert_allclose(array(normalisation.moving_mean), batches.mean((0, 1)), atol=1e-5)
    assert_allclose(array(normalisation.moving_variance), batches.var(1).mean(0), rtol=1e-4)
    assert normalisation.momentum == 0.99
    for ours, theirs in zip(model.trainable_weights, plain.trainable_weights, strict=True):
        assert_allclose(array(ours), array(theirs), atol=1e-6)


def test_the_callback_needs_an_average():
    with pytest.raises(ValueError, match="use_ema=True"):
        fit(small_model(keras_optim.Adam()), callbacks=[AveragedWeights()])


@pytest.mark.parametrize("make", [schedule_free, moving])
@pytest.mark.oldest
def test_the_average_is_there_right_after_loading(make):
    saved, loaded = by_batches(make(), 1), small_model(make())
    saved.save_weights("model.weights.h5")
    loaded.load_weights("model.weights.h5")
    with saved.optimizer.averaged_weights(), loaded.optimizer.averaged_weights():
        assert_same_weights(loaded, saved)


def test_fit_swaps_back_after_a_swap_by_hand_and_after_a_sweep():
    model, unbroken = by_batches(schedule_free(), 1), by_batches(schedule_free(), 2)
    model.optimizer.swap_in_average()
    keras_optim.find_learning_rate(model, *regression(), steps=30)
    fit(model)
    with unbroken.optimizer.averaged_weights():
        assert_same_weights(model, unbroken)


def test_one_edited_element_is_kept_and_the_average_starts_from_it():
    optimizer, variable = schedule_free(), weight(np.zeros(50_000))
    for gradient in (1.0, -3.0, 2.0):
        optimizer.apply([tensor(np.full(50_000, gradient))], [variable])
    optimizer.swap_in_average()
    edited = array(variable)
    edited[101] = 7
    variable.assign(tensor(edited))
    optimizer.resume_training()
    with optimizer.averaged_weights():
        assert_array_equal(array(variable), edited)


@pytest.mark.backend("jax")
def test_a_second_swap_compiles_nothing(caplog):
    pytest.importorskip("jax").clear_caches()
    model = by_batches(schedule_free(), 1)
    counts = []
    for _ in range(2):
        with pytest.importorskip("jax").log_compiles(), model.optimizer.averaged_weights():
            pass
        counts.append(caplog.text.count("Compiling"))
    assert counts[0] == counts[1] > 0
