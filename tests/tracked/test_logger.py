"""What the logger writes, against values computed by hand."""

import keras
import mlflow
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.tracking import MLflowLogger
from tests.helpers import BACKEND, array, fit, regression, run_python, small_model
from tests.optimizers.test_devices import TWO_TENSORFLOW_DEVICES, run_two_ranks
from tests.tracked.support import history, on_batch, stored_runs, wait_until


class Logged:
    def __init__(self, store, model, *callbacks, data=None, **arguments):
        logger = MLflowLogger()
        callbacks = [*callbacks, logger]
        if data is None:
            self.history = fit(model, callbacks=callbacks, **arguments).history
        else:
            self.history = model.fit(data, callbacks=callbacks, verbose=0, **arguments).history
        self.store, self.run = store, store.client.get_run(logger.run_id)

    def __getitem__(self, key):
        return history(self.store, self.run.info.run_id, key)


def batch_losses(rows, size):
    """Of the untrained model, which a rate of 0 keeps."""
    x, y = regression(rows)
    errors = (array(small_model()(x)) - y) ** 2
    return [errors[start : start + size].mean() for start in range(0, rows, size)]


@pytest.mark.oldest
def test_each_batchs_own_loss_and_the_epochs_metrics(store):
    model = small_model(keras_optim.Adam(0.0, bias_correction=False), metrics=["mae"])
    logged = Logged(store, model, epochs=2, rows=30, validation_data=regression())
    assert list(logged["loss"]) == list(range(1, 9))
    assert_allclose(list(logged["loss"].values()), batch_losses(30, 8) * 2, rtol=1e-5)
    for key, name in [("epoch_loss", "loss"), ("val_loss", "val_loss"), ("mae", "mae")]:
        assert logged[key] == dict(zip((4, 8), logged.history[name], strict=True))
    assert logged["learning_rate"] == {1: 0, 8: 0}
    params, tags = logged.run.data.params, logged.run.data.tags
    assert (params["optimizer"], params["bias_correction"], params["beta_1"]) == (
        "Adam",
        "none",
        "0.9",
    )
    assert (tags["backend"], tags["keras_version"]) == (BACKEND, keras.__version__)
    assert logged.run.info.status == "FINISHED"


def test_keras_prints_and_returns_the_same(store, capsys):
    outputs = []
    for callbacks in ([], [MLflowLogger()]):
        result = fit(small_model(keras_optim.Adam(0.1)), 2, verbose=2, callbacks=callbacks)
        printed = [line.partition("/step")[2] for line in capsys.readouterr().out.splitlines()]
        outputs.append((result.history, printed))
    assert outputs[0] == outputs[1]


class Witness(keras.callbacks.Callback):
    """Notes what a callback can see of the loss."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append((logs["loss"], float(self.model.get_metrics_result()["loss"])))


@pytest.mark.parametrize("first", [1e7, np.inf])
def test_small_losses_after_a_huge_one(store, first):
    """They vanish in the float32 total behind Keras' running mean. Two loggers share that."""
    targets = np.array([first, 1, 0.1, 0.2, 0.3], "float32")
    results = []
    for loggers in ([], [MLflowLogger(), logger := MLflowLogger()]):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras_optim.SGD(), lambda y, out: y + 0 * out)
        callbacks = [witness := Witness(), *loggers]
        arguments = {"batch_size": 1, "shuffle": False, "verbose": 0, "callbacks": callbacks}
        result = model.fit(np.ones((5, 1)), targets[:, None], **arguments)
        results.append((result.history, witness.seen))
    assert results[0] == results[1]
    assert list(history(store, logger.run_id, "loss").values())[1:] == pytest.approx(targets[1:])


def test_small_losses_after_a_huge_one_late_in_an_epoch(store):
    """Only the batch whose loss float32 has swallowed may be missing."""
    targets = np.random.default_rng(0).uniform(0.1, 1, 70).astype("float32")
    targets[53] = 1e9
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras_optim.SGD(), lambda y, out: y + 0 * out)
    callbacks = [logger := MLflowLogger()]
    model.fit(np.ones((70, 1)), targets[:, None], 1, shuffle=False, verbose=0, callbacks=callbacks)
    logged = history(store, logger.run_id, "loss")
    assert set(range(1, 71)) - logged.keys() <= ({55} if BACKEND == "jax" else set())
    assert logged == pytest.approx({step: targets[step - 1] for step in logged}, rel=1e-4)


