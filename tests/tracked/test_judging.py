"""Tuning and judging real runs."""

import keras
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim import studies
from keras_optim.interop import keras_internals
from keras_optim.problems import digits_classifier
from keras_optim.studies.plan.arms import SCHEDULES
from keras_optim.studies.plan.design import Trial
from tests.tracked.support import QUIET, linear_problem


def in_other_units(factor):
    class Rescaled(keras_optim.SGD):
        def rescale(self, change, weight, step):
            return factor * change

    return Rescaled()


@pytest.mark.parametrize(
    "rates", [None, [1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1]], ids=["search", "grid"]
)
@pytest.mark.backend("tensorflow")
def test_a_copy_in_other_units_is_not_called_different(store, rates):
    arms = {"sgd": "sgd", **{f"×{n}": in_other_units(n) for n in (1.7, 1000)}}
    problem = linear_problem(batch_size=None, epochs=2)
    result = studies.compare(arms, problem, seeds=6, learning_rates=rates, **QUIET)
    assert set(result.table["outcome"][1:3]) <= {"equal", "inconclusive"}
    if rates:
        assert "'×1000' did best at the lowest rate tried" in result.verdict
        assert "at its best rate" not in result.verdict
    else:
        ratios = result.table["best_rate"]["sgd"] / result.table["best_rate"][1:3]
        assert_allclose(ratios, [1.7, 1000], rtol=0.3)


@pytest.mark.once
def test_the_search_finds_the_rate_whatever_the_scale_of_the_loss(store):
    def best(scale):
        problem = linear_problem(loss=lambda y, out: scale * (y - out) ** 2, batch_size=None)
        result = studies.compare(["sgd", "momentum"], problem, seeds=1, **QUIET)
        assert (result.runs["state"] != "first steps").groupby(result.runs["arm"]).sum().max() <= 8
        return result.table.loc["sgd", ["best_rate", "val_loss"]] * [scale, 1 / scale]

    plain = list(best(1.0))
    for scale in (1e-9, 1e9):
        assert list(best(scale)) == pytest.approx(plain, rel=1e-3)


@pytest.mark.oldest
@pytest.mark.once
def test_any_metric_can_judge_and_collapse_is_counted(store):
    options = {
        "learning_rates": [1e-7, 0.01, 0.3, 10],
        "epochs": 3,
        "seeds": 3,
        "monitor": "accuracy",
    }
    arms = ["sgd", "sgd:clipvalue=1e-3"]
    result = studies.compare(arms, digits_classifier(), **options, **QUIET)
    table, runs = result.table, result.runs
    means = runs.groupby(["arm", "learning_rate"])["val_accuracy"].mean()
    assert [means[arm].idxmax() for arm in arms] == list(table["best_rate"]) == [0.3, 10]
    assert table["difference"].iloc[1] == pytest.approx(table["val_accuracy"].diff().iloc[1])
    assert runs["val_accuracy"][runs["collapsed"]].max() < 0.2
    assert set(runs["learning_rate"][runs["collapsed"]]) == {10}
    assert list(table["collapsed"] + table["diverged"]) == [3, 0]
    assert "'sgd' fails at 10, where 'sgd:clipvalue=1e-3' trains" in result.verdict
    assert "collapsed to chance" in result.verdict
    # Two dense layers have 4,810 weights, of which plain SGD keeps no copy.
    assert table["state_bytes"].max() < 4_810
    assert (table["seconds_per_step"] > 0).all()


@pytest.mark.once
def test_a_metric_of_unknown_direction_needs_a_mode(store):
    problem = linear_problem(metrics=[keras.metrics.MeanMetricWrapper(lambda y, out: out, "odd")])
    with pytest.raises(studies.StudyError, match="`mode` is 'min' or 'max'"):
        studies.ablate(problem, monitor="val_odd", **QUIET)


@pytest.mark.once
def test_settings_are_tuned_within_arms_on_equal_budgets(store):
    tune = {"weight_decay": [30, 10, 0], "adam": {"beta_2": [0.9, 0.99], "warmup": [0, 2]}}
    result = studies.compare(
        ["sgd", "adam"], linear_problem(), tune=tune, budget=4, seeds=2, **QUIET
    )
    assert list(result.table.index) == ["sgd", "adam"]
    assert list(result.runs.groupby("arm", sort=False)["setting"].nunique()) == [3, 4]
    assert all("weight_decay=0" in setting for setting in result.table["best_setting"])
    assert result.best_optimizer().weight_decay == 0


@pytest.mark.once
def test_modes_can_be_picked():
    plan = studies.ablate(linear_problem(), modes=["none", "both"], dry_run=True)
    assert list(plan.arms) == ["none", "both"]


@pytest.mark.once
def test_the_recommended_optimizer_and_its_code_follow_the_studys_rates(store, monkeypatch):
    own = keras.optimizers.schedules.CosineDecay(0.0, 8, warmup_target=5.0, warmup_steps=4)
    decayed = keras_optim.AdamW(weight_decay=0.1)
    decayed.exclude_from_weight_decay(var_names=["bias"])
    kinds = [
        keras_optim.Adam(own, beta_2=0.9),
        keras.optimizers.SGD(gradient_accumulation_steps=2),
        keras_optim.Lookahead(keras_optim.Cautious(decayed), sync_period=3),
    ]
    # Each of the three kinds of optimizer meets two or three of the schedules.
    arms = {name: kinds[number % 3] for number, name in enumerate(SCHEDULES)}
    tune = {"warmup": 3} | {name: {"schedule": name} for name in SCHEDULES}
    options = {"tune": tune, "learning_rates": 0.1, "seeds": 1}
    monkeypatch.setattr(studies.Result, "publish", lambda *_: None)
    result = studies.compare(arms, linear_problem(), **options, **QUIET)
    loaded = studies.load()
    for arm in result.table.index:
        exec(result.code(arm), namespace := {"keras": keras, "keras_optim": keras_optim})
        logged = result.history(Trial(arm, 0.1, 0), "learning_rate")
        for each in (
            result.best_optimizer(arm),
            loaded.best_optimizer(arm),
            namespace["optimizer"],
        ):
            rates = []
            for step in logged.index:
                keras_internals.batch_counter(each).assign(step - 1)
                rates.append(float(each.learning_rate))
            assert_allclose(rates, logged, 1e-5, 1e-9, err_msg=arm)
            ignored = {"learning_rate": None, "name": None}
            assert each.get_config() | ignored == arms[arm].get_config() | ignored
