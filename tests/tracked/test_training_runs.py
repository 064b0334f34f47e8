"""A study's runs equal those of a fresh `compile` and `fit`."""

import uuid

import keras
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim import studies
from keras_optim.problems import digits_vae
from keras_optim.studies.plan import data
from keras_optim.studies.plan.design import Trial
from keras_optim.tracking import MLflowLogger
from tests.helpers import BACKEND, regression
from tests.tracked.support import QUIET, history, linear_problem, stored_runs


class InStudyOrder(keras.utils.PyDataset):
    def __init__(self, problem, seed, epochs):
        super().__init__()
        rows, self.train = data.row_count(problem.train), problem.train
        cuts = (data.cut(data.shuffled(rows, seed, e), problem.batch_size) for e in range(epochs))
        self.batches = [batch for matrices in cuts for matrix in matrices for batch in matrix]

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return data.map_arrays(lambda array: array[self.batches[index]], self.train)


def assert_equals_plain_fit(store, result, problem, trial, optimizer):
    keras.utils.set_random_seed(trial.seed)
    model = problem.build_model()
    model.compile(optimizer, problem.loss, metrics=problem.metrics)
    logger = MLflowLogger(experiment="plain fits")
    model.fit(
        InStudyOrder(problem, trial.seed, result.design.epochs),
        epochs=result.design.epochs,
        steps_per_epoch=problem.steps_per_epoch,
        validation_data=problem.validation,
        validation_batch_size=problem.batch_size,
        callbacks=[logger],
        shuffle=False,
        verbose=0,
    )
    keys = ["loss", "epoch_loss", "val_loss", "update_norm", "learning_rate"]
    for key in keys + [f"val_{name}" for name in problem.metrics or ()]:
        expected, actual = history(store, logger.run_id, key), result.history(trial, key)
        assert list(actual.index) == list(expected), key
        assert_allclose(actual, list(expected.values()), rtol=1e-4, err_msg=key)


def test_the_vae_after_other_runs_have_used_its_compiled_step(store):
    problem = digits_vae()
    result = studies.ablate(problem, learning_rates=3e-3, beta_2=0.99, seeds=2, epochs=1, **QUIET)
    optimizer = keras_optim.Adam(3e-3, beta_2=0.99, bias_correction=False)
    assert_equals_plain_fit(store, result, problem, Trial("none", 3e-3, 1), optimizer)
    first_losses = {
        seed: {result.history(Trial(arm, 3e-3, seed), "loss")[1] for arm in result.grids}
        for seed in (0, 1)
    }
    assert len(first_losses[0]) == len(first_losses[1]) == 1
    assert first_losses[0] != first_losses[1]


class Doubling(keras.Model):
    """A `train_step` of its own, which trains on twice the targets."""

    def train_step(self, *arguments):
        *state, (x, y) = arguments
        return super().train_step(*state, (x, 2 * y))


def two_inputs():
    left, right = keras.Input((1,), name="left"), keras.Input((3,), name="right")
    hidden = keras.layers.Dense(5, use_bias=False)(keras.layers.Concatenate()([left, right]))
    # On PyTorch, unseeded dropout shares its generator with the data loader of `fit`.
    dropout = keras.layers.Dropout(0.3, seed=5 if BACKEND == "torch" else None)
    hidden = dropout(keras.layers.BatchNormalization()(hidden))
    return Doubling({"left": left, "right": right}, keras.layers.Dense(1)(hidden))