def test_an_evaluation_between_batches_does_not_leak_into_the_loss(store):
    class Evaluate(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                self.model.evaluate(x, y + 10, verbose=0)

    x, y = regression()
    logged = Logged(store, small_model(keras_optim.SGD(0.0)), Evaluate())
    assert_allclose(list(logged["loss"].values()), batch_losses(32, 8), rtol=1e-4)


def weight_path(model):
    """A callback, and the list in which it keeps the weights after each batch."""
    path = [np.concatenate([array(each).ravel() for each in model.weights])]

    class Keep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            path.append(np.concatenate([array(each).ravel() for each in self.model.weights]))

    return Keep(), path


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: keras_optim.Adam(0.05, bias_correction="first", **options),
        lambda **options: keras_optim.Nesterov(0.05, **options),
        lambda **options: keras.optimizers.LossScaleOptimizer(keras_optim.Nadam(0.05, **options)),
        lambda **options: keras.optimizers.Adam(0.05, **options),
    ],
    ids=["adam", "nesterov", "wrapped", "stock"],
)
def test_update_norm_is_the_change_without_decay(store, make):
    model = small_model(make(weight_decay=0.5))
    keep, path = weight_path(model)
    logged = Logged(store, model, keep)
    expected = np.linalg.norm(np.array(path[1:]) - (1 - 0.05 * 0.5) * np.array(path[:-1]), axis=1)
    assert_allclose(list(logged["update_norm"].values()), expected, rtol=1e-4)
    assert logged.run.data.metrics["update_norm_peak"] == pytest.approx(expected.max(), rel=1e-4)


@pytest.mark.parametrize("library", [keras_optim, keras.optimizers], ids=["ours", "stock"])
@pytest.mark.oldest
def test_moments_and_the_correction(store, library):
    """With a rate of 0 and one batch, the corrected moments are the gradient and its square."""
    x, y = regression()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(library.Adam(0.0), "mse")
    logged = Logged(store, model, batch_size=32, epochs=3)
    gradient, t = -2 * x.T @ y / 32, np.arange(1, 4)
    first, second = np.linalg.norm(gradient), np.linalg.norm(gradient**2)
    for key, expected in {
        "first_moment_norm": first * (1 - 0.9**t),
        "second_moment_norm": second * (1 - 0.999**t),
        "corrected_first_moment_norm": [first] * 3,
        "corrected_second_moment_norm": [second] * 3,
        "correction_factor": np.sqrt(1 - 0.999**t) / (1 - 0.9**t),
    }.items():
        assert_allclose(list(logged[key].values()), expected, rtol=3e-5, err_msg=key)


def test_keras_optimizers_are_sampled_and_absent_things_left_out(store):
    logged = Logged(store, small_model(keras.optimizers.SGD()), batch_size=1, rows=100)
    assert list(logged["update_norm"]) == [*range(1, 51), 60, 72, 87]
    assert not [key for key in logged.run.data.metrics if "moment" in key or "correction" in key]


@pytest.mark.parametrize("library", [keras_optim, keras.optimizers], ids=["ours", "stock"])
def test_a_schedule_under_accumulation(store, library):
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 1)
    logged = Logged(store, small_model(library.SGD(schedule, gradient_accumulation_steps=2)))
    # Keras asks its schedule about micro-batches.
    rates = [0.1, 0.05] if library is keras_optim else [0.05, 0.025]
    assert logged["learning_rate"] == pytest.approx(dict(zip((2, 4), rates, strict=True)))
    assert (list(logged["loss"]), list(logged["update_norm"])) == ([1, 2, 3, 4], [2, 4])
    assert logged.run.data.params["learning_rate"].startswith("InverseTimeDecay(")


def test_a_rate_that_a_callback_changes(store):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / 2**epoch)
    logged = Logged(store, small_model(keras_optim.SGD()), halve, epochs=2)
    assert logged["learning_rate"] == {1: 0.1, 4: 0.1, 5: 0.05, 8: 0.05}


