"""What a study advises, from runs whose losses are known."""

import shlex

import numpy as np
import pytest

from keras_optim import studies
from keras_optim.studies.analysis import importance
from keras_optim.studies.plan.design import ArmDesign, Candidate, Design, Setting
from keras_optim.studies.records.runs import Records, RunReport
from keras_optim.studies.report import colours, summary
from keras_optim.tracking import Series

pytestmark = pytest.mark.once


def study_of(store, losses):
    """Each arm ran at one rate, with these losses for its seeds."""
    seeds = len(losses["base"])
    arms = {arm: ArmDesign([Setting(arm)], tried={Candidate(0, 0.1): seeds}) for arm in losses}
    design = Design("compare", "T", "p", "jax", 1, 1, arms, [0.1], seeds, 0, "keras-optim compare")
    design.study, design.setup, design.is_complete = "ad", "ad", True
    records = Records(store, store.experiment_id(), design)
    for arm, values in losses.items():
        for trial, loss in zip(design.trials(arm), values, strict=True):
            series = Series()
            series.add("initial_val_loss", 10, 0)
            series.add("val_loss", loss, 1)
            records.write(RunReport(trial, series.drain(), "finished"))
    return records


@pytest.mark.parametrize(
    ("losses", "advice"),
    [
        (
            {"base": [2, 2, 2], "lucky": [2.1, 1.9, 1.88]},
            "Keep 'base' at a rate of 1e-1, though it is not shown to be better than 'lucky'. "
            "'lucky' was 0.04 lower, which is within noise.",
        ),
        ({"base": [2, 2, 2], "bad": [3, 3.01, 3.02]}, "Keep 'base' at a rate of 1e-1."),
        (
            {"base": [2], "lucky": [1]},
            "Keep 'base' at a rate of 1e-1, though one seed can't show which arm is better. "
            "'lucky' was 1 lower, which is not settled.",
        ),
        (
            {"base": [2, 2, 2], "a": [1, 1.01, 1.02], "b": [1.001, 1.009, 1.021]},
            "Use 'a' at a rate of 1e-1, though it ties with 'b'. Its val_loss was 0.99 lower than "
            "that of 'base'.",
        ),
        (
            {"base": [2, 2, 2], "erratic": [0, 2, 0.1], "steady": [1, 1.01, 1.02]},
            "Use 'steady' at a rate of 1e-1, though it is not shown to be better than 'erratic'. "
            "Its val_loss was 0.99 lower than that of 'base'. 'erratic' was 0.31 lower, which is "
            "within noise.",
        ),
        (
            {"base": [2, 4, 6], "good": [1.1, 3.3, 5.2], "bad": [2.3, 4.3, 6.3]},
            "Use 'good' at a rate of 1e-1. Its val_loss was 0.8 lower than that of 'base'.",
        ),
    ],
    ids=["noise", "clear", "one seed", "tie", "unproven leader", "a loser is no doubt"],
)
def test_the_advice_follows_what_is_shown_and_starts_with_its_doubt(store, losses, advice):
    assert studies.Result(study_of(store, losses)).advice == advice


def test_an_arm_whose_search_was_cut_off_at_one_rate_is_not_called_worse(store):
    records = study_of(store, {"base": [2, 2, 2], "slow": [3, 3.01, 3.02]})
    records.design.learning_rates, records.design.ran_out_of_time = [], True
    result = studies.Result(records)
    assert result.table.loc["slow", "outcome"] == "inconclusive"
    assert "at its best rate" not in result.verdict


def test_another_margin_changes_the_advice_and_the_command_that_reproduces_it(store):
    result = studies.Result(study_of(store, {"base": [2, 2, 2], "b": [2.1, 1.9, 1.88]}), margin=1)
    assert result.advice.endswith("ties with 'b'. 'b' was 0.04 lower, which is within the margin.")
    assert shlex.split(result.command) == ["keras-optim", "compare", "--margin=1"]


def test_a_difference_that_rounds_to_zero_has_no_minus(store):
    result = studies.Result(study_of(store, {"base": [2, 2, 2], "b": [2.5, 1.5, 1.999]}))
    assert summary.outcomes(result).loc["b", "difference"].startswith("+0.0 ")


def test_many_arms_have_colours_of_their_own():
    design = Design(
        "compare", "", "", "", 1, 1, {str(n): ArmDesign([]) for n in range(100)}, [], 1, 0, ""
    )
    drawn = [colours.of(design, arm) for arm in design.arms]
    assert len(set(drawn)) == 100
    brightness = [np.dot(list(bytes.fromhex(each[1:])), [0.3, 0.59, 0.11]) for each in drawn]
    assert 40 < min(brightness) < max(brightness) < 225


@pytest.mark.parametrize("seed", range(3))
def test_drawn_settings_show_which_option_matters_whatever_their_rates(seed):
    random = np.random.default_rng(seed)
    drawn = random.uniform(size=(30, 4))
    settings = [Setting("", {"idle": a, "strong": b, "also idle": c}) for a, b, c, _ in drawn]
    scores = {
        Candidate(n, 10 ** (2 * rate)): np.array(
            [b + 4 * (rate - 0.5) ** 2 + random.normal(0, 0.02)]
        )
        for n, (_, b, _, rate) in enumerate(drawn)
    }
    effects = importance.effects(settings, scores)
    assert effects["strong"] == pytest.approx(1, abs=0.3)
    assert effects.drop("strong").max() < 0.1


def test_a_full_grid_gives_each_options_mean_effect_at_the_best_rates():
    settings = [Setting("", {"a": a, "b": b}) for a in (0, 3) for b in ("x", "y")]
    scores = {
        Candidate(n, rate): np.array(
            [each.values["a"] + 0.5 * (each.values["b"] == "x") + n * rate]
        )
        for n, each in enumerate(settings)
        for rate in (1e-9, 7.0)
    }
    assert dict(importance.effects(settings, scores)) == pytest.approx({"a": 3, "b": 0.5})
