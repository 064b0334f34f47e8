"""`minimize` beside a step of SGD, and beside the backend's own L-BFGS."""

import itertools
import time
from unittest import mock

import keras
import numpy as np

import keras_optim
from benchmarks.steps import ON, driver
from benchmarks.timing import race, ratio, seconds, table
from keras_optim.lbfgs.objective import Objective

X = np.random.default_rng(0).uniform(-1, 1, (2000, 2)).astype("float32")
Y = np.sin(3 * X[:, :1]) * np.cos(4 * X[:, 1:])
TARGET = 1e-3


def _model(width):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "tanh") for _ in range(3)]
    model = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


def _ours(width):
    """The seconds to the target, compiling included, and those of one evaluation."""
    model, evaluate, times = _model(width), Objective.__call__, []

    def timed(*arguments):
        start, result = time.perf_counter(), evaluate(*arguments)
        times.append(time.perf_counter() - start)
        return result

    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: setattr(model, "stop_training", logs["loss"] < TARGET)
    )
    with mock.patch.object(Objective, "__call__", timed):
        took = seconds(lambda: keras_optim.minimize(model, X, Y, callbacks=[stop], verbose=0))
    return took if model.stop_training else np.inf, np.median(times)


def _peer(width):
    losses = itertools.islice(driver.lbfgs_peer(_model(width), X, Y), 1000)
    return seconds(lambda: next(loss for loss in losses if loss < TARGET))


def minimize(_names):
    rows = []
    for width in (32, 230):
        model = _model(width)
        step = race({"step": lambda model=model: model.train_on_batch(X, Y)}, 20)["step"]
        took, evaluation = _ours(width)
        against = ratio(took, _peer(width)) if hasattr(driver, "lbfgs_peer") else ""
        rows.append(
            [f"{model.count_params():,}", ratio(evaluation, step), f"{took:.1f} s", against]
        )
    header = ["weights", "an evaluation ÷ `train_on_batch`", "time to the target", "÷ the peer's"]
    table(f"{ON}: `minimize` on 2,000 rows", header, rows)
