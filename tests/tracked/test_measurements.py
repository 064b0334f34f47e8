"""What our optimizers measure in their step, against gradients and weights taken by hand."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.tracking import MLflowLogger
from keras_optim.tracking.callback.layers import MOST_LAYERS, Layers
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    regression,
    small_model,
    sparse,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.cases import make
from tests.optimizers.reference import Reference
from tests.tracked.support import history
from tests.tracked.test_logger import Logged, weight_path

SHAPES = {"first/kernel": (5, 5), "first/bias": (5,), "last/bias": (3,)}


def named_weights(starts):
    weights = []
    for path, start in zip(SHAPES, starts, strict=True):
        with keras.name_scope(path.partition("/")[0]):
            weights.append(weight(start, name=path.partition("/")[2]))
    return weights


def draws(count):
    random = np.random.default_rng(0)
    return [
        [random.normal(size=x).astype("float32") for x in SHAPES.values()] for _ in range(count)
    ]


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(each, dtype="float64")) for each in arrays))


def tracked(store, optimizer, batches, compiled=False):
    """Returns a function from a metric's name to its points."""
    weights, logger = named_weights(draws(1)[0]), MLflowLogger()
    step = stepper(optimizer, weights, compiled)
    with logger.track(optimizer) as loop:
        for batch in batches:
            step([each if each is None else tensor(each) for each in batch])
            loop.step(loss=1.0)
    return lambda key: history(store, logger.run_id, key)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {"weight_decay": 0.5, "global_clipnorm": 1.0, "loss_scale_factor": 4.0}),
        ("muon", {"weight_decay": 0.5, "adam_weight_decay": 0.1}),
        ("prodigy", {"weight_decay": 0.5, "initial_distance": 0.5}),
        ("lookahead+schedulefreeadamw", {"weight_decay": 0.5, "sync_period": 2}),
    ],
)
def test_norms_are_of_the_raw_gradient_and_of_the_change_without_decay(store, name, options):
    start, *batches = draws(5)
    logged, reference = (
        tracked(store, make(name, 0.1, **options), batches),
        Reference(name, options, start, 0.1),
    )
    for step, batch in enumerate(batches, 1):
        before = list(reference.weights)
        reference.apply(batch)
        changes = [
            w - s.weight - s.decay for w, s in zip(reference.weights, reference.slots, strict=True)
        ]
        gradients = [each / options.get("loss_scale_factor", 1) for each in batch]
        expected = {
            "gradient_norm": norm(gradients),
            "gradient_norm/first": norm(gradients[:2]),
            "update_norm": norm(changes),
            "update_ratio/last": norm(changes[2:]) / norm(before[2:]),
        }
        assert {key: logged(key)[step] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("clipping", ["global_clipnorm", "clipnorm", "clipvalue"])
def test_the_share_of_clipped_updates(store, clipping):
    batches = [[each * factor for each in draws(1)[0]] for factor in (1, 100, 1, 1)]
    logged = tracked(store, keras_optim.SGD(**{clipping: 20.0}), batches, compiled=True)
    assert logged("clipped_share") == pytest.approx({1: 0, 2: 1 / 2, 3: 1 / 3, 4: 1 / 4})


def test_accumulation_skips_and_missing_gradients(store):
    batches = draws(6)
    batches[2][0][0, 0] = np.nan
    batches[4][2] = batches[5][2] = None
    optimizer = keras_optim.SGD(1.0, gradient_accumulation_steps=2, skip_nonfinite=True)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        logged = tracked(store, optimizer, batches)
    first, last = (
        norm((a + b) / 2 for a, b in zip(*batches[i : i + 2], strict=True) if a is not None)
        for i in (0, 4)
    )
    assert logged("gradient_norm") == pytest.approx({2: first, 4: np.nan, 6: last}, nan_ok=True)
    assert logged("update_norm") == pytest.approx({2: first, 4: 0, 6: last})
    assert logged("skipped_updates") == {2: 0, 4: 1, 6: 1}


def test_a_sparse_gradient(store):
    optimizer, table, logger = keras_optim.SGD(0.5), weight(np.ones((9, 2))), MLflowLogger()
    with logger.track(optimizer) as loop:
        optimizer.apply([sparse([1, 1], [[1, 3], [2, 1]], (9, 2))], [table])
        loop.step(loss=1.0)
    metrics = store.client.get_run(logger.run_id).data.metrics
    assert (metrics["gradient_norm"], metrics["update_norm"]) == pytest.approx((5, 2.5))


def test_the_rates_in_effect_and_scheduled_options(store):
    optimizer = keras_optim.ScheduleFreeAdamW(
        0.01, warmup_steps=20, weight_decay=keras_optim.schedules.linear_warmup(0.4, 4)
    )
    optimizer.add_group(var_names="last", rate_multiplier=0.1, name="head")
    logged = tracked(store, optimizer, draws(2))
    assert logged("learning_rate") == pytest.approx({1: 0.0005, 2: 0.001})
    assert logged("learning_rate/head") == pytest.approx({1: 0.00005, 2: 0.0001})
    assert logged("weight_decay") == pytest.approx({1: 0.1, 2: 0.2})

    start, reference = draws(1)[0], Reference("prodigy", {}, draws(1)[0], 0.5)
    logged, distances = (
        tracked(store, keras_optim.Prodigy(0.5), [[0 * x + 1 for x in start]] * 2),
        [1e-6],
    )
    reference.apply([0 * x + 1 for x in start])
    distances.append(reference.options.shared["d"])
    assert list(logged("distance").values()) == pytest.approx(distances)
    assert list(logged("learning_rate").values()) == pytest.approx(
        [0.5 * each for each in distances]
    )


@pytest.mark.oldest
@pytest.mark.parametrize("steps_per_execution", [1, 100])
def test_a_spike_between_the_sampled_steps_is_seen(store, steps_per_execution):
    """With a zero weight and a linear loss, the gradient is the input."""
    x = np.ones((200, 1), "float32")
    x[109] = 1000
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, name="only")]
    )
    model.compile(keras_optim.SGD(0.5), lambda _, out: out, steps_per_execution=steps_per_execution)
    model.fit(x, x, 1, shuffle=False, verbose=0, callbacks=[logger := MLflowLogger()])
    assert store.client.get_run(logger.run_id).data.metrics["update_norm_peak"] == 500
    norms = history(store, logger.run_id, "gradient_norm")
    if steps_per_execution == 1:
        assert norms == dict(enumerate(x[:, 0], 1))
        assert history(store, logger.run_id, "gradient_norm/only")[110] == 1000
    else:
        assert list(norms) == [*range(37, 101), *range(137, 201)]


