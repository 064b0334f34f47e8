"""`log_model=True` gives a model that is served without keras-optim."""

import json
from pathlib import Path

import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.tracking import MLflowLogger
from tests.helpers import BACKEND, assert_same_weights, fit, regression, run_python, small_model

SERVE = """
    import json, os, sys
    del os.environ["KERAS_BACKEND"]
    sys.modules["keras_optim"] = sys.modules["tests"] = None  # Now importing them fails.
    import mlflow, numpy as np
    outputs = mlflow.pyfunc.load_model(sys.argv[1]).predict(np.ones((2, 4)))
    print(json.dumps([sys.modules["keras"].config.backend(), outputs["y"].tolist()]))
"""


def softer(x):
    return keras.ops.tanh(x / 2)


class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def requirements(uri):
    lines = Path(mlflow.pyfunc.get_model_dependencies(uri)).read_text().split()
    return {line.partition("==")[0].lower() for line in lines}


def test_a_model_with_the_users_classes_is_served_without_us(store):
    inputs, inner = keras.Input((4,)), small_model(keras_optim.Lion())
    hidden = Doubled()(keras.layers.Dense(4, softer)(inputs))
    model = keras.Model(inputs, {"y": inner(hidden)})
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    model.compile(keras_optim.Yogi(schedule), lambda y, out: (y - out) ** 2)
    x, y = regression()
    model.fit(x, {"y": y}, verbose=0, callbacks=[logger := MLflowLogger(log_model=True)])

    backend, served = json.loads(run_python(SERVE, logger.model_uri).splitlines()[-1])
    assert backend == BACKEND
    assert_allclose(served, model.predict(np.ones((2, 4)), verbose=0)["y"], rtol=1e-5)
    [pickled] = Path(mlflow.artifacts.download_artifacts(logger.model_uri)).rglob("*.pkl")
    assert pickled.stat().st_size < 5000, "it holds code, and no layer"
    needed = requirements(logger.model_uri)
    assert {"mlflow", "keras", "cloudpickle"} <= needed
    assert not [name for name in needed if "optim" in name]
    assert [name for name in ("jax", "torch", "tensorflow") if name in needed] == [BACKEND]


def test_the_users_model_is_left_as_it_was(store):
    logged, plain = small_model(keras_optim.Adam(0.1)), small_model(keras_optim.Adam(0.1))
    fit(logged, callbacks=[logger := MLflowLogger(log_model=True)])
    fit(plain)
    assert vars(logged).keys() == vars(plain).keys()
    assert_same_weights(mlflow.keras.load_model(f"runs:/{logger.run_id}/model"), plain)
    logged.save("saved.keras")
    for model in (logged, reloaded := keras.saving.load_model("saved.keras"), plain):
        fit(model)
    assert_same_weights(logged, plain)
    assert_same_weights(reloaded, plain)


@pytest.mark.once
def test_the_weights_that_early_stopping_restores_are_the_ones_logged(store):
    model, logger = small_model(keras_optim.Adam(0.1)), MLflowLogger(log_model=True)
    first = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    fit(model, 3, callbacks=[logger, first])
    assert first.best_epoch == 0
    assert_same_weights(mlflow.pyfunc.load_model(logger.model_uri).get_raw_model(), model)


@pytest.mark.once
def test_a_model_that_cannot_be_saved_costs_no_training(store):
    model, logger = small_model(keras_optim.SGD()), MLflowLogger(log_model=True)
    model.layers[0].get_config = lambda: 1 / 0
    with pytest.warns(UserWarning, match="not logged. division by zero"):
        fit(model, callbacks=[logger])
    assert (logger.model_uri, model.optimizer.built) == (None, True)
    assert store.client.get_run(logger.run_id).info.status == "FINISHED"


@pytest.mark.backend("jax")
def test_a_stateless_loop_never_logs_the_untrained_model(store):
    model, optimizer, logger = small_model(), keras_optim.SGD(), MLflowLogger(log_model=True)
    optimizer.build(model.trainable_weights)

    def train(assign):
        weights = [each.value for each in model.trainable_weights]
        with logger.track(optimizer, model) as loop:
            values = [each.value for each in optimizer.variables]
            state = optimizer.stateless_apply(values, weights, weights)
            loop.step(loss=1.0, state=state)
            if assign:
                model.set_weights(state[0])

    with pytest.warns(UserWarning, match="Assign the trained values"):
        train(assign=False)
    assert logger.model_uri is None
    train(assign=True)
    assert_same_weights(mlflow.keras.load_model(logger.model_uri), model)


@pytest.mark.backend("tensorflow")
def test_a_text_model_takes_its_texts_in_any_container(store):
    texts = np.array(["a fine film", "dull", "fine"], object)
    words = keras.layers.TextVectorization(output_mode="count")
    words.adapt(texts)
    model = keras.Sequential([keras.Input((), dtype="string"), words, keras.layers.Dense(1)])
    model.compile(keras_optim.Adam(), "mse")
    model.fit(texts, np.ones(3), verbose=0, callbacks=[logger := MLflowLogger(log_model=True)])
    served = mlflow.pyfunc.load_model(logger.model_uri)
    for given in (pd.DataFrame({"text": texts}), pd.Series(texts), list(texts), texts.astype(str)):
        assert_allclose(served.predict(given), model.predict(texts, verbose=0), rtol=1e-6)
