"""What a whole study costs, beside the same runs in a plain loop."""

import contextlib
import subprocess
import sys
import tempfile

import keras
import mlflow
import numpy as np

import keras_optim
from benchmarks.steps import ON
from benchmarks.timing import race, ratio, seconds, table
from keras_optim import studies
from keras_optim.problems import digits_classifier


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


class _Augmented(keras.utils.PyDataset):
    """Random images, shifted and flipped anew whenever they are read."""

    def __init__(self, batches, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        self.images = random.integers(256, size=(batches, 32, 28, 28, 1), dtype="uint8")
        self.labels = random.integers(10, size=(batches, 32))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        shifted = np.roll(self.images[index], np.random.randint(-2, 3, 2), (1, 2))
        return shifted[:, :, :: np.random.choice([-1, 1])] / np.float32(255), self.labels[index]


def _convolutional():
    layers = [keras.layers.Conv2D(width, 3, 2, activation="relu") for width in (32, 64)]
    ending = [keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((28, 28, 1)), *layers, *ending])


def _streamed_run():
    """Both are compiled already. A study's run lasts from its start to the next one's."""
    train, validation, loss = (
        _Augmented(100, 0),
        _Augmented(20, 1),
        "sparse_categorical_crossentropy",
    )
    problem = studies.Problem(
        name="images",
        build_model=_convolutional,
        loss=loss,
        train=train,
        validation=validation,
        epochs=3,
    )
    model = _convolutional()
    model.compile(keras_optim.Adam(), loss)

    def fit():
        model.fit(train, validation_data=validation, epochs=3, verbose=0)

    plain, ours = [], []
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(2):
            plain.append(race({"fit": fit}, rounds=2)["fit"])
            options = {"learning_rates": [1e-4, 1e-3], "extend": 0, "seeds": 1, "progress": False}
            place = {"tracking_uri": f"{folder}/mlflow.db", "experiment": str(turn), "output": None}
            result = studies.ablate(problem, modes=["both", "none"], **options, **place)
            runs = map(result.records.store.client.get_run, result.runs["run_id"])
            ours += list(np.diff(sorted(run.info.start_time / 1000 for run in runs)))
    plain, ours = np.median(plain), np.median(ours)
    row = [f"{plain:.2f} s", f"{ours:.2f} s", ratio(ours, plain)]
    table(f"{ON}: a streamed run of 300 steps", ["`fit`", "in a study", "study ÷ `fit`"], [row])


def study(_names):
    _many_small_runs()
    _streamed_run()


def _many_small_runs():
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
    table(f"{ON}: a study of 80 runs of 330 steps", ["", "time", "loop ÷ study"], rows)
