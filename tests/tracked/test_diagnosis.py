"""`diagnose`, and what the logger does with it. `test_experiments` plants faults in real models."""

import os
from xml.etree import ElementTree

import keras
import mlflow
import numpy as np
import pytest

import keras_optim
from keras_optim import cli
from keras_optim.tracking import MLflowLogger, Series, Store, TrackingError, diagnose
from keras_optim.tracking.store import uri as uris
from tests.helpers import fit, regression, small_model
from tests.tracked.support import history

NOISE = np.random.default_rng(0).lognormal(0, 0.2, 200)
FALLING = (0.1 + 2 * np.exp(-np.arange(200) / 40)) * NOISE


def changed(values, start, stop, factor):
    values = values.copy()
    values[start:stop] *= factor
    return values


def findings_for(store, **curves):
    layers = {"gradient_norm/first": NOISE, "gradient_norm/last": NOISE}
    layers |= {f"update_ratio/{name}": 1e-3 * NOISE for name in ("first", "last")}
    named = {key.replace("__", "/"): values for key, values in curves.items()}
    series = Series()
    for key, values in ({"loss": FALLING, "gradient_norm": NOISE} | layers | named).items():
        for step, value in enumerate(values, 1):
            series.add(key, value, step)
    diagnosis = diagnose(store.log_run(store.experiment_id(), "made up", series))
    ElementTree.fromstring(diagnosis.figure())
    return diagnosis.findings


SPIKE = changed(NOISE, 99, 100, 900 / NOISE[99])
GROWING = changed(FALLING, 100, 200, 1.5 ** np.arange(1, 101))


@pytest.mark.once
@pytest.mark.parametrize(
    ("curves", "expected", "words"),
    [
        ({}, [], ""),
        ({"loss": -np.linspace(1, 50, 200) + NOISE}, [], ""),
        ({"loss": 0.01 * NOISE**3}, [], ""),
        (
            {"loss": changed(FALLING, 129, 200, np.nan)},
            [("non-finite", 130, None)],
            "no rise before it",
        ),
        (
            dict.fromkeys(("gradient_norm", "gradient_norm__first"), changed(NOISE, 9, 10, np.inf)),
            [("non-finite", 10, "first")],
            "once, and training went on",
        ),
        (
            {"gradient_norm": SPIKE, "gradient_norm__last": SPIKE},
            [("spike", 100, "last")],
            "mostly in `last`",
        ),
        (
            {
                "gradient_norm__first": 1e-6 * NOISE,
                "update_ratio__first": 1e-9 * NOISE,
                "loss": 2 * NOISE,
            },
            [("vanishing", 1, "first")],
            "1e-06 of the gradient of `last`, and its weights have hardly moved",
        ),
        (
            {"loss": changed(GROWING, 150, 200, np.nan)},
            [("diverging", 104, None), ("non-finite", 151, None)],
            "rate is too high",
        ),
        (
            {
                "loss": 2 * NOISE,
                **dict.fromkeys(("update_ratio__first", "update_ratio__last"), 1e-8 * NOISE),
            },
            [("stalled", 1, None)],
            "Raise the rate",
        ),
    ],
)
def test_each_kind_of_finding(store, curves, expected, words):
    findings = findings_for(store, **curves)
    assert [(each.kind, each.layer) for each in findings] == [
        (k, layer) for k, _, layer in expected
    ]
    assert [each.step for each in findings] == pytest.approx(
        [x[1] for x in expected], abs=2 * ("high" in words)
    )
    assert words in " ".join(each.text for each in findings)


def files_of(store, run_id):
    return sorted(each.path for each in store.client.list_artifacts(run_id))


@pytest.mark.oldest
@pytest.mark.parametrize("library", [keras_optim, keras.optimizers], ids=["ours", "stock"])
def test_a_fit_that_meets_a_nan_is_marked_and_says_so_once(store, library, capsys):
    x, y = regression(60)
    x[29, 0] = np.nan
    small_model(library.Adam()).fit(
        x, y, 1, shuffle=False, verbose=0, callbacks=[logger := MLflowLogger()]
    )
    [line] = [each for each in capsys.readouterr().err.splitlines() if "keras-optim" in each]
    assert f"keras-optim diagnose {logger.run_id}" in line
    assert store.client.get_run(logger.run_id).data.tags["diagnosis"] == "non-finite at step 30"
    assert files_of(store, logger.run_id) == ["diagnosis.svg", "diagnosis.txt"]


