"""`state_dtype`: what it saves, and what it must not lose."""

import copy

import h5py
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import Adam, Update
from keras_optim.optimizers import BY_NAME
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    small_model,
    sparse,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.cases import every_optimizer, every_way, label
from tests.optimizers.reference import Reference

every_storage = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


@keras.saving.register_keras_serializable("tests")
class Remember(keras_optim.Optimizer):
    """A user's own rule, which keeps the gradient and, for one of zeros, what it had."""

    def initial_slots(self):
        return {"last": 0.0}

    def rule(self, gradient, slots, step):
        return Update(0.0, last=keras_optim.ops.where(step.count == 1, gradient, slots["last"]))


def stored(values, steps=1, **options):
    optimizer, variable = Remember(**options), weight(np.zeros(np.shape(values)))
    for _ in range(steps):
        optimizer.apply([tensor(values)], [variable])
    return array(optimizer.slots(variable)["last"])


@every_way
@settings(max_examples=8)
@given(seed=st.integers(0, 999), octaves=st.sampled_from([0, 3, 14]), has_signs=st.booleans())
@pytest.mark.triton
def test_a_byte_keeps_three_bits_or_more_at_any_scale(seed, octaves, has_signs, way):
    random = np.random.default_rng(seed)
    values = 2.0 ** (random.uniform(0, octaves, (7, 11)) + random.integers(-90, 90))
    values *= random.choice([0, 1, -1 if has_signs else 1], values.shape)
    once = stored(values, state_dtype="int8", **way)
    assert_allclose(once, values, rtol={0: 2**-6, 3: 2**-5, 14: 2**-3}[octaves], atol=0)
    assert_array_equal(stored(values, 3, state_dtype="int8", **way), once)


@every_way
@every_storage
@pytest.mark.oldest
@pytest.mark.triton
def test_rounding_is_right_on_average_and_the_same_in_every_way(state_dtype, way):
    values = np.tile([1.003, -0.0171], 2048)
    kept = stored(values, state_dtype=state_dtype, **way)
    assert_allclose(kept.reshape(-1, 2).mean(0), values[:2], rtol=2e-4)
    assert_array_equal(kept, stored(values, state_dtype=state_dtype, fused=False))


@every_storage
def test_nan_stays_nan(state_dtype):
    assert np.isnan(stored([1.0, np.nan], state_dtype=state_dtype)[1])


@every_optimizer
@every_storage
def test_every_optimizer_stays_near_its_formula(name, state_dtype):
    random = np.random.default_rng(0)
    start = random.normal(size=(8, 8)).astype("float32")
    options = {"initial_distance": 1.0} if name == "prodigy" else {}
    variable, reference = weight(start), Reference(name, options, [start], 0.01)
    optimizer = BY_NAME[name](0.01, state_dtype=state_dtype, **options)
    for gradient in random.normal(0.5, 1, (12, 8, 8)).astype("float32"):
        optimizer.apply([tensor(gradient)], [variable])
        reference.apply([gradient])
    error, travelled = (np.linalg.norm(reference.weights[0] - w) for w in (array(variable), start))
    assert error < 0.1 * travelled


def bytes_of(arrays):
    return sum(each.nbytes for each in arrays)


@pytest.mark.parametrize(("dtype", "most"), [("float32", 2.2), ("bfloat16", 3.2)])
def test_bytes_for_each_weight_in_memory_and_on_disk(dtype, most):
    model = keras.Sequential(
        [keras.Input((4,)), *(keras.layers.Dense(n, dtype=dtype) for n in (400, 400, 1))]
    )
    model.compile(Adam(state_dtype="int8"), "mse")
    fit(model)
    model.save_weights("model.weights.h5")
    assert (
        bytes_of(each.numpy() for each in model.optimizer.variables) <= most * model.count_params()
    )
    with h5py.File("model.weights.h5") as file:
        assert bytes_of(file["optimizer/vars"].values()) <= most * model.count_params()


def train(optimizer, variable, gradients):
    step = stepper(optimizer, [variable], compiled=BACKEND != "torch")
    for gradient in gradients:
        step([tensor(gradient, variable.dtype)])
    return array(variable)


@every_storage
def test_a_second_moment_decays_slowly(state_dtype):
    """A step's change is far below one level, where rounding to the nearest would freeze it."""
    optimizer, variable = Adam(0.0, state_dtype=state_dtype), weight(np.zeros(64))
    first = np.geomspace(1, 100, 64)
    train(optimizer, variable, [first, *[np.zeros(64)] * 1500])
    ratios = array(optimizer.slots(variable)["second_moment"]) / (0.001 * first**2 * 0.999**1500)
    assert ratios.mean() == pytest.approx(1, abs=0.03)
    assert ratios == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize(("outlier", "tolerance"), [(1e3, 0.1), (1e9, None)])
