"""A study of one optimizer beside plain Optuna, with its default sampler and pruner.

Both search AdamW's rate, `weight_decay` and `beta_2`, on the same starting weights. Optuna gets 30
trials of `compile` and `fit`, and the study gets half of the time that those took. Its time to
Optuna's loss runs from the call to the end of the first run that is as good as Optuna's best.
"""

import functools
import statistics
import tempfile
import time

import keras
import numpy as np
import optuna as peer
from sklearn.datasets import make_friedman1

import keras_optim
from benchmarks.steps import ON
from benchmarks.timing import table
from keras_optim import problems, studies

TRIALS, REPEATS = 30, 5


def _regression():
    x, y = make_friedman1(1800, noise=0.3, random_state=0)
    x, y = (x - x.mean()) / x.std(), (y[:, None] - y.mean()) / y.std()

    def build():
        hidden = [keras.layers.Dense(48, "relu") for _ in range(2)]
        return keras.Sequential([keras.Input((10,)), *hidden, keras.layers.Dense(1)])

    data = {"train": (x[:1500], y[:1500]), "validation": (x[1500:], y[1500:]), "batch_size": 100}
    return studies.Problem(name="regression", build_model=build, loss="mse", epochs=20, **data)


def _repeat(make, number):
    """The problem with other starting weights."""
    problem = make()
    build = problem.build_model

    def seeded():
        keras.utils.set_random_seed(1000 * number + int(np.random.randint(1000)))
        return build()

    problem.build_model = seeded
    return problem


def _trial(problem, trial):
    model = problem.new_model(0)
    optimizer = keras_optim.AdamW(
        trial.suggest_float("rate", 1e-4, 1e-1, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-4, 1, log=True),
        beta_2=1 - trial.suggest_float("1 - beta_2", 1e-3, 0.1, log=True),
    )
    model.compile(optimizer, problem.loss, metrics=problem.metrics)

    def report(epoch, logs):
        trial.report(logs["val_loss"], epoch)
        if trial.should_prune():
            raise peer.TrialPruned

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=report)]
    options = {"validation_data": problem.validation, "callbacks": callbacks, "verbose": 0}
    return model.fit(*problem.train, problem.batch_size, problem.epochs, **options).history[
        "val_loss"
    ][-1]


def _race(problem, number, folder):
    theirs, start = peer.create_study(sampler=peer.samplers.TPESampler(seed=number)), time.time()
    theirs.optimize(functools.partial(_trial, problem), TRIALS)
    their_time, start = time.time() - start, time.time()
    tune = {"weight_decay": studies.between(1e-4, 1), "beta_2": studies.between(0.9, 0.999)}
    place = {"tracking_uri": f"{folder}/mlflow.db", "output": None, "progress": False}
    limits = {"seeds": 1, "budget": 1000, "minutes": their_time / 2 / 60}
    result = studies.compare(["adamw"], problem, tune=tune, **limits, **place)
    runs = result.runs.query("state == 'finished'")
    as_good = runs.query("val_loss <= @theirs.best_value")["run_id"]
    ends = [result.records.store.client.get_run(each).info.end_time / 1000 for each in as_good]
    reached = (min(ends, default=np.inf) - start) / their_time
    return reached, len(result.runs), runs["val_loss"].min() / theirs.best_value


def _rows():
    for make in (problems.digits_classifier, problems.digits_vae, _regression):
        with tempfile.TemporaryDirectory() as folder:
            races = [_race(_repeat(make, number), number, folder) for number in range(REPEATS)]
        reached, runs, loss = map(statistics.median, zip(*races, strict=True))
        cells = [f"{reached:.2f}" if reached < np.inf else "not reached", f"{loss:.2f}", str(runs)]
        yield [make().name, *cells, str(sum(race[0] <= 0.5 for race in races))]


def optuna(_names):
    peer.logging.set_verbosity(peer.logging.WARNING)
    header = ["problem", "our time to its loss ÷ Optuna's", "our best loss ÷ Optuna's", "our runs"]
    header.append(f"repeats of {REPEATS} that reach its loss")
    table(f"{ON}: tuning AdamW", header, _rows())
