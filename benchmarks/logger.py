"""What `MLflowLogger` and `Recover` cost a `fit`."""

import contextlib
import functools
import tempfile
import time

import keras
import numpy as np

import keras_optim
from benchmarks.steps import ON
from benchmarks.timing import milliseconds, race, ratio, seconds, table
from keras_optim.tracking import MLflowLogger, Series, Store
from keras_optim.tracking.store import transport
from keras_optim.tracking.store.batch import Batch
from keras_optim.tracking.store.mlflow_internals import backend_of

ROUNDS = 5


def _model(width):
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras_optim.Adam(), "mse")
    return model


def _fitter(model, batch_size, steps):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(steps // 4 * batch_size, n)).astype("float32") for n in (64, 1))
    return lambda *each: model.fit(x, y, batch_size, epochs=4, verbose=0, callbacks=list(each))


def _batch_size_for(model, step_seconds):
    batch_size, steps = 256, 40
    for _ in range(3):
        took = race({"fit": _fitter(model, batch_size, steps)}, rounds=1)["fit"] / steps
        batch_size = max(1, round(batch_size * step_seconds / took))
    return batch_size


def _times(action):
    start = time.process_time()
    return np.array([seconds(action), time.process_time() - start])


def _row(label, model, batch_size, steps, callback=MLflowLogger):
    """Each tracked fit is compared with the two around it, since a machine's speed drifts."""
    fit = _fitter(model, batch_size, steps)
    fit(callback())
    untracked, ratios = [_times(fit)], []
    for _ in range(ROUNDS):
        tracked = _times(lambda: fit(callback()))
        untracked.append(_times(fit))
        ratios.append(tracked / np.mean(untracked[-2:], axis=0))
    cells = [f"{each:.2f}" for each in np.median(ratios, axis=0)]
    return [label, f"{steps:,}", milliseconds(np.median(untracked, axis=0)[0] / steps), *cells]


def _bulk_write():
    store, series = Store("bulk.db"), Series()
    for step in range(store.limits.points):
        series.add("loss", step, step)
    run_ids = [store.create_run(store.experiment_id(), None) for _ in range(2 * (1 + ROUNDS))]

    def write(send):
        send(backend_of(store.client), Batch(run_ids.pop(), series.points))

    ways = {"ours": transport.to_sqlite, "MLflow's": transport.to_backend}
    times = race({name: functools.partial(write, send) for name, send in ways.items()}, ROUNDS)
    row = [*map(milliseconds, times.values()), ratio(times["ours"], times["MLflow's"])]
    table(f"Writing {len(series.points)} points to SQLite", [*ways, "ours ÷ MLflow's"], [row])


def logger(_names):
    tiny, wide = _model(16), _model(512)
    header = ["model", "steps", "an untracked step", "tracked ÷ untracked", "the same in CPU time"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rows = [_row("wide", wide, _batch_size_for(wide, 0.01), 600), _row("tiny", tiny, 32, 2000)]
        table(
            f"{ON}: `fit` with `MLflowLogger`, from the run's creation to its last write",
            header,
            rows,
        )
        if keras.config.backend() == "tensorflow":  # It does not depend on the backend.
            _bulk_write()


def recover(_names):
    tiny, wide = _model(16), _model(512)
    rows = [
        _row("wide", wide, _batch_size_for(wide, 0.01), 300, keras_optim.Recover),
        _row("tiny", tiny, 32, 1000, keras_optim.Recover),
    ]
    header = ["model", "steps", "a plain step", "with `Recover` ÷ without", "the same in CPU time"]
    table(f"{ON}: `fit` with `Recover`", header, rows)