def test_a_demanding_model_with_stock_and_scheduled_optimizers(store):
    x, y = regression(30)
    pair = ({"left": x[:, :1], "right": x[:, 1:]}, y)
    problem = linear_problem(
        build_model=two_inputs, train=pair, validation=pair, metrics=["mae"], epochs=2
    )

    def ours(rate):
        schedule = keras_optim.schedules.inverse_time_decay(rate, 0.5)
        return keras_optim.Nesterov(schedule, gradient_accumulation_steps=2, weight_decay=0.1)

    arms = {"stock": keras.optimizers.RMSprop(rho=0.5), "ours": ours(7.0)}
    result = studies.compare(arms, problem, learning_rates=0.01, seeds=2, **QUIET)
    for arm, optimizer in [("stock", keras.optimizers.RMSprop(0.01, 0.5)), ("ours", ours(0.01))]:
        assert_equals_plain_fit(store, result, problem, Trial(arm, 0.01, 1), optimizer)


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("middle", "is_replayed"),
    [
        (lambda: [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)], True),
        (lambda: [keras.layers.BatchNormalization(), keras.layers.GaussianNoise(0.3)], True),
        (lambda: [keras.layers.Dropout(0.3, seed=1), keras.layers.Dropout(0.2)], True),
        (lambda: [keras.layers.Lambda(lambda x: x * (1 + np.random.rand()))], False),
        (lambda: [keras.layers.Dense(3, lambda x: x * (1 + np.random.rand()))], False),
    ],
    ids=[
        "Keras alone",
        "seeded noise",
        "two generators",
        "a layer in Python",
        "an activation in Python",
    ],
)
def test_a_replayed_step_gives_the_same_bits(store, monkeypatch, middle, is_replayed):
    from keras_optim.interop import torch_replay

    def build():
        hidden = [keras.layers.Dense(5, kernel_regularizer="l2"), *middle()]
        return keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])

    def curves(record_after):
        monkeypatch.setattr(torch_replay, "RECORD_AFTER", record_after)
        problem = linear_problem(build_model=build, metrics=["mae"], batch_size=12)
        arms = [keras_optim.Adam(clipnorm=1.0), keras.optimizers.SGD(momentum=0.5)]
        options = {"learning_rates": 0.01, "seeds": 2, "experiment": f"{uuid.uuid4()}", **QUIET}
        result = studies.compare(arms, problem, **options)
        keys = ("loss", "val_loss", "val_mae", "update_norm")
        return pd.concat([result.curves(arm, key) for arm in result.arms for key in keys])

    made, record = [], torch_replay.Replay._record
    monkeypatch.setattr(
        torch_replay.Replay, "_record", lambda *a: made.append(record(*a)) or made[-1]
    )
    pd.testing.assert_frame_equal(curves(record_after=0), curves(record_after=2), check_exact=True)
    assert (len(made) > 0 and None not in made) == is_replayed


@pytest.mark.backend("tensorflow", "torch")
def test_noise_from_outside_the_model_is_shared_by_all_arms(store):
    class Noisy(keras.layers.Layer):
        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x))

    problem = linear_problem(
        build_model=lambda: keras.Sequential([keras.Input((4,)), Noisy(), keras.layers.Dense(1)])
    )
    result = studies.compare(
        {"a": "sgd", "b": "sgd"}, problem, learning_rates=0.1, seeds=1, **QUIET
    )
    assert result.losses["a"] == result.losses["b"]


def test_a_moving_average_of_the_weights_is_what_gets_scored(store):
    problem, arms = linear_problem(), ["sgd", "sgd:use_ema=true,ema_momentum=0.9"]
    result = studies.compare(arms, problem, learning_rates=0.05, seeds=1, **QUIET)
    model = problem.new_model(0)
    model.compile(keras_optim.SGD(0.05, use_ema=True, ema_momentum=0.9), "mse")
    model.fit(InStudyOrder(problem, 0, 3), shuffle=False, verbose=0)
    assert result.losses[arms[1]] == pytest.approx(
        model.evaluate(*problem.validation, verbose=0), 1e-5
    )


def grouped(rate=1.0):
    optimizer = keras_optim.Adam(rate, weight_decay=0.1, state_dtype="bfloat16")
    optimizer.add_group(var_names="bias", rate_multiplier=5, weight_decay=0)
    return optimizer


@pytest.mark.parametrize("renews", [False, True])
def test_every_validation_is_of_the_average_and_every_run_starts_afresh(store, renews):
    x, _ = regression()

    def build():
        dense = keras.layers.Dense(3, use_bias=False)
        return keras.Sequential(
            [keras.Input((4,)), dense, keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        )

    makers = {"free": keras_optim.ScheduleFreeAdamW}
    if not renews:
        makers["prodigy"] = lambda rate=1.0: keras_optim.Prodigy(
            rate, initial_distance=0.1, use_ema=True
        )
    callbacks = (lambda: [keras_optim.AveragedWeights(x)]) if renews else None
    problem = linear_problem(build_model=build, callbacks=callbacks)
    arms = {name: make() for name, make in makers.items()} | {
        "twin": keras_optim.ScheduleFreeAdamW()
    }
    result = studies.compare(arms, problem, learning_rates=0.05, seeds=2, **QUIET)
    for name, make in makers.items():
        model = problem.new_model(1)
        model.compile(make(0.05), "mse")
        options = {"epochs": 3, "steps_per_epoch": 4, "shuffle": False, "verbose": 0}
        averaged = [keras_optim.AveragedWeights(x if renews else None)]
        fit = model.fit(
            InStudyOrder(problem, 1, 3),
            validation_data=problem.validation,
            callbacks=averaged,
            **options,
        )
        assert_allclose(result.curves(name)[1], fit.history["val_loss"], rtol=1e-4)
        assert result.losses[name][0, 1] == pytest.approx(fit.history["val_loss"][-1], 1e-4)


def test_groups_and_an_arms_own_rate(store):
    problem, options = linear_problem(), {"tune": {"grouped": {"lr": 0.02}}, "seeds": 1}
    result = studies.compare(
        {"sgd": "sgd", "grouped": grouped()}, problem, learning_rates=0.1, **options, **QUIET
    )
    assert result.grids == {"sgd": [0.1], "grouped": [0.02]}
    exec(result.code("grouped"), namespace := {"keras_optim": keras_optim})
    for optimizer in (grouped(0.02), namespace["optimizer"]):
        assert_equals_plain_fit(store, result, problem, Trial("grouped", 0.02, 0), optimizer)


@pytest.mark.backend("tensorflow")
@pytest.mark.filterwarnings("ignore:The structure of `inputs`")
def test_a_model_with_no_call_and_no_targets(store):
    tf = pytest.importorskip("tensorflow")

    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
            self.tracker = keras.metrics.Mean(name="total")

        def test_step(self, batch):
            return {"loss": self.tracker(tf.reduce_mean((self.inner(batch) - batch) ** 2))}

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.inner(batch) - batch) ** 2)
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": self.tracker(loss)}

    x, _ = regression()
    problem = linear_problem(build_model=Autoencoder, loss=None, train=(x,), validation=(x,))
    result = studies.compare(["sgd", "adam"], problem, learning_rates=0.05, seeds=1, **QUIET)
    assert_equals_plain_fit(store, result, problem, Trial("adam", 0.05, 0), keras_optim.Adam(0.05))