def test_weights_that_keras_optimizer_breaks_in_its_last_update(store):
    x = np.ones((55, 1), "float32")
    x[-1] = 0
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model.compile(keras.optimizers.SGD(1e-3), lambda _, out: keras.ops.sqrt(out * out))
    model.fit(x, x, 1, shuffle=False, verbose=0, callbacks=[logger := MLflowLogger()])
    assert [(x.kind, x.step) for x in diagnose(logger.run_id).findings] == [("non-finite", 55)]


def test_healthy_fits_get_a_figure_and_no_word(store, capsys):
    """The second model starts far above where the first one ended."""
    with mlflow.start_run() as run:
        for scale in (1, 100):
            x, y = regression(64)
            model = small_model(keras_optim.Adam(0.05))
            model.fit(x, scale * y, 2, verbose=0, callbacks=[MLflowLogger()])
    assert "keras-optim" not in capsys.readouterr().err
    assert "diagnosis" not in store.client.get_run(run.info.run_id).data.tags
    assert files_of(store, run.info.run_id) == ["diagnosis.svg", "diagnosis_of_fit_2.svg"]
    assert not diagnose(run.info.run_id).findings


@pytest.mark.once
def test_the_command_finds_the_latest_run_or_a_named_one(store, capsys, tmp_path):
    findings_for(store, loss=changed(FALLING, 129, 200, np.nan))
    fit(small_model(keras_optim.Adam()), callbacks=[logger := MLflowLogger(run_name="<b>it's</b>")])
    assert cli.main(["diagnose"]) == 0
    assert f"Run {logger.run_id}\n\nNothing went wrong" in capsys.readouterr().out
    assert (tmp_path / f"results/diagnosis-{logger.run_id[:8]}.svg").exists()
    experiment = ["--experiment", os.environ["MLFLOW_EXPERIMENT_NAME"]]
    assert cli.main(["diagnose", "made up", *experiment, "--output", "a.svg"]) == 0
    assert "non-finite: The loss became NaN or infinite at step 130" in capsys.readouterr().out
    assert diagnose("<b>it's</b>").run_id == logger.run_id
    assert cli.main(["diagnose", "no such run", *experiment]) == 2
    assert "no run with the ID or name 'no such run'" in capsys.readouterr().err


@pytest.mark.once
@pytest.mark.oldest
def test_a_plain_folder_is_a_store_of_files_that_takes_the_layers_too(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    model, logger = small_model(keras_optim.Adam()), MLflowLogger("my runs")
    fit(model, callbacks=[logger])
    store, layer = Store("my runs"), model.layers[0].name
    assert list(history(store, logger.run_id, f"gradient_norm.{layer}")) == [1, 2, 3, 4]
    assert next(iter(diagnose(tracking_uri="my runs").curves.gradients)) == layer


@pytest.mark.once
def test_what_mlflow_takes_is_a_uri_and_a_bare_address_is_not():
    arn = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/team"
    assert uris.resolve(arn) == uris.redact(arn) == arn
    for mistake in ("localhost:5000", "mlflow.example.com", "sqlite:/runs.db", "http//host"):
        with pytest.raises(TrackingError, match="not a tracking URI"):
            uris.resolve(mistake)


@pytest.mark.once
def test_a_nan_that_stays_in_batch_normalisation_is_not_called_harmless(store):
    x, y = regression(64)
    broken = np.where(np.arange(64)[:, None] == 30, np.nan, x)
    model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    model.compile(keras_optim.Adam(skip_nonfinite=True), "mse")
    logger = MLflowLogger()
    model.fit(broken, y, 8, validation_data=(x, y), shuffle=False, callbacks=[logger], verbose=0)
    [finding] = diagnose(logger.run_id).findings
    assert finding.text.endswith("such a model needs `Recover()`.")
