"""Models with their own steps, and hand-written loops."""

import copy
import re

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.tracking import MLflowLogger
from keras_optim.tracking.callback import description
from tests.helpers import BACKEND, array, fit, regression, small_model, tensor
from tests.tracked.support import history, stored_runs


def squared_error(prediction, y):
    return keras.ops.mean(keras.ops.square(prediction - y))


def descend(model, optimizer, x, y):
    """One update as TensorFlow's and PyTorch's users write it, or JAX's inside a `train_step`."""
    weights = model.trainable_weights
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = squared_error(model(x), y)
        gradients = tape.gradient(loss, weights)
    elif BACKEND == "torch":
        import torch

        loss = squared_error(model(x), y)
        gradients = torch.autograd.grad(loss, [each.value for each in weights])
    else:
        loss, gradients = jax_gradients(model, [each.value for each in weights], x, y)
    optimizer.apply(list(gradients), weights)
    return loss


def jax_gradients(model, values, x, y):
    import jax

    return jax.value_and_grad(lambda v: squared_error(model.stateless_call(v, [], x)[0], y))(values)


class Pair(keras.Optimizer):
    """JAX's `fit` carries the state of one optimizer, so a GAN's two travel in it."""

    def __init__(self, critic, maker):
        super().__init__(0.0)
        self.critic, self.maker = critic, maker

    @property
    def variables(self):
        return [*self.critic.variables, *self.maker.variables]


class TwoPlayers(keras.Model):
    """Trains as a GAN does: two networks, two optimizers, a tracked loss and a raw one."""

    def __init__(self, critic, maker):
        super().__init__()
        self.first, self.second = small_model(), small_model()
        self.tracker = keras.metrics.Mean(name="d_loss")
        self.built = True
        if BACKEND == "jax":
            critic.build(self.first.trainable_weights)
            maker.build(self.second.trainable_weights)
        self.compile(Pair(critic, maker) if BACKEND == "jax" else "rmsprop")
        self.critic, self.maker = critic, maker

    def call(self, x):
        return self.first(x)

    def play(self, data):
        self.tracker.update_state(descend(self.first, self.critic, *data))
        return {"d_loss": self.tracker.result(), "g_loss": descend(self.second, self.maker, *data)}

    def train_step(self, *arguments):
        if BACKEND != "jax":
            return self.play(*arguments)
        state, data = arguments
        groups = [self.trainable_variables, self.non_trainable_variables]
        groups += [self.optimizer.variables, self.metrics_variables]
        pairs = list(zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True))
        with keras.StatelessScope(pairs):
            return self.play(data), tuple([each.value for each in group] for group in groups)


def curves(store, run_id, suffix=""):
    keys = [key for key in store.client.get_run(run_id).data.metrics if key.endswith(suffix)]
    # Keras numbers its layers anew in each model.
    layers = sorted(
        {n for key in keys for n in re.findall(r"dense\w*", key)}, key=lambda n: (len(n), n)
    )
    return {
        re.sub(
            r"dense\w*", lambda found: str(layers.index(found[0])), key.removesuffix(suffix)
        ): history(store, run_id, key)
        for key in keys
    }


def curves_of_fit(store, optimizer, **arguments):
    fit(small_model(optimizer), callbacks=[logger := MLflowLogger()], **arguments)
    return curves(store, logger.run_id)


def assert_same_curves(actual, expected, keys):
    for key in keys:
        assert actual[key] == pytest.approx(expected[key], rel=2e-4), key


def batches(rows=32, size=8):
    x, y = regression(rows)
    return [(tensor(x[i : i + size]), tensor(y[i : i + size])) for i in range(0, rows, size)]


