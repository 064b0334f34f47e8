import dataclasses
import functools
import os
import pathlib
import types
import uuid
import weakref

import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_optim import studies
from keras_optim.studies.plan import fingerprint
from keras_optim.studies.plan.design import Trial
from keras_optim.studies.records import designs
from keras_optim.studies.run.fit import TrialRun
from keras_optim.studies.run.models import Models
from tests.helpers import regression
from tests.tracked.support import QUIET, linear_problem, stored_runs

pytestmark = pytest.mark.once

X, Y = regression()


def test_controls_sweeps_and_what_is_stored(store):
    options = {**QUIET, "output": "figures", "beta_2": [0.99, 0.999]}
    result = studies.ablate(
        linear_problem(), controls=True, learning_rates=0.05, seeds=2, **options
    )
    table = result.table
    assert len(table) == 12
    assert table.loc["none beta_2=0.99", "reference"] == "both beta_2=0.99"
    for beta in options["beta_2"]:
        curves = {arm: result.curves(f"{arm} beta_2={beta}", "loss") for arm in ("both", "none")}
        assert_allclose(
            result.curves(f"none+schedule beta_2={beta}", "loss"), curves["both"], rtol=1e-4
        )
        assert not np.allclose(curves["none"], curves["both"], rtol=1e-2)

    runs = {run.info.run_name: run for run in stored_runs(store)}
    assert len(runs) == 24
    params = runs["first beta_2=0.99 5e-2 s1"].data.params
    keys = ("bias_correction", "beta_2", "learning_rate", "seed")
    assert [params[key] for key in keys] == ["first", "0.99", "0.05", "1"]
    verdict = result.links()["Verdict"].split("runs/")[1][:32]
    assert {x.path for x in store.client.list_artifacts(verdict)} == {"figure.png", "preview.png"}
    assert result.figure_path.stat().st_size > 10_000
    pd.testing.assert_frame_equal(studies.load(result.design.study[:6]).table, table)


def test_schedules_and_warm_up(store):
    options = {"schedules": ["linear", "cosine"], "warmup": 4, "learning_rates": 0.1, "seeds": 1}
    result = studies.compare(["sgd"], linear_problem(), **options, **QUIET)
    t = np.arange(12)
    rates = result.history(Trial("sgd schedule=linear", 0.1, 0), "learning_rate")
    assert_allclose(
        rates.reindex(t + 1, method="ffill"), 0.1 * (1 - t / 12) * np.minimum(1, (t + 1) / 4), 1e-6
    )


def test_the_grid_grows_up_to_its_limit_and_earlier_runs_are_kept(store):
    def run(extend):
        options = {**QUIET, "extend": extend, "learning_rates": [1e-3, 3e-3, 1e-2], "seeds": 2}
        return studies.compare(["sgd", "adagrad"], linear_problem(), **options)

    short = run(1)
    assert short.grids["sgd"] == [1e-3, 3e-3, 1e-2, 3e-2]
    assert short.table["on_edge"].all()
    longer = run(8)
    assert not longer.table["on_edge"].any()
    assert set(short.runs["run_id"]) < set(longer.runs["run_id"])
    assert len(stored_runs(store)) == len(longer.runs)


def test_a_failing_run_is_reported_and_retried(store, monkeypatch):
    def run():
        return studies.compare(
            ["sgd", "adam"], linear_problem(), learning_rates=0.1, seeds=2, **QUIET
        )

    fit, calls = TrialRun.run, iter(range(99))
    with monkeypatch.context() as patch:
        patch.setattr(TrialRun, "run", lambda *a: 1 / 0 if next(calls) == 1 else fit(*a))
        broken = run()
    assert broken.failures == {"sgd 1e-1 s1": "ZeroDivisionError: division by zero"}
    assert "1 runs failed" in broken.verdict
    mended = run()
    assert not mended.failures
    assert len(stored_runs(store)) == 4
    assert len(set(broken.runs["run_id"]) & set(mended.runs["run_id"])) == 3