@pytest.mark.filterwarnings("ignore:.*(ran out of data|shuffle)")
@pytest.mark.parametrize("known_length", [True, False])
def test_steps_per_execution_logs_one_mean_each(store, known_length):
    x, y = regression(40)
    data = None if known_length else ((x[i : i + 8], y[i : i + 8]) for i in range(0, 40, 8))
    model = small_model(keras_optim.Adam(0.0), steps_per_execution=3)
    fit(model)  # On PyTorch, Keras would use up batches of the generator to build the model.
    logged = Logged(store, model, data=data, **({"rows": 40} if known_length else {}))
    losses = batch_losses(40, 8)
    assert logged["loss"] == pytest.approx(
        {3: np.mean(losses[:3]), 5: np.mean(losses[3:])}, rel=1e-5
    )
    assert list(logged["epoch_loss"]) == [5]


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="new in Keras 3.15")
def test_members_of_a_multi_optimizer_are_told_apart(store):
    members = keras_optim.Adam(0.1, name="main"), keras_optim.SGD(0.2, name="bias")
    mapping = keras.optimizers.OptimizerMap(members[0], {".*bias": members[1]})
    model = small_model(keras.optimizers.MultiOptimizer(mapping))
    keep, path = weight_path(model)
    logged = Logged(store, model, keep)
    assert (logged["learning_rate/0_bias"][1], logged["learning_rate/1_main"][1]) == (0.2, 0.1)
    assert logged["update_norm"][1] == pytest.approx(np.linalg.norm(path[1] - path[0]), rel=1e-4)


@pytest.mark.oldest
def test_a_second_fit_continues_the_users_run(store):
    model = small_model(keras_optim.Adam(0.1))
    with mlflow.start_run():
        Logged(store, model)
        model.optimizer.beta_1 = 0.5
        mlflow.log_param("momentum", "the user's")
        logged = Logged(store, model)
        assert logged.run.info.status == "RUNNING"
        logged = Logged(store, small_model(keras_optim.Momentum()))
    assert list(logged["loss"]) == list(range(1, 13))
    params = logged.run.data.params
    assert (params["fit_3.optimizer"], params["fit_3.momentum"]) == ("Momentum", "0.9")
    assert (params["beta_1"], params["fit_2.beta_1"]) == ("0.9", "0.5")
    assert "fit_2.beta_2" not in params


@pytest.mark.once
def test_odd_metrics_lose_no_other_point(store):
    odd = {"top@1 (%)": 1.0, "top@1 [%]": 2.0, "../up": 3.0, "": 4.0, "x" * 300: 5.0, "text": "no"}
    odd |= {
        "ragged": [[1, 2], [3]],
        "low": -np.inf,
        "unknown": np.nan,
        "by class": np.array([6.0, 7.0]),
    }
    add = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(odd))
    metrics = Logged(store, small_model(keras_optim.SGD()), add).run.data.metrics
    assert {1, 2, 3, 4, 5, 6, 7} <= set(metrics.values())
    assert np.isnan([metrics["low"], metrics["unknown"]]).all()
    assert "epoch_loss" in metrics


def test_a_caught_exception_ends_the_run_as_failed(store):
    logger = MLflowLogger()
    with pytest.raises(ZeroDivisionError):
        fit(small_model(keras_optim.Adam()), callbacks=[logger, on_batch({3: lambda: 1 / 0})])
    wait_until(lambda: store.client.get_run(logger.run_id).info.status == "FAILED")
    assert list(history(store, logger.run_id, "loss")) == [1, 2, 3]


@pytest.mark.backend("tensorflow")
def test_a_train_step_that_reports_the_raw_loss(store):
    class Raw(keras.Sequential):
        def train_step(self, data):
            super().train_step(data)
            return {"loss": keras.ops.mean((self(data[0]) - data[1]) ** 2) + 1}

    model = Raw([keras.Input((4,)), *small_model().layers])
    model.compile(keras_optim.SGD(0.0), "mse")
    losses = list(Logged(store, model)["loss"].values())
    assert_allclose(losses, np.add(batch_losses(32, 8), 1), rtol=1e-5)


@pytest.mark.backend("tensorflow")
def test_under_a_mirrored_strategy(store):
    code = """
    with strategy.scope():
        model = small_model(keras_optim.Adam(0.0))
    fit(model, callbacks=[keras_optim.tracking.MLflowLogger()])
    """
    run_python(TWO_TENSORFLOW_DEVICES + code)
    [run] = stored_runs(store)
    assert_allclose(
        list(history(store, run.info.run_id, "loss").values()), batch_losses(32, 8), 1e-5
    )
    assert list(history(store, run.info.run_id, "first_moment_norm")) == [1, 2, 3, 4]


@pytest.mark.backend("torch")
def test_one_process_writes_under_distributed_training(store):
    run_two_ranks("""
    import keras_optim
    from tests.helpers import fit, small_model
    join()
    fit(small_model(keras_optim.Adam()), callbacks=[keras_optim.tracking.MLflowLogger()])
    torch.distributed.destroy_process_group()
    """)
    [run] = stored_runs(store)
    assert list(history(store, run.info.run_id, "loss")) == [1, 2, 3, 4]