def test_each_player_of_a_gan_gets_the_curves_that_it_would_get_alone(store):
    makers = {"critic": lambda: keras_optim.Adam(0.1), "maker": lambda: keras_optim.Nesterov(0.02)}
    model = TwoPlayers(*(make() for make in makers.values()))
    result = fit(model, 2, callbacks=[logger := MLflowLogger()])
    for (name, make), loss in zip(makers.items(), ("d_loss", "g_loss"), strict=True):
        alone = curves_of_fit(store, make(), epochs=2)
        logged = curves(store, logger.run_id, f"/{name}")
        assert logged.keys() == alone.keys() - {"loss", "epoch_loss", "update_norm_peak"}
        assert_same_curves(logged, alone, logged)
        assert history(store, logger.run_id, loss) == pytest.approx(alone["loss"], rel=2e-4)
    by_epoch = history(store, logger.run_id, "epoch_d_loss")
    assert by_epoch == dict(zip((4, 8), result.history["d_loss"], strict=True))
    params = store.client.get_run(logger.run_id).data.params
    assert (params["optimizer/critic"], params["learning_rate/maker"]) == ("Adam", "0.02")
    assert "optimizer" not in params


@pytest.mark.backend("tensorflow", "torch")
def test_only_the_optimizers_that_train_are_named(store):
    class Distiller(keras.Model):
        def train_step(self, data):
            return {"loss": descend(self.student, self.own, *data)}

        def call(self, x):
            return self.student(x)

    model = Distiller()
    model.student, model.teacher = small_model(), small_model(keras_optim.SGD())
    model.own = keras_optim.Adam(3e-4)
    model.compile()
    fit(model, callbacks=[logger := MLflowLogger()])
    data = store.client.get_run(logger.run_id).data
    assert (data.params["optimizer"], data.metrics["learning_rate"]) == ("Adam", 3e-4)
    assert not [key for key in (*data.params, *data.metrics) if "/" in key and "dense" not in key]


