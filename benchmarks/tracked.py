"""What tracking costs: the logger in `fit`, and a whole study."""

import contextlib
import subprocess
import sys
import tempfile

import keras
import mlflow
import numpy as np

import keras_optim
from benchmarks.timing import milliseconds, race, ratio, seconds, table
from keras_optim.problems import digits_classifier
from keras_optim.tracking import MLflowLogger


def _model(width):
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras_optim.Adam(), "mse")
    return model


class _Idle(keras.callbacks.Callback):
    """With any such callback, Keras waits for each batch before it prepares the next."""

    def on_train_batch_end(self, batch, logs=None):
        pass


def _fitter(model, batch_size, steps):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(steps // 4 * batch_size, n)).astype("float32") for n in (64, 1))
    return lambda *each: model.fit(x, y, batch_size, epochs=4, verbose=0, callbacks=list(each))


def _batch_size_for(model, step_seconds):
    batch_size, steps = 256, 600
    for _ in range(2):
        took = race({"fit": _fitter(model, batch_size, steps)}, rounds=1)["fit"] / steps
        batch_size = max(1, round(batch_size * step_seconds / took))
    return batch_size


def _logger_row(label, model, batch_size, steps):
    fit = _fitter(model, batch_size, steps)
    contenders = {
        "untracked": fit,
        "tracked": lambda: fit(MLflowLogger()),
        "idle": lambda: fit(_Idle()),
    }
    times = race(contenders, rounds=6)
    ratios = [ratio(times[name], times["untracked"]) for name in ("tracked", "idle")]
    return [label, f"{steps:,}", milliseconds(times["untracked"] / steps), *ratios]


def logger(_names):
    tiny, wide = _model(16), _model(512)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rows = [
            _logger_row("tiny", tiny, 32, 2000),
            _logger_row("wide", wide, _batch_size_for(wide, 0.01), 600),
        ]
    header = ["model", "steps", "an untracked step", "tracked ÷ untracked", "an empty callback"]
    table("`fit` with `MLflowLogger`, from the run's creation to its last write", header, rows)


def _plain_run(problem):
    model = problem.build_model()
    model.compile(keras.optimizers.Adam(), problem.loss, metrics=problem.metrics)
    with mlflow.start_run():
        model.fit(
            *problem.train,
            problem.batch_size,
            problem.epochs,
            validation_data=problem.validation,
            callbacks=[mlflow.keras.MlflowCallback(log_every_epoch=False, log_every_n_steps=1)],
            verbose=0,
        )
    mlflow.flush_async_logging()


def _study_seconds(folder, seeds, name):
    command = [sys.executable, "-m", "keras_optim", "ablate", "--problem", "digits-classifier"]
    command += ["--learning-rates", "3e-4,1e-3,3e-3,1e-2", "--extend", "0", "--seeds", str(seeds)]
    command += ["--tracking-uri", f"{name}/mlflow.db"]
    return seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))


def study(_names):
    if keras.config.backend() == "torch":
        return  # It has no compiled loop, so a study there saves only the logging.
    problem = digits_classifier()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/plain.db")
        plain = race({"plain": lambda: _plain_run(problem)}, rounds=3)["plain"]
        mlflow.set_tracking_uri(None)
        few, many = _study_seconds(folder, 1, "few"), _study_seconds(folder, 5, "many")
    further = (many - few) / 64
    rows = [
        ["a run in a loop of `compile`, `fit` and MLflow's callback", f"{plain:.2f} s", ""],
        [
            "a run of the study, from process start to exit",
            f"{many / 80:.2f} s",
            ratio(plain * 80, many),
        ],
        ["each further run", f"{further:.2f} s", ratio(plain, further)],
    ]
    table("A study of 80 runs of 330 steps", ["", "time", "loop ÷ study"], rows)
