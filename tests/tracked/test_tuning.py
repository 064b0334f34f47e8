"""Real studies that add seeds, search ranges, change the problem, prune and run out of time."""

import functools
import itertools
import types

import keras
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim import studies
from keras_optim.problems import digits_classifier, text_transformer
from keras_optim.studies.plan import contenders, fingerprint, pruning
from keras_optim.studies.records.runs import Records
from keras_optim.studies.run import run_queue
from keras_optim.studies.run.fit import TrialRun
from tests.tracked.support import QUIET, linear_problem, stored_runs

pytestmark = pytest.mark.once

COLUMNS = ["arm", "setting", "learning_rate", "seed", "state", "val_loss"]


class Jittery(keras_optim.SGD):
    """Adds a little noise that is as likely to help as to harm."""

    def rescale(self, change, weight, step):
        return change + 1e-3 * (1e4 * weight - keras_optim.ops.floor(1e4 * weight) - 0.5)


def test_seeds_go_only_to_comparisons_that_are_open(store):
    arms = {"sgd": "sgd", "same": "sgd", "close": Jittery()}
    result = studies.compare(arms, linear_problem(), learning_rates=0.2, margin=1e-9, **QUIET)
    assert dict(result.table["seeds"]) == {"sgd": 10, "same": 3, "close": 10}
    assert list(result.table["outcome"][1:]) == ["equal", "inconclusive"]
    assert result.advice.startswith("Keep 'sgd'")
    means = result.runs.groupby("arm", sort=False)["val_loss"].mean()
    assert_allclose(result.table["val_loss"], means)
    assert result.table["runs"].sum() == len(stored_runs(store)) == 23


def test_one_optimizer_is_tuned_over_ranges_and_resumes_to_the_same_runs(store, monkeypatch):
    def run(**options):
        tune = {"weight_decay": studies.between(1e-3, 10), "beta_2": studies.between(0.9, 0.999)}
        return studies.compare(
            ["adamw"], linear_problem(), tune=tune, budget=13, **QUIET, **options
        )

    result = run()
    tuned, row = result.best_optimizer(), result.table.loc["adamw"]
    assert list(result.table["best_rate"]) == pytest.approx([1e-3, float(tuned.learning_rate)])
    assert f"with weight_decay={tuned.weight_decay} beta_2={tuned.beta_2}" in result.advice
    assert (row["outcome"], row["reference"]) == ("better", "defaults")
    drawn = pd.DataFrame([each.values for each in result.design.arms["adamw"].settings])
    assert len(drawn) == 13
    assert drawn["weight_decay"].between(1e-3, 10).all()
    assert (drawn["weight_decay"] < 0.1).sum() > 3  # A linear scale would put 1% there.
    assert set(result.importance["option"]) == {"weight_decay", "beta_2"}
    assert studies.load().best_optimizer().weight_decay == tuned.weight_decay

    write, count = Records.write, itertools.count()

    def interrupted(self, report):
        if next(count) == 15:
            raise KeyboardInterrupt
        write(self, report)

    with monkeypatch.context() as patch:
        patch.setattr(Records, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(experiment="resumed")
    pd.testing.assert_frame_equal(run(experiment="resumed").runs[COLUMNS], result.runs[COLUMNS])


@pytest.mark.parametrize(
    ("option", "low", "high", "middle"),
    [
        ("weight_decay", 1e-4, 1, 0.01),
        ("weight_decay", 0, 1, 0.5),
        ("beta_2", 0.9, 0.999, 0.99),
        ("warmup", 0, 11, 6),
        ("batch_size", 2, 32, 8),
    ],
)
def test_a_range_is_searched_on_the_scale_that_suits_its_option(option, low, high, middle):
    tune = {option: studies.between(low, high)}
    values = studies.compare("adamw", linear_problem(), tune=tune, dry_run=True).spaces["adamw"][
        option
    ]
    found = values.value((values.position(low) + values.position(high)) / 2)
    assert (found, type(found)) == (middle, type(middle))


def hidden(width):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(width), keras.layers.Dense(1)])


def test_a_tuned_batch_size_and_model_train_as_a_problem_that_has_them(store):
    options = {"learning_rates": 0.03, "schedules": "cosine", "seeds": 2, **QUIET}
    tune = {"batch_size": [32, 4], "width": [5]}
    result = studies.compare("sgd", linear_problem(build_model=hidden), tune=tune, **options)
    assert "with batch_size=4 width=5" in result.advice
    assert result.best_setting() == {"batch_size": 4, "width": 5}
    plain = linear_problem(build_model=functools.partial(hidden, 5), batch_size=4)
    expected = studies.compare("sgd", plain, **options).curves("sgd", "loss")
    pd.testing.assert_frame_equal(result.curves("sgd", "loss"), expected)
    for each in (result, studies.load(result.design.study)):
        assert each.best_optimizer().get_config()["learning_rate"]["config"]["decay_steps"] == 24


def test_a_stream_with_another_batch_size_keeps_the_rows_of_its_epoch():
    changed = text_transformer().changed({"batch_size": 16})
    assert (changed.batch_size, changed.steps_per_epoch) == (16, 40)


def test_an_edit_that_only_another_keyword_reaches_changes_the_key():
    def key(factor):
        problem = linear_problem(build_model=lambda deep=False: hidden(factor if deep else 1))
        plan = studies.compare("sgd", problem, tune={"deep": [True]}, dry_run=True)
        return plan.design.arms["sgd"].settings[0].key

    assert key(2) == key(2) != key(3)