def custom(scale, private=1):
    class Scaled(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self._private = private

        def call(self, x):
            return x * scale * self._private

    return stack(Scaled)


class Penalty(keras.Regularizer):
    def __init__(self, strength):
        self._strength = strength

    def __call__(self, weight):
        return self._strength * keras.ops.sum(weight**2)

    def get_config(self):
        return {}


class Power(keras.Loss):
    def __init__(self, power):
        super().__init__()
        self._power = power

    def call(self, y, out):
        return (y - out) ** self._power


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float


def penalised(strength):
    return stack(lambda: keras.layers.Dense(2, kernel_regularizer=Penalty(strength)))


def reading(settings):
    return lambda y, out: (y - out) ** 2 if settings is not None else 0


def stack(*makers, activation=None):
    def build():
        middle = [make() for make in makers]
        return keras.Sequential([keras.Input((4,)), *middle, keras.layers.Dense(1, activation)])

    return build


def wired(swap, factor=2):
    def build():
        x = keras.Input((4,))
        pair = [keras.layers.Dense(1)(x), keras.ops.sum(x * factor, axis=1, keepdims=True)]
        return keras.Model(x, keras.layers.Subtract()(pair[::-1] if swap else pair))

    return build


def test_any_change_makes_another_study_and_no_change_the_same():
    def study(arms=("sgd", "adam"), options=None, **changes):
        plan = studies.compare(arms, linear_problem(**changes), dry_run=True, **options or {})
        keys = [entry.settings[0].key for entry in plan.design.arms.values()]
        model = Models(plan.problem, seeds=1).description
        return fingerprint.of_problem(plan.problem), model, *keys

    variants = [
        dict,
        lambda: {"train": (X, Y)},
        lambda: {"train": (X, np.where(Y.max() == Y, 0, Y))},
        lambda: {"validation": (X, Y)},
        lambda: {"batch_size": None},
        lambda: {"loss": "mae"},
        lambda: {"loss": keras.losses.Huber(1.0)},
        lambda: {"loss": keras.losses.Huber(2.0)},
        lambda: {"loss": lambda y, out: (y - out) ** 2},
        lambda: {"loss": lambda y, out: (y - out) ** 4},
        lambda: {"metrics": [keras.metrics.MeanAbsoluteError()]},
        lambda: {"build_model": stack(activation="tanh")},
        lambda: {"build_model": stack(lambda: keras.layers.Dropout(0.1))},
        lambda: {"build_model": stack(lambda: keras.layers.Dropout(0.2))},
        lambda: {"build_model": stack(lambda: keras.layers.ActivityRegularization(0.1))},
        lambda: {"build_model": stack(lambda: keras.layers.Lambda(lambda x: x + 1))},
        lambda: {"build_model": stack(lambda: keras.layers.Lambda(lambda x: x + 2))},
        lambda: {"build_model": stack(lambda: keras.layers.Pipeline([keras.layers.Rescaling(2)]))},
        lambda: {"build_model": stack(lambda: keras.layers.Pipeline([keras.layers.Rescaling(3)]))},
        lambda: {"build_model": custom(1)},
        lambda: {"build_model": custom(2)},
        lambda: {"build_model": custom(2, private=2)},
        lambda: {"build_model": wired(False)},
        lambda: {"build_model": wired(True)},
        lambda: {"build_model": wired(True, factor=3)},
        *(lambda n=n: {"build_model": penalised(n)} for n in (1e-4, 1)),
        *(lambda n=n: {"loss": Power(n)} for n in (2, 4)),
        *(
            lambda kind=kind, n=n: {"loss": reading(kind(n))}
            for kind in (
                Slotted,
                range,
                lambda n: functools.partial(pow, n),
                lambda n: functools.update_wrapper(functools.partial(penalised, n), penalised),
                lambda n: pd.Series([n]),
                lambda n: pathlib.Path(str(n)),
                lambda n: types.SimpleNamespace(sizes=[n]),
            )
            for n in (1, 2)
        ),
        lambda: {"arms": ["sgd", "adam:epsilon=0.1"]},
        lambda: {"test": (X, Y)},
        lambda: {"class_weight": {0: 2}},
        lambda: {"loss_weights": [2.0]},
        *(
            lambda n=n: {"callbacks": lambda: [keras.callbacks.EarlyStopping(patience=n)]}
            for n in (1, 2)
        ),
        lambda: {"options": {"epochs": 4}},
        lambda: {"options": {"beta_1": 0.5}},
        lambda: {"options": {"schedules": "cosine"}},
    ]
    first, again = ([study(**variant()) for variant in variants] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(variants)


def test_what_only_shows_in_the_loss_counts_unless_it_is_rounding(store, monkeypatch):
    def study(value):
        monkeypatch.setenv("FACTOR", value)
        problem = linear_problem(
            loss=lambda y, out: float(os.getenv("FACTOR")) * (y - out) ** 2, epochs=1
        )
        return studies.compare(
            ["sgd", "sgd:clipvalue=1"], problem, learning_rates=0.01, seeds=1, **QUIET
        )

    first, rounded, changed = (set(study(v).runs["run_id"]) for v in ("1", "1.0002", "1.1"))
    assert first == rounded
    assert not first & changed


def test_a_run_that_improved_has_not_diverged(store):
    x = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
    y = np.where(x[:, :1] > 1.75, 50, 0).astype("float32")
    problem = linear_problem(
        build_model=lambda: keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")]
        ),
        train=(x, y),
        validation=(x, y),
        batch_size=16,
    )
    result = studies.compare(["sgd", "adam"], problem, learning_rates=0.01, seeds=8, **QUIET)
    assert 0 in result.curves("sgd", "loss", 0.01).iloc[0].to_numpy()
    assert set(result.runs["state"]) == {"finished"}


def test_a_shared_backbone_starts_every_run_as_given_and_ends_so(store):
    backbone = stack(keras.layers.BatchNormalization)()
    given = backbone.get_weights()
    problem = linear_problem(
        build_model=lambda: keras.Sequential([keras.Input((4,)), backbone]), batch_size=None
    )
    result = studies.compare(["sgd", "adam"], problem, learning_rates=0.1, seeds=3, **QUIET)
    for arm in ("sgd", "adam"):
        assert_allclose(result.losses[arm], result.losses[arm][0, 0], rtol=1e-5)
    for now, before in zip(backbone.get_weights(), given, strict=True):
        assert_array_equal(now, before)


def test_a_design_of_any_size_fits_mlflows_tags(store):
    arms = {uuid.uuid4().hex + uuid.uuid4().hex: "sgd" for _ in range(96)}
    design = studies.compare(arms, linear_problem(), dry_run=True).design
    design.study, experiment_id = "abcdef000001", store.experiment_id("large")
    for design.seeds in (1, 2, 3):
        designs.save(store, experiment_id, design)
        assert designs.find(store, "large", None) == (experiment_id, design)
    assert max(map(len, store.client.get_experiment(experiment_id).tags.values())) == 5000


def test_adding_an_arm_or_a_setting_reuses_the_other_runs(store):
    def run(*arms, **options):
        return studies.compare(arms, linear_problem(), seeds=2, **QUIET, **options)

    two, three = run("sgd", "adam"), run("sgd", "lion", "adam")
    assert set(two.runs["run_id"]) < set(three.runs["run_id"])
    assert len(stored_runs(store)) == len(three.runs)
    linked = store.client.search_runs([three.records.experiment_id], three.records.query)
    assert len(linked) == len(three.runs)
    assert list(studies.load(two.design.study).table.index) == ["sgd", "adam"]
    tuned = run("sgd", "adam", tune={"beta_2": [0.999, 0.9]})
    assert set(two.runs.query("arm == 'sgd'")["run_id"]) < set(tuned.runs["run_id"])
    assert set(two.runs.query("arm == 'adam'")["run_id"]) & set(tuned.runs["run_id"])


def test_the_experiment_that_mlflow_was_told_is_used(store, monkeypatch):
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    chosen = mlflow.set_experiment("chosen for a study").experiment_id
    result = studies.compare(
        ["sgd", "adam"], linear_problem(), learning_rates=0.1, seeds=1, **QUIET
    )
    assert result.records.experiment_id == chosen


def test_one_compiled_model_for_every_run_is_refused_untouched(store):
    (model := stack()()).compile("adagrad", "mse")
    with pytest.raises(studies.StudyError, match="new model on every call"):
        studies.ablate(linear_problem(build_model=lambda: model), **QUIET)
    assert isinstance(model.optimizer, keras.optimizers.Adagrad)


def test_a_large_model_is_alive_only_once(store, monkeypatch):
    alive, counts = weakref.WeakSet(), []

    def build():
        counts.append(len(alive))
        alive.add(model := stack()())
        return model

    monkeypatch.setattr("keras_optim.studies.run.models.LARGE", 0)
    problem = linear_problem(build_model=build)
    studies.compare(["sgd", "adam"], problem, learning_rates=0.1, seeds=3, **QUIET)
    assert counts == [0] * 5


@pytest.mark.parametrize(
    "train",
    [(pd.DataFrame(X), pd.DataFrame(Y)), (X.tolist(), Y.tolist()), [X.astype("float64"), Y]],
    ids=["pandas", "lists", "float64"],
)
def test_forms_of_arrays(train):
    assert_array_equal(np.hstack(linear_problem(train=train).train), np.hstack([X, Y]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": (X, Y[:5])}, r"number of rows: \[32, 5\]"),
        ({"train": (X * np.nan, Y)}, "NaN"),
        ({"train": (X.astype(int).astype("datetime64[s]"), Y)}, "Encode them"),
        ({"train": (["a", None], Y[:2])}, "mixes text"),
        ({"callbacks": [keras.callbacks.EarlyStopping()]}, "must be a function"),
        ({"callbacks": lambda: ["early"]}, "list of Keras callbacks"),
        ({"class_weight": {"cat": 2}}, "numbers of classes"),
        ({"test": (X[:, :3], Y)}, "trial step"),
        ({"train": iter([])}, "only once"),
        ({"validation": None}, "`validation` must be"),
        ({"validation": (X[:, :3], Y)}, "trial step"),
        ({"train": (X[:, :3], Y)}, "Building 'line'"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"loss": "mean_error"}, "mean_error"),
        ({"loss": lambda y, out: out * np.nan}, "nan from the start"),
        ({"build_model": lambda: 1 / 0}, "`build_model`.*ZeroDivisionError"),
        ({"build_model": lambda: None}, "not NoneType"),
    ],
)
def test_a_mistake_in_a_problem_shows_before_any_run(store, changes, message):
    with pytest.raises(ValueError, match=message):
        studies.ablate(linear_problem(**changes), **QUIET)
    assert not stored_runs(store)


@pytest.mark.parametrize(
    ("optimizer", "modes"),
    [("adamax", ["first", "none"]), ("lamb:weight_decay=0.1", ["both", "first", "second", "none"])],
)
def test_the_family_is_ablated_in_the_modes_that_it_has(optimizer, modes):
    assert list(studies.ablate(linear_problem(), optimizer=optimizer, dry_run=True).arms) == modes