def test_an_outlier_neither_stops_nor_blows_up_its_block(outlier, tolerance):
    gradients = np.random.default_rng(0).normal(1, 0.5, (60, 32)) * np.r_[outlier, np.ones(31)]
    compact, exact = (
        train(Adam(0.01, state_dtype=d), weight(np.zeros(32)), gradients) for d in ("int8", None)
    )
    assert (np.abs(compact) < 1.2 * np.abs(exact)).all()
    if tolerance:
        assert_allclose(compact, exact, rtol=tolerance)


def hard_gradients(family, seed):
    """One block of 32, for 120 steps."""
    random = np.random.default_rng(seed)
    gradients = random.normal(1, 0.5, (120, 32)) * random.choice([-1, 1], 32)
    if family == "outlier":
        gradients[:, random.integers(32)] *= 10 ** random.uniform(3, 8)
    elif family == "spread":
        gradients *= random.permutation(np.geomspace(1e-4, 1e4, 32))
    elif family == "spike":
        gradients[random.integers(30), random.integers(32)] = 1e8
    else:
        gradients[:] = gradients[0]
    return gradients


HARD = [
    ("adam", {}),
    ("adam", {"amsgrad": True}),
    ("rmsprop", {"centered": True}),
    *(
        (name, {})
        for name in ("adabelief", "adamax", "yogi", "adagrad", "lion") * (BACKEND == "torch")
    ),
]


@every_storage
@pytest.mark.parametrize(("name", "options"), HARD, ids=label)
@settings(max_examples=8 if BACKEND == "torch" else 3)
@given(st.sampled_from(["outlier", "spread", "spike", "constant"]), st.integers(0, 99))
def test_hard_gradients_move_weights_as_in_float32(name, options, state_dtype, family, seed):
    gradients, ends = hard_gradients(family, seed), []
    for dtype in (state_dtype, None):
        optimizer = BY_NAME[name](0.01, state_dtype=dtype, **options)
        ends.append(train(optimizer, weight(np.zeros(32)), gradients))
    assert_allclose(*ends, rtol=0.25, atol=0.02)


@pytest.mark.parametrize("lazy", [False, True])
def test_rarely_seen_rows_of_an_embedding(lazy):
    """Four rows share each block. Row 0 is in every batch, and row 1 in one of fifty."""
    random, ends = np.random.default_rng(0), []
    batches = [
        ([0, 1] if n % 50 == 0 else [0, 0], random.normal(1, 0.3, (2, 8))) for n in range(150)
    ]
    for state_dtype in ("int8", None):
        table, optimizer = weight(np.zeros((4, 8))), Adam(0.01, lazy=lazy, state_dtype=state_dtype)
        step = stepper(optimizer, [table], compiled=BACKEND != "torch")
        for rows, values in batches:
            step([sparse(rows, values, (4, 8))])
        ends.append(array(table))
    assert_allclose(*ends, rtol=0.15, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_byte_of_remainder_adds_up_tiny_steps(dtype):
    end = train(
        keras_optim.SGD(2e-5, state_dtype="int8"), weight(np.ones(64), dtype), [np.ones(64)] * 400
    )
    assert end == pytest.approx(0.992, abs=2**-9 if dtype == "bfloat16" else 2**-12 + 2e-5)


@every_storage
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.oldest
def test_resuming_is_exact(state_dtype, dtype):
    model = small_model(Adam(0.05, state_dtype=state_dtype, use_ema=True), dtype)
    fit(model)
    resumed = copy.deepcopy(model)
    for each in (model, resumed):
        fit(each)
    assert_same_weights(resumed, model)


@pytest.mark.filterwarnings("error:.*afresh")
@pytest.mark.parametrize(
    ("saved", "loaded"), [(None, "int8"), ("int8", None), ("int8", "bfloat16")]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_converts_on_loading(saved, loaded, dtype):
    source, model = (small_model(Adam(0.05, state_dtype=each), dtype) for each in (saved, loaded))
    fit(source)
    source.save_weights("model.weights.h5")
    model.load_weights("model.weights.h5")
    model.optimizer.build(model.trainable_weights)
    for old, new in zip(source.weights, model.weights, strict=True):
        for name, slot in source.optimizer.slots(old).items():
            assert_allclose(
                array(model.optimizer.slots(new)[name]), array(slot), rtol=2**-3 if loaded else 0
            )
    assert int(model.optimizer.iterations) == 4


def test_a_bad_storage_is_refused():
    with pytest.raises(ValueError, match=r"`state_dtype` must be one of.*'int4'"):
        Adam(state_dtype="int4")