def test_an_edit_to_an_installed_optimizers_rule_changes_the_key(monkeypatch):
    def key():
        return (
            studies.compare("sgd", linear_problem(), dry_run=True)
            .design.arms["sgd"]
            .settings[0]
            .key
        )

    before = key()
    monkeypatch.setattr(
        keras_optim.SGD, "rescale", lambda _, change, *__: 2 * change, raising=False
    )
    assert key() != before


def test_a_package_installed_beside_the_users_code_is_known_by_name(tmp_path, monkeypatch):
    (tmp_path / "tool-1.dist-info").mkdir()
    (tmp_path / "tool-1.dist-info/RECORD").write_text("tool.py,,\n")
    (tmp_path / "tool.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert fingerprint._is_library_file(str(tmp_path / "tool.py"))
    assert not fingerprint._is_library_file(str(tmp_path / "train.py"))


def test_modifiers_by_name_take_their_own_options():
    parsed = contenders.parse("Lookahead + cautious+AdamW:sync_period=3,beta-2=0.9")
    assert (parsed.algorithm, parsed.sync_period, parsed.beta_2) == (
        "Lookahead+Cautious+AdamW",
        3,
        0.9,
    )
    plan = studies.compare(["swa+sgd", "sgd"], linear_problem(), dry_run=True)
    codes = [entry.settings[0].code for entry in plan.design.arms.values()]
    assert ["AveragedWeights" in code for code in codes] == [True, False]


def test_stopping_hopeless_runs_does_not_change_the_verdict(store):
    def run(prune):
        options = {"epochs": 12, "seeds": 3, "prune": prune, "experiment": f"pruned {prune}"}
        options |= QUIET | {"output": "figures" if prune else None}
        return studies.compare(["sgd", "adam"], digits_classifier(500), **options)

    pruned, whole = run(True), run(False)
    assert pruned.table["stopped"].sum() > 0 == whole.table["stopped"].sum()
    assert list(pruned.table["outcome"]) == list(whole.table["outcome"])
    assert pruned.best_arm == whole.best_arm
    stopped = pruned.runs.query("state == 'stopped'").merge(whole.runs, on=["arm", "learning_rate"])
    assert (stopped["val_loss_y"] > whole.table["val_loss"][stopped["arm"]].to_numpy()).all()


def test_a_run_is_hopeless_only_if_four_times_behind_a_run_that_does_not_overfit():
    best = 1 / np.arange(1, 21)

    def stops_at(scores, best=best, is_constant=True):
        limits = pruning.limits(best, is_constant)
        return next((n for n in range(1, 21) if pruning.is_hopeless(scores[:n], limits)), None)

    assert (stops_at(list(3.9 * best)), stops_at(list(10 * best))) == (None, 5)
    assert stops_at(list(10 * best), is_constant=False) == 14
    assert stops_at(list(10 * best), best=best + np.linspace(0, 1, 20)) is None


@pytest.mark.parametrize("rates", [None, [0.01, 0.1]], ids=["search", "listed"])
def test_a_time_limit_gives_an_answer_and_more_time_finishes_it(store, monkeypatch, rates):
    def run(**options):
        problem, seeds = linear_problem(), 3 if rates else None
        return studies.compare(
            ["sgd", "sgd:clipvalue=0.01"],
            problem,
            learning_rates=rates,
            seeds=seeds,
            **QUIET,
            **options,
        )

    ended, train = [], TrialRun.run
    # On this clock, each run takes a minute.
    clock = types.SimpleNamespace(monotonic=lambda: 60.0 * len(ended))
    with monkeypatch.context() as patch:
        patch.setattr(TrialRun, "run", lambda *a: (ended.append(1), train(*a))[1])
        patch.setattr(run_queue, "time", clock)
        patch.setattr("keras_optim.studies.api.time", clock)
        short = run(minutes=9 if rates else 20)
    assert len(ended) <= (9 if rates else 20)
    assert short.table["seeds"].min() >= 2
    assert "time ran out" in short.advice.partition(". ")[0]
    longer = run(minutes=60)
    assert "ran out" not in longer.advice + longer.verdict
    pd.testing.assert_frame_equal(longer.runs[COLUMNS], run(experiment="whole").runs[COLUMNS])


def test_a_finished_study_outlives_an_interrupted_wider_one_and_a_later_one(store, monkeypatch):
    def run(*arms, seeds=2):
        return studies.compare(arms, linear_problem(), learning_rates=0.1, seeds=seeds, **QUIET)

    def pages(result):
        verdict = store.client.get_run(result.links()["Verdict"].split("runs/")[1][:32])
        runs = map(store.client.get_run, result.featured_runs().values())
        return [
            verdict.data.tags["mlflow.note.content"],
            *(r.data.tags["mlflow.runColor"] for r in runs),
        ]

    first = run("sgd", "adam")
    before, later = pages(first), pages(run("adam", "lion", "sgd"))
    assert pages(first) == before
    assert len(set(later)) == 4

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Records, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("sgd", "adam", seeds=20)
    pd.testing.assert_frame_equal(studies.load(first.design.study).table, first.table)


def test_a_monitor_that_is_nan_is_named(store):
    problem = linear_problem(
        metrics=[keras.metrics.MeanMetricWrapper(lambda y, out: y * np.nan, "odd")]
    )
    result = studies.compare("sgd", problem, monitor="odd", mode="min", learning_rates=0.1, **QUIET)
    assert result.verdict == "No verdict: val_odd of 'defaults' and 'sgd' is NaN, but not the loss."