def test_a_loss_that_compute_loss_tracks_is_logged_for_each_batch(store):
    class Tracked(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            self.part.update_state(keras.ops.mean(y))
            return squared_error(y_pred, y)

    model = Tracked([keras.Input((4,)), keras.layers.Dense(1)])
    model.part = keras.metrics.Mean(name="kl_loss")
    model.compile(keras_optim.SGD())
    fit(model, callbacks=[logger := MLflowLogger()])
    expected = [array(y).mean() for _, y in batches()]
    assert_allclose(list(history(store, logger.run_id, "kl_loss").values()), expected, rtol=1e-4)


OPTIMIZERS = pytest.mark.parametrize(
    "make",
    [lambda: keras_optim.Adam(0.01), lambda: keras.optimizers.SGD(0.01, 0.9)],
    ids=["ours", "stock"],
)


@OPTIMIZERS
def test_a_hand_written_loop_gets_the_curves_of_fit(store, make):
    model, optimizer, logger = small_model(), make(), MLflowLogger()
    with logger.track(optimizer, model) as loop:
        for x, y in batches():
            loop.step(loss=descend(model, optimizer, x, y))
        loop.epoch(val_loss=0.5)
    logged, expected = curves(store, logger.run_id), curves_of_fit(store, make())
    assert_same_curves(logged, expected, expected.keys() - {"epoch_loss"})
    assert logged["val_loss"] == {4: 0.5}
    run = store.client.get_run(logger.run_id)
    assert (run.info.status, run.data.params["learning_rate"]) == ("FINISHED", "0.01")


@pytest.mark.backend("jax")
@OPTIMIZERS
def test_a_stateless_loop_that_donates_its_state_gets_them_too(store, make):
    import jax

    model, optimizer, logger = small_model(), make(), MLflowLogger()
    optimizer.build(model.trainable_weights)

    def train(state, x, y):
        loss, gradients = jax_gradients(model, state[0], x, y)
        return loss, optimizer.stateless_apply(state[1], gradients, state[0])

    train = jax.jit(train, donate_argnums=0)
    state = [v.value for v in model.trainable_weights], [v.value for v in optimizer.variables]
    with logger.track(optimizer) as loop:
        for x, y in batches(80, 1):
            loss, state = train(state, x, y)
            loop.step(loss=loss, state=state)
    expected = curves_of_fit(store, make(), rows=80, batch_size=1)
    del expected["epoch_loss"]
    logged = curves(store, logger.run_id)
    assert logged.pop("loss") == pytest.approx(expected.pop("loss"), abs=1e-3)
    assert_same_curves(logged, expected, expected)


def test_optimizers_that_take_turns_are_each_measured(store):
    models, logger = [small_model(), small_model()], MLflowLogger()
    often, seldom = keras_optim.Adam(0.1), keras_optim.Adam(0.2)
    with logger.track({"often": often, "seldom": seldom}) as loop:
        for step, (x, y) in enumerate(batches(48), 1):
            if step % 3 == 0:
                descend(models[1], seldom, x, y)
            loop.step(d_loss=descend(models[0], often, x, y))
    assert list(history(store, logger.run_id, "update_norm/often")) == [1, 2, 3, 4, 5, 6]
    assert list(history(store, logger.run_id, "update_norm/seldom")) == [3, 6]
    assert history(store, logger.run_id, "learning_rate/seldom") == {3: 0.2, 6: 0.2}


@pytest.mark.once
@pytest.mark.parametrize(("error", "status"), [(OSError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_loop_that_raises_keeps_its_points(store, error, status):
    def train():
        with MLflowLogger().track(keras_optim.SGD()) as loop:
            loop.step(loss=2.0)
            raise error

    with pytest.raises(error):
        train()
    [run] = stored_runs(store)
    assert (run.info.status, run.data.metrics) == (status, {"loss": 2})


@pytest.mark.once
def test_mistakes_in_a_loop_are_named(store):
    optimizer = keras_optim.SGD()
    optimizer.build(small_model().trainable_weights)
    with pytest.raises(TypeError, match="Keras optimizer"), MLflowLogger().track(small_model()):
        pass
    with (
        pytest.raises(ValueError, match="needs the model"),
        MLflowLogger(log_model=True).track(optimizer),
    ):
        pass
    assert not stored_runs(store)

    def train():
        with MLflowLogger().track(optimizer) as loop:
            with pytest.raises(ValueError, match="`loss` must be a scalar"):
                loop.step(loss=np.ones(3))
            with pytest.raises(ValueError, match="as `stateless_apply` returns them"):
                loop.step(loss=1.0, state=([], []))
            loop.step(loss=1.0)

    with pytest.warns(UserWarning, match="give its result to `step`"):
        train()


def test_a_loop_that_calls_the_callbacks_itself_logs_its_losses(store):
    model, logger = small_model(keras_optim.SGD()), copy.deepcopy(MLflowLogger())
    callbacks = keras.callbacks.CallbackList([logger], model=model)
    for _ in range(2):
        callbacks.on_train_begin()
        callbacks.on_train_batch_begin(0)
        callbacks.on_train_batch_end(0, {"loss": 3.0})
        callbacks.on_train_end()
        run = store.client.get_run(logger.run_id)
        assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 3})


@pytest.mark.once
def test_groups_become_readable_parameters():
    class Grouped(keras.optimizers.SGD):
        def get_config(self):
            group = {"name": "^encoder/.*", "patterns": ["^encoder/.*"], "paths": [], "options": {}}
            head = {"name": "head", "paths": ["a/kernel", "a/bias"], "options": {"beta_2": 0.9}}
            groups = [group | {"rate_multiplier": rate} for rate in (0.1, 0.1**3)]
            return super().get_config() | {"groups": [*groups, head | {"rate_multiplier": 2.0}]}

    params = description.parameters(Grouped())
    assert {key: value for key, value in params.items() if key.startswith("group")} == {
        "group.encoder.rate_multiplier": "0.1",
        "group.encoder.patterns": "^encoder/.*",
        "group.encoder_2.rate_multiplier": "0.001",
        "group.encoder_2.patterns": "^encoder/.*",
        "group.head.rate_multiplier": "2.0",
        "group.head.beta_2": "0.9",
        "group.head.paths": "a/kernel, a/bias",
    }