@pytest.mark.oldest
def test_callbacks_and_weights_act_as_in_fit(store):
    x, y = regression(48)
    labels = (y > 0).astype("float32")
    seen = []

    def callbacks():
        seen.append(lines := [])
        return [
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
            keras.callbacks.EarlyStopping(
                "val_loss", min_delta=10, patience=3, restore_best_weights=True
            ),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: lines.append(dict(logs))),
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda _, logs: lines.append(dict(logs))
            ),
        ]

    compiled = {
        "loss": keras.losses.BinaryCrossentropy(from_logits=True),
        "loss_weights": [2.0],
        "metrics": [keras.metrics.AUC(from_logits=True, name="auc")],
        "weighted_metrics": ["mae"],
    }
    data_ = {"train": (x[:32], labels[:32]), "validation": (x[32:], labels[32:])}
    problem = linear_problem(
        **compiled, **data_, class_weight={1: 3}, callbacks=callbacks, epochs=9
    )
    result = studies.compare(["sgd", "adam"], problem, learning_rates=0.1, seeds=1, **QUIET)

    model = problem.new_model(0)
    compiled["metrics"][0].reset_state()
    model.compile(keras_optim.Adam(0.1), **compiled)
    model.fit(
        InStudyOrder(problem, 0, 9),
        epochs=9,
        steps_per_epoch=4,
        validation_data=problem.validation,
        class_weight={1: 3},
        callbacks=callbacks(),
        shuffle=False,
        verbose=0,
    )
    ours, expected = map(pd.DataFrame, seen[-2:])
    assert len(expected) == 4 * 5
    pd.testing.assert_frame_equal(ours, expected.astype(float), check_like=True, rtol=1e-4)
    restored = model.evaluate(*problem.validation, verbose=0, return_dict=True)
    assert result.table.loc["adam", "val_loss"] == pytest.approx(restored["loss"], 1e-5)


def test_the_best_epoch_is_judged_on_the_test_data(store):
    x, y = regression(64)
    problem = linear_problem(validation=(x[32:48], 0.4 * y[32:48]), test=(x[48:], y[48:]), epochs=8)
    result = studies.compare(
        ["sgd", "adam"], problem, learning_rates=0.03, seeds=1, at="best", **QUIET
    )
    best = result.curves("sgd")[0].to_numpy().argmin()
    assert 0 < best < 7
    model = problem.new_model(0)
    model.compile(keras_optim.SGD(0.03), "mse")
    model.fit(InStudyOrder(problem, 0, best + 1), shuffle=False, verbose=0)
    expected = [model.evaluate(*each, verbose=0) for each in (problem.validation, (x[48:], y[48:]))]
    table = result.table
    assert list(table.loc["sgd", ["val_loss", "test_loss"]]) == pytest.approx(expected, 1e-5)
    assert table["difference"].iloc[1] == pytest.approx(table["test_loss"].diff().iloc[1])


def test_divergence_stops_a_run_and_never_ranks_as_best(store):
    rates = [0.01, 0.1, 1e3]
    result = studies.compare(
        ["sgd", "momentum"], linear_problem(), learning_rates=rates, seeds=1, **QUIET
    )
    assert list(result.table["diverged"]) == [1, 1]
    assert result.table["best_rate"].max() < 1e3
    assert len(result.history(Trial("sgd", 1e3, 0), "loss")) <= 4
    tagged = {
        run.info.run_name for run in stored_runs(store) if run.data.tags["diverged"] == "true"
    }
    assert tagged == {"diverged: sgd 1000 s0", "diverged: momentum 1000 s0"}
    assert "one seed" in result.verdict