@pytest.mark.oldest
def test_a_model_that_has_trained_is_measured_and_afterwards_is_not(store):
    model, plain = (small_model(keras_optim.Adam(0.05)) for _ in range(2))
    fit(model)
    keep, path = weight_path(model)
    logged = Logged(store, model, keep)
    assert_allclose(
        list(logged["update_norm"].values()), np.linalg.norm(np.diff(path, axis=0), axis=1), 1e-4
    )
    fit(model), fit(plain, 3)
    assert array(model.optimizer.engine.state.measured_updates) == 4
    assert_same_weights(model, plain, 1e-6)


def test_a_loop_whose_step_was_compiled_earlier(store):
    optimizer, variable, logger = keras_optim.SGD(0.5), weight(), MLflowLogger()
    step = stepper(optimizer, [variable])
    step([tensor(1.0)])

    def train():
        with logger.track(optimizer) as loop:
            step([tensor(3.0)])
            loop.step(loss=1.0)
        return store.client.get_run(logger.run_id).data.metrics

    if BACKEND != "tensorflow":
        assert train()["gradient_norm"] == 3
        return
    with pytest.warns(UserWarning, match="compiled before the logger"):
        assert train()["learning_rate"] == 0.5


def test_keras_optimizers_get_their_layers_ratios(store):
    model = small_model(keras.optimizers.SGD(0.1))
    before = model.get_weights()
    logged = Logged(store, model, batch_size=32)
    changes = [new - old for new, old in zip(model.get_weights(), before, strict=True)]
    expected = norm(changes[:2]) / norm(before[:2])
    assert logged[f"update_ratio/{model.layers[0].name}"] == pytest.approx({1: expected}, rel=1e-4)


def test_minimize_is_logged_as_itself(store):
    model, logger = small_model(keras_optim.Adam()), MLflowLogger()
    result = keras_optim.minimize(
        model, *regression(), max_iterations=5, callbacks=[logger], verbose=0
    )
    run = store.client.get_run(logger.run_id)
    assert (run.data.params["optimizer"], run.info.status) == ("L-BFGS-B", "FINISHED")
    assert history(store, logger.run_id, "loss") == dict(enumerate(result.history["loss"], 1))


@pytest.mark.once
def test_a_large_model_is_logged_by_blocks_or_by_runs_of_layers():
    blocks = [f"gpt/block_{b}/{part}/kernel" for b in range(40) for part in ("attention", "mlp")]
    assert Layers(blocks[:4]).names == [
        "block_0/attention",
        "block_0/mlp",
        "block_1/attention",
        "block_1/mlp",
    ]
    assert Layers(blocks).names == [f"block_{number}" for number in range(40)]
    flat = Layers([f"dense_{number}/kernel" for number in range(3000)])
    assert (len(flat.names), flat.names[0]) == (MOST_LAYERS, "dense_0 to dense_46")
    assert flat.norms(np.ones(3000))[0] == pytest.approx(47**0.5)
