"""The weight that the user sees is the truth, whatever else has changed it."""

import gc
import pickle

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import AveragedWeights, ScheduleFreeAdamW
from keras_optim.optimizers import BY_NAME
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    regression,
    run_python,
    small_model,
    tensor,
    weight,
)
from tests.optimizers.cases import every_way, make
from tests.optimizers.reference import Reference

SHADOWING = ["schedulefreeadamw", "prodigy", "lookahead+sgd", "swa+adam"]
SHAPES = [(4, 3), (3,)]


@pytest.mark.parametrize("name", [*SHADOWING, *(BY_NAME if BACKEND == "torch" else ["adam"])])
@settings(max_examples=4 if BACKEND == "torch" else 2)
@given(
    st.lists(
        st.sampled_from(["step", "step", "assign", "save", "average"]), min_size=8, max_size=12
    ),
    st.sampled_from(["float32", "bfloat16"]),
    st.sampled_from([{}, {"weight_decay": 0.1}, {"global_clipnorm": 0.5, "skip_nonfinite": True}]),
    st.integers(0, 99),
)
def test_any_sequence_of_steps_assignments_and_loads(name, actions, dtype, options, seed):
    random = np.random.default_rng(seed)

    def draw(shape):
        # Sixteenths, which both dtypes hold exactly.
        return random.integers(1, 32, shape) * random.choice([-1, 1], shape) / 16

    own = {
        "soap": {"max_precondition_dim": 1},
        "prodigy": {"initial_distance": 0.5},
        "lookahead+sgd": {"sync_period": 2},
        "swa+adam": {"average_period": 1},
    }
    options = options | own.get(name, {})
    starts = list(map(draw, SHAPES))
    weights = [weight(start, dtype, name) for start, name in zip(starts, "ab", strict=True)]
    optimizer, reference = make(name, 0.05, **options), Reference(name, options, starts, 0.05)

    def compare(expected):
        for variable, values in zip(weights, expected, strict=True):
            # An assigned bfloat16 stands for any number that rounds to it.
            tolerance = {"rtol": 2**-7, "atol": 2**-8} if dtype == "bfloat16" else {"atol": 2e-5}
            assert_allclose(array(variable), values, **tolerance)

    for action in ["step", *actions, "step"]:
        if action == "step":
            gradients = [draw(shape) * 2.0 ** random.integers(-12, 2, shape) for shape in SHAPES]
            optimizer.apply([tensor(each, dtype) for each in gradients], weights)
            reference.apply(gradients)
        elif action == "assign":
            index = random.integers(2)
            # No element keeps its value, since that would be no change to it.
            value = -np.sign(array(weights[index]) + 1e-9) * abs(draw(SHAPES[index]))
            weights[index].assign(tensor(value, dtype))
            reference.assign(index, value)
        elif action == "save":
            optimizer = pickle.loads(pickle.dumps(optimizer))
            optimizer.build(weights)
        else:
            with optimizer.averaged_weights():
                compare(reference.averaged())
        compare(reference.weights)


@pytest.mark.triton
@every_way
@pytest.mark.parametrize("name", ["schedulefreeadamw", "lookahead+sgd"])
def test_weights_that_are_set_back_stay(name, way):
    optimizer, variable = make(name, 0.1, **way), weight(np.ones(40))
    for _ in range(8):
        optimizer.apply([tensor(np.ones(40))], [variable])
    variable.assign(np.full(40, 3, "float32"))
    for _ in range(8):
        optimizer.apply([tensor(np.zeros(40))], [variable])
    with optimizer.averaged_weights():
        assert_array_equal(array(variable), 3)


@every_way
@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_remainder_of_a_half_belongs_to_its_own_value(dtype, state_dtype, way):
    optimizer, variable = keras_optim.SGD(1.0, state_dtype=state_dtype, **way), weight(100, dtype)
    for gradient in (0.03, np.nan):
        optimizer.apply([tensor(gradient)], [variable])
        variable.assign(tensor(0, dtype))
        optimizer.apply([tensor(0.0)], [variable])
        assert array(variable) == 0


def test_a_moving_average_gets_over_a_nan():
    optimizer, variable = keras_optim.SGD(1.0, use_ema=True), weight()
    optimizer.apply([tensor(np.nan)], [variable])
    variable.assign(2.0)
    optimizer.apply([tensor(0.0)], [variable])
    with optimizer.averaged_weights():
        assert array(variable) == 2


