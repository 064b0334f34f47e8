import os
import time

import keras
import numpy as np

from keras_optim import studies
from tests.helpers import regression


def history(store, run_id, key):
    points = store.client.get_metric_history(run_id, key)
    steps = [point.step for point in points]
    assert steps == sorted(set(steps)), f"{key} is doubled or out of order"
    return {point.step: point.value for point in points}


def stored_runs(store):
    experiment = store.client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    runs = store.client.search_runs([experiment.experiment_id]) if experiment else []
    return [run for run in runs if not run.info.run_name.startswith("Verdict: ")]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def on_batch(actions):
    """A callback that calls `actions[n]` after the nth batch of the fit."""
    count = iter(range(1, 10**9))
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: actions.get(next(count), int)()
    )


def linear_problem(**changes):
    x, y = regression(48)
    y = y + np.random.default_rng(1).normal(0, 0.3, y.shape).astype("float32")
    arguments = {
        "name": "line",
        "build_model": lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]),
        "loss": "mse",
        "train": (x[:32], y[:32]),
        "validation": (x[32:], y[32:]),
        "batch_size": 8,
        "epochs": 3,
    }
    return studies.Problem(**{**arguments, **changes})


QUIET = {"output": None, "progress": False, "extend": 0}
