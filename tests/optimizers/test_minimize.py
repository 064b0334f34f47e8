"""`minimize`, against closed forms and SciPy's own solvers."""

import keras
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

from keras_optim import minimize
from tests.helpers import array, regression, small_model, x64

X, Y = regression(30)
Y = Y + np.random.default_rng(1).normal(0, 0.5, Y.shape).astype("float32")
ROW_WEIGHTS = np.linspace(0.1, 3, 30, dtype="float32")


def line(loss="mse", **arguments):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", **arguments)
    model = keras.Sequential([layer])
    model.compile(loss=loss)
    return model


def ridge(weights, penalty):
    x, y = X.astype("float64"), Y.astype("float64")
    return np.linalg.solve(x.T * weights @ x + penalty * np.eye(4), x.T * weights @ y)


@pytest.mark.oldest
@pytest.mark.parametrize("batch_size", [None, 7, 1])
@pytest.mark.parametrize(
    ("reduction", "divisor"),
    [("sum_over_batch_size", 30), ("sum", 1), ("mean_with_sample_weight", ROW_WEIGHTS.sum())],
)
def test_weighted_ridge_regression_in_any_batches(reduction, divisor, batch_size):
    loss = keras.losses.MeanSquaredError(reduction=reduction)
    model = line(loss, kernel_regularizer=keras.regularizers.L2(0.3))
    history = minimize(model, X, Y, sample_weight=ROW_WEIGHTS, batch_size=batch_size, verbose=0)
    assert_allclose(array(model.weights[0]), ridge(ROW_WEIGHTS / divisor, 0.3), atol=3e-3)
    expected = model.evaluate(X, Y, 30, 0, sample_weight=ROW_WEIGHTS)
    assert history.history["loss"][-1] == pytest.approx(expected, rel=1e-5)
    assert "converged" in history.stop_reason


def test_float64_goes_further():
    keras.config.set_floatx("float64")
    try:
        with x64():
            model = line(keras.losses.MeanSquaredError(dtype="float64"), dtype="float64")
            minimize(model, X.astype("float64"), Y.astype("float64"), verbose=0)
            assert_allclose(array(model.weights[0]), ridge(1.0, 0.0), atol=1e-7)
    finally:
        keras.config.set_floatx("float32")


def test_non_negative_weights_are_a_bound():
    model = line(kernel_constraint=keras.constraints.NonNeg())
    minimize(model, X, Y, verbose=0)
    assert_allclose(array(model.weights[0])[:, 0], scipy.optimize.nnls(X, Y[:, 0])[0], atol=2e-3)


def test_frozen_weights_stay_and_history_is_as_fits(capsys):
    model = small_model(keras.optimizers.SGD(), metrics=["mae"])
    model.layers[0].trainable, before = False, model.get_weights()
    history = minimize(model, X, Y, max_iterations=3, validation_data=(X[:9], Y[:9]), batch_size=20)
    assert_array_equal(model.get_weights()[0], before[0])
    assert history.epoch == [0, 1, 2]
    last = {name: values[-1] for name, values in history.history.items()}
    trained, held_out = (model.evaluate(X[:n], Y[:n], verbose=0) for n in (30, 9))
    assert last == pytest.approx(
        dict(zip(("loss", "mae", "val_loss", "val_mae"), trained + held_out, strict=True)), rel=1e-5
    )
    assert "`max_iterations=3`" in history.stop_reason
    assert "Epoch 3/3" in capsys.readouterr().out


def test_a_callback_stops_it_and_may_restore_weights():
    model, seen = small_model(keras.optimizers.SGD()), []
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    history = minimize(model, X, Y, callbacks=[keep, stop], verbose=0)
    assert history.stop_reason == "A callback stopped it after 3 iterations."
    assert_array_equal(model.get_weights()[0], seen[0][0])


def test_ctrl_c_leaves_the_best_point():
    def interrupt(epoch, logs):
        if epoch == 4:
            model.set_weights([0 * each for each in model.get_weights()])
            raise KeyboardInterrupt

    model, history = small_model(keras.optimizers.SGD()), keras.callbacks.History()
    callbacks = [history, keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        minimize(model, X, Y, callbacks=callbacks, verbose=0)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(history.history["loss"][-1], rel=1e-5)
    assert "interrupted" in history.stop_reason


def test_it_steps_back_from_a_nan():
    """The loss `−√(0.5 − w) − w` is least at 0.25. The first step goes to 1, where it is NaN."""
    model = line(lambda _, out: -keras.ops.sqrt(0.5 - out) - out)
    minimize(model, np.ones((2, 1)), np.ones((2, 1)), verbose=0)
    assert array(model.weights[0]).item() == pytest.approx(0.25, abs=2e-3)


def test_a_nan_at_the_start_changes_nothing():
    model = line()
    history = minimize(model, X * np.nan, Y, verbose=0)
    assert "not finite at the starting weights" in history.stop_reason
    assert not array(model.weights[0]).any()


class Adds(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.seed = function, keras.random.SeedGenerator(0)

    def call(self, x):
        self.add_loss(self.function(x, self.seed))
        return x


def with_layer(layer):
    model = keras.Sequential([keras.Input((4,)), line().layers[0], layer])
    model.compile(loss="mse")
    return model


def test_added_losses_count():
    model = with_layer(Adds(lambda x, _: keras.ops.mean(x * x)))
    minimize(model, X, Y, batch_size=8, verbose=0)
    assert_allclose(array(model.weights[0]), ridge(1.0, 0.0) / 2, atol=2e-3)


def test_dropout_is_off_and_says_so():
    model = with_layer(keras.layers.Dropout(0.5))
    with pytest.warns(UserWarning, match="dropout and noise are off"):
        minimize(model, X, Y, verbose=0)
    assert_allclose(array(model.weights[0]), ridge(1.0, 0.0), atol=2e-3)


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def own_step():
    model = OwnStep([keras.layers.Dense(1)])
    model.compile(loss="mse")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (small_model, "Compile the model first"),
        (lambda: line(kernel_constraint=keras.constraints.MaxNorm()), "kernel.*only `NonNeg`"),
        (lambda: line(trainable=False), "no trainable weights"),
        (lambda: line(dtype="bfloat16"), "needs float32 or float64"),
        (own_step, "own `train_step`"),
        (lambda: with_layer(Adds(lambda _, seed: keras.random.normal((), seed=seed))), "noise"),
        (lambda: with_layer(Adds(lambda x, _: keras.ops.sum(x + 1) ** 2)), "`batch_size`"),
    ],
)
def test_what_has_no_fixed_objective_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        minimize(make(), X, Y, batch_size=10, verbose=0)


@pytest.mark.once
def test_data_without_an_end_is_refused():
    with pytest.raises(ValueError, match="no known length"):
        minimize(line(), ((X, Y) for _ in iter(int, 1)))