def test_schedule_free_keeps_a_constraint():
    """The best weights on the unit sphere follow from a ridge regression."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_constraint=keras.constraints.MaxNorm(1))
    model, (x, y) = keras.Sequential([keras.Input((4,)), layer]), regression()
    model.compile(ScheduleFreeAdamW(0.02), "mse", steps_per_execution=8)
    model.fit(np.tile(x, (40, 1)), np.tile(y, (40, 1)), 4, verbose=0, shuffle=False)
    ridges = (np.linalg.solve(x.T @ x + c * np.eye(4), x.T @ y) for c in np.arange(1, 300))
    best = next(each for each in ridges if np.linalg.norm(each) <= 1)
    assert np.linalg.norm(array(layer.kernel)) <= 1 + 1e-6
    assert model.evaluate(x, y, verbose=0) < 1.15 * np.mean((x @ best - y) ** 2)


def with_adapter():
    model = small_model()
    model.layers[0].enable_lora(2)
    model.layers[0].bias.trainable = model.layers[1].trainable = False
    model.compile(keras_optim.AdamW(0.05), "mse")
    return model


@pytest.mark.oldest
@pytest.mark.parametrize("route", ["load_model", "load_weights", "compiled later"])
def test_adapters_go_on_learning_after_a_load(route):
    """Keras merges them into the kernel on saving, and loads both factors as zeros."""
    fit(saved := with_adapter())
    saved.save("model.keras")
    if route == "load_model":
        model = keras.saving.load_model("model.keras")
    else:
        (model := with_adapter()).load_weights("model.keras")
    if route == "compiled later":
        model.compile(keras_optim.SGD(0.1), "mse")
    x = regression()[0]
    assert_allclose(array(model(x)), array(saved(x)), atol=1e-6)
    before = array(model.layers[0].kernel)
    fit(model)
    assert abs(array(model.layers[0].kernel) - before).max() > 1e-3


@pytest.mark.parametrize(
    "make_optimizer", [ScheduleFreeAdamW, lambda: keras_optim.Adam(0.05, use_ema=True)]
)
def test_the_variables_alone_carry_a_run_that_holds_its_average(make_optimizer):
    """This is all that Orbax, `tf.train.Checkpoint` and `get_weights` save."""
    saved, model, copies = small_model(make_optimizer()), small_model(make_optimizer()), []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: copies.append(
            [v.numpy() for v in (*saved.weights, *saved.optimizer.variables)]
        )
    )
    fit(saved, 2, callbacks=[AveragedWeights(), keep])
    model.optimizer.build(model.trainable_weights)
    for variable, value in zip(
        [*model.weights, *model.optimizer.variables], copies[0], strict=True
    ):
        variable.assign(value)
    fit(model, callbacks=[AveragedWeights()])
    assert_same_weights(model, saved)


@pytest.mark.parametrize("container", [list, lambda each: {"inner": each}])
def test_optimizers_in_containers_are_found(container):
    model, optimizer, variable = small_model(keras_optim.SGD()), ScheduleFreeAdamW(0.1), weight()
    for gradient in (1.0, -3.0):
        optimizer.apply([tensor(gradient)], [variable])
    with optimizer.averaged_weights():
        average = array(variable)
    model.others = container([optimizer])
    fit(model, callbacks=[AveragedWeights()])
    assert array(variable) == average


def test_layers_are_found_after_the_heap_is_frozen():
    layer = keras.layers.MultiHeadAttention(4, 2)
    layer.build((1, 3, 16), (1, 3, 16))
    layer.query_dense.enable_lora(2)
    gc.freeze()
    shapes = keras_optim.Muon().matrix_shapes(layer.trainable_weights)
    found = {"/".join(path.split("/")[-2:]): shape for path, shape in shapes.items()}
    assert (found["key/kernel"], found["attention_output/kernel"]) == ((16, 8), (8, 16))
    assert [shape for path, shape in found.items() if "lora_kernel_a" in path] == [(16, 8)]


@pytest.mark.once
def test_also_when_the_model_is_older_than_our_import():
    code = """
    import gc, keras
    layer = keras.layers.MultiHeadAttention(4, 2)
    layer.build((1, 3, 16), (1, 3, 16))
    gc.freeze()
    import keras_optim
    print(*keras_optim.Muon().matrix_shapes(layer.weights[:1]).values(), gc.get_freeze_count() > 0)
    """
    assert run_python(code, KERAS_BACKEND="jax").strip() == "(16, 8) True"
