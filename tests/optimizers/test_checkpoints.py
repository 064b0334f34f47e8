import copy
import json
import pickle
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import Adam, Momentum
from keras_optim.optimizers import BY_NAME
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    run_python,
    small_model,
    tensor,
    weight,
)
from tests.optimizers.cases import every_optimizer

FIXTURES = Path(__file__).parent / "checkpoints"


def trained(optimizer, **arguments):
    model = small_model(optimizer, **arguments)
    fit(model)
    return model


def busy_adam():
    """After one epoch of four batches, this is in the middle of accumulating."""
    schedule = keras_optim.schedules.linear_warmup(0.05, 3)
    return Adam(schedule, weight_decay=0.1, gradient_accumulation_steps=3, use_ema=True)


def state_of(optimizer):
    return [array(variable).tolist() for variable in optimizer.variables], optimizer.get_config()


@every_optimizer
def test_state_survives_a_keras_file(name):
    model = small_model(BY_NAME[name](0.05))
    model.optimizer.apply([keras.ops.ones(each.shape) for each in model.weights], model.weights)
    model.save("model.keras")
    assert state_of(keras.saving.load_model("model.keras").optimizer) == state_of(model.optimizer)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.oldest
def test_every_route_resumes_exactly(dtype):
    model = trained(busy_adam(), dtype=dtype)
    model.save("model.keras")
    model.save_weights("model.weights.h5")
    untrained, used = small_model(busy_adam(), dtype), trained(busy_adam(), dtype=dtype)
    fit(used)
    for target in (untrained, used):
        target.load_weights("model.weights.h5")
    copies = [keras.saving.load_model("model.keras"), pickle.loads(pickle.dumps(model))]
    fit(model)
    for resumed in (untrained, used, *copies):
        fit(resumed)
        assert_same_weights(resumed, model)


@pytest.mark.parametrize("imports", ["keras_optim, keras", "keras, keras_optim"])
@pytest.mark.once
def test_a_fresh_process_needs_only_the_import(imports):
    trained(busy_adam()).save("model.keras")
    code = (
        f"import {imports}; print(int(keras.saving.load_model('model.keras').optimizer.iterations))"
    )
    assert run_python(code).strip() == "1"


def test_changed_options_are_part_of_the_state():
    model = trained(Adam(0.05))
    model.optimizer.beta_1, model.optimizer.learning_rate = 0.5, 0.01
    model.save_weights("model.weights.h5")
    resumed = small_model(Adam(0.05))
    resumed.load_weights("model.weights.h5")
    assert (resumed.optimizer.beta_1, resumed.optimizer.get_config()["learning_rate"]) == (
        0.5,
        0.01,
    )


def test_a_momentum_turned_down_to_zero_still_loads():
    model = trained(Momentum())
    model.optimizer.momentum = 0
    model.save("model.keras")
    assert array(keras.saving.load_model("model.keras").optimizer.iterations) == 4


@pytest.mark.parametrize("train_first", [False, True])
def test_exclusions_from_decay_are_kept(train_first):
    model = small_model()
    optimizer = keras_optim.SGD(0.1, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_list=model.weights[:1], var_names=["bias"])
    model.compile(optimizer, "mse")
    if train_first:
        fit(model)
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    for each in loaded.weights:
        each.assign(keras.ops.ones(each.shape))
    loaded.optimizer.apply([keras.ops.zeros(each.shape) for each in loaded.weights])
    assert [array(each).mean() for each in loaded.weights] == pytest.approx([1, 1, 0.9, 1])


def test_weights_that_are_not_frozen_keep_their_state():
    model = trained(Adam(0.05))
    model.layers[0].trainable = False
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    for old, new in zip(model.trainable_weights, loaded.trainable_weights, strict=True):
        expected = model.optimizer.slots(old)["second_moment"]
        assert_array_equal(array(loaded.optimizer.slots(new)["second_moment"]), array(expected))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_of_a_copy_of_the_optimizer_alone(duplicate):
    optimizer, variable = Momentum(0.1), weight()
    optimizer.apply([tensor(1.0)], [variable])
    duplicate(duplicate(optimizer)).apply([tensor(1.0)], [variable])
    assert array(variable) == pytest.approx(0.9 - 0.19)


MISFITS = [
    (Momentum, keras_optim.RMSprop, "saved by Momentum, but this is RMSprop"),
    (keras_optim.SGD, lambda: keras_optim.SGD(momentum=0.9), "momentum=0.0|no `velocity`"),
    (lambda: Momentum(learning_rate_placement="outside"), Momentum, "learning_rate_placement"),
    (Adam, lambda: Adam(bias_correction=False), "bias_correction='both'"),
    (lambda: Adam(use_ema=True), Adam, "use_ema"),
    (keras.optimizers.Adam, Adam, "Keras' own optimizers"),
]


def grouped(multiplier=0.5, pattern="bias"):
    optimizer = Adam()
    optimizer.add_group(var_names=pattern, rate_multiplier=multiplier)
    return optimizer


def undecayed(pattern):
    optimizer = keras_optim.AdamW(weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=[pattern])
    return optimizer


def cosine(steps):
    return Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        *MISFITS,
        (lambda: Adam(1e-2), lambda: Adam(1e-5, weight_decay=0.1), "learning_rate=1e-05.*decay"),
        (lambda: Adam(1e-2), lambda: cosine(4), "learning_rate='CosineDecay"),
        (lambda: cosine(4), lambda: cosine(5), "decay_steps=4"),
        (lambda: Adam(lambda: 0.1), lambda: Adam(lambda: 0.2), r"a function with .*0\.1"),
        (grouped, lambda: grouped(0.1), "groups"),
        (lambda: undecayed("bias"), lambda: undecayed("kernel"), "decayed differently"),
    ],
)
@pytest.mark.parametrize("is_built", [False, True])
def test_another_optimizer_starts_afresh_with_one_warning(saved, target, message, is_built):
    # Only the model that loads needs a compiled step, and tracing takes most of the time.
    source = trained(saved(), run_eagerly=BACKEND == "tensorflow", jit_compile=False)
    source.save_weights("model.weights.h5")
    model, expected = (small_model(target(), jit_compile=False) for _ in range(2))
    expected.set_weights(source.get_weights())
    if is_built:
        model.optimizer.build(model.trainable_weights)
    with pytest.warns(UserWarning, match=f"afresh.*({message}).*To keep the state") as caught:
        load_and_fit(model, "model.weights.h5")
    assert len([each for each in caught if "optimizer" in str(each.message)]) == 1
    fit(expected)
    assert_same_weights(model, expected)


def load_and_fit(model, path):
    model.load_weights(path)
    fit(model)


@pytest.mark.parametrize(("saved", "target", "message"), MISFITS)
def test_an_optimizer_that_has_stepped_refuses_and_the_advice_works(saved, target, message):
    source = trained(saved())
    source.save_weights("model.weights.h5")
    model = trained(target())
    before = state_of(model.optimizer)
    with pytest.raises(ValueError, match=f"({message}).*before `compile`"):
        model.load_weights("model.weights.h5")
    assert state_of(model.optimizer) == before

    uncompiled = small_model()
    uncompiled.load_weights("model.weights.h5")
    assert_same_weights(uncompiled, source)


def test_an_optimizer_that_has_stepped_keeps_its_rate_and_takes_state_that_fits():
    source = trained(Adam(0.1))
    source.save_weights("model.weights.h5")
    model = trained(Adam(0.001))
    with pytest.warns(UserWarning, match="keeps its own options.*learning_rate=0.1"):
        model.load_weights("model.weights.h5")
    assert model.optimizer.get_config()["learning_rate"] == 0.001
    assert moments(model) == moments(source)


def moments(model):
    slots = map(model.optimizer.slots, model.trainable_weights)
    return [array(each["second_moment"]).tolist() for each in slots]


@pytest.mark.filterwarnings("error:.*(afresh|keeps its own)")
@pytest.mark.parametrize(
    "make", [lambda: Adam(0.05), lambda: cosine(20)], ids=["number", "schedule"]
)
def test_a_rate_that_a_callback_lowered_resumes(make):
    model = small_model(make())
    lower = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)
    fit(model, 3, callbacks=[lower])
    model.save_weights("model.weights.h5")
    model.save("model.keras")
    keras.saving.load_model("model.keras").save_weights("again.weights.h5")
    fit(model)
    for path in ("model.weights.h5", "again.weights.h5"):
        resumed = small_model(make())
        load_and_fit(resumed, path)
        assert_same_weights(resumed, model)


def equal_layers(count, frozen, optimizer):
    layers = [keras.layers.Dense(4, "tanh", trainable=index != frozen) for index in range(count)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("frozen", [-1, None], ids=["the last", "none"])
@pytest.mark.oldest
def test_no_weight_gets_another_ones_state(count, frozen):
    source = equal_layers(count, 0, Adam(0.1))
    fit(source)
    source.save_weights("model.weights.h5")
    model = equal_layers(count, frozen and count - 1, Adam(0.1))
    model.load_weights("model.weights.h5")
    with pytest.warns(UserWarning, match="afresh.*no state for"):
        model.optimizer.build(model.trainable_weights)
    assert not np.concatenate([np.ravel(each) for each in moments(model)]).any()
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("name", ["adam", "nadam", "schedulefreeadamw"])
def test_an_unfrozen_layer_counts_from_its_own_first_update(name):
    source = equal_layers(2, 0, BY_NAME[name](0.1))
    fit(source)
    source.layers[0].trainable = True
    source.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert moments(loaded)[2:] == [
        array(source.optimizer.slots(w)["second_moment"]).tolist() for w in source.weights[2:]
    ]
    alone = weight(array(loaded.weights[0]))
    fresh, random = BY_NAME[name](0.1), np.random.default_rng(0)
    loaded.optimizer.resume_training()
    for _ in range(3):
        gradients = [tensor(random.normal(size=each.shape)) for each in loaded.weights]
        loaded.optimizer.apply(gradients)
        fresh.apply(gradients[:1], [alone])
    assert_allclose(array(loaded.weights[0]), array(alone), rtol=0, atol=1e-6)
    assert int(loaded.optimizer.iterations) == 7


@pytest.mark.parametrize("change", ["lora", "float8"])
@pytest.mark.parametrize("trains_after", [False, True])
@pytest.mark.oldest
def test_whatever_was_saved_loads_and_trains(change, trains_after):
    model = trained(Adam(0.01))
    model.layers[0].enable_lora(2) if change == "lora" else model.layers[0].quantize("float8")
    if trains_after:
        model.compile(Adam(0.01), "mse")
        fit(model)
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    slots = [loaded.optimizer.slots(each) for each in loaded.trainable_weights]
    assert_array_equal(
        *(array(m.optimizer.slots(m.weights[-1])["first_moment"]) for m in (model, loaded))
    )
    for variable, own in zip(loaded.trainable_weights, slots, strict=True):
        assert "lora" not in variable.name or not array(own["second_moment"]).any()
    assert np.isfinite(fit(loaded).history["loss"][0])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: [weight(np.ones(3))], r"shape \(3,\)"),
        (lambda: [weight(dtype="bfloat16")], "dtype bfloat16"),
        (lambda: [weight(), weight(name="extra")], "'extra'"),
    ],
)
def test_a_copy_that_meets_other_weights_starts_afresh(other, message):
    optimizer = Momentum()
    optimizer.apply([tensor(1.0)], [weight()])
    restored, weights = copy.deepcopy(optimizer), other()
    with pytest.warns(UserWarning, match=message):
        restored.build(weights)
    assert not array(restored.slots(weights[0])["velocity"]).any()


def test_state_follows_its_weight_into_another_order():
    optimizer, weights = Momentum(1.0), [weight(name="w_1"), weight(name="w_2")]
    optimizer.apply([tensor(1.0), tensor(2.0)], weights)
    restored = copy.deepcopy(optimizer)
    restored.build(weights[::-1])
    assert [array(restored.slots(each)["velocity"]) for each in weights] == [-1, -2]


@pytest.mark.oldest
def test_a_loss_scaling_wrapper_resumes_or_starts_afresh_with_its_optimizer():
    def scaled(rate):
        model = small_model(keras.optimizers.LossScaleOptimizer(Adam(rate), 4.0))
        model.optimizer.build(model.trainable_weights)
        return model

    source, same, other, expected = scaled(0.1), scaled(0.1), scaled(0.001), scaled(0.001)
    fit(source)
    source.save_weights("model.weights.h5")
    expected.set_weights(source.get_weights())
    load_and_fit(same, "model.weights.h5")
    with pytest.warns(UserWarning, match="afresh"):
        load_and_fit(other, "model.weights.h5")
    for resumed, unbroken in ((same, source), (other, expected)):
        fit(unbroken)
        assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("key", ["header", "float32.0"])
@pytest.mark.parametrize("is_built", [False, True])
def test_damaged_state_is_an_error_that_changes_nothing(key, is_built):
    trained(Adam()).save_weights("model.weights.h5")
    with h5py.File("model.weights.h5", "r+") as file:
        file["optimizer/vars"][key] = file["optimizer/vars"].pop(key)[:-5]
    model = trained(Adam()) if is_built else small_model(Adam())
    before = state_of(model.optimizer)
    with pytest.raises(ValueError, match="damaged"):
        model.load_weights("model.weights.h5")
    assert state_of(model.optimizer) == before


def test_a_newer_format_is_refused():
    trained(Adam()).save_weights("model.weights.h5")
    with h5py.File("model.weights.h5", "r+") as file:
        group = file["optimizer/vars"]
        header = json.loads(group.pop("header")[()].tobytes())
        group["header"] = np.frombuffer(
            json.dumps({**header, "format_version": 4}).encode(), "uint8"
        )
    with pytest.raises(ValueError, match="format 4"):
        small_model(Adam()).load_weights("model.weights.h5")


@pytest.mark.parametrize("optimizer", [None, "adam", Momentum])
def test_a_file_with_no_optimizer_state_just_loads(optimizer):
    source = small_model(optimizer() if callable(optimizer) else optimizer)
    source.save_weights("model.weights.h5")
    model = trained(Adam(0.1))
    model.load_weights("model.weights.h5")
    assert_same_weights(model, source)


def test_set_weights_checks_everything_first():
    optimizer, other = trained(Adam(0.1, beta_1=0.5)).optimizer, trained(Adam()).optimizer
    arrays, before = [variable.numpy() for variable in optimizer.variables], state_of(other)
    for wrong, message in [(arrays[:-1], "Expected 15 arrays"), ([*arrays[:-1], [1, 2]], "shape")]:
        with pytest.raises(ValueError, match=message):
            other.set_weights(wrong)
    assert state_of(other) == before
    other.set_weights(arrays)
    assert (state_of(other)[0], other.beta_1) == (state_of(optimizer)[0], 0.5)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-1-*.keras")), ids=lambda path: path.stem
)
def test_released_checkpoints_resume_on_any_backend(path):
    """Each file was saved after one epoch; beside it is where its unbroken run went next."""
    expected = json.loads(path.with_suffix(".json").read_text())
    model = keras.saving.load_model(path)
    model.jit_compile = BACKEND == "jax"  # Saved as true, which takes long on PyTorch.
    config = keras.optimizers.serialize(model.optimizer)
    from_weights = small_model(keras.optimizers.deserialize(config))
    from_weights.load_weights(path.with_suffix(".weights.h5"))
    for resumed in (model, from_weights):
        fit(resumed)
        for variable, values in zip(resumed.weights, expected, strict=True):
            assert_allclose(array(variable), values, rtol=0, atol=1e-5)


def test_format_1_resumes_over_compiled_values_and_names_them():
    path = FIXTURES / "format-1-nadam.weights.h5"
    saved = keras.saving.load_model(FIXTURES / "format-1-nadam.keras").optimizer.get_config()
    model = small_model(keras_optim.Nadam(**saved | {"learning_rate": 0.5, "beta_2": 0.25}))
    with pytest.warns(
        UserWarning, match="format 1.*beta_2=0.25 by 0.999, learning_rate=0.5 by 0.05"
    ):
        model.load_weights(path)
    assert model.optimizer.get_config() == saved
    assert int(model.optimizer.iterations) > 0


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.oldest
def test_a_wrapper_that_copies_by_position_leaves_our_options(has_stepped):
    wrap = keras.optimizers.LossScaleOptimizer
    saved = small_model(wrap(keras_optim.Momentum(0.01) if has_stepped else keras_optim.RMSprop()))
    model = small_model(wrap(inner := keras_optim.Momentum(1e-5, weight_decay=0.1)))
    fit(saved)
    saved.save_weights("model.weights.h5")
    fit(model) if has_stepped else model.optimizer.build(model.trainable_weights)
    with pytest.warns(UserWarning, match="keeps its own" if has_stepped else "afresh"):
        model.load_weights("model.weights.h5")
    assert (array(inner.learning_rate), inner.weight_decay) == pytest.approx((1e-5, 0.1))


def test_a_schedules_closure_counts_as_its_arguments():
    def decaying(steps):
        return small_model(
            keras_optim.Adam(lambda step: keras.ops.maximum(1 - step / steps, 0) / 9)
        )

    saved, same, other = decaying(4), decaying(4), decaying(3)
    fit(saved)
    saved.save_weights("model.weights.h5")
    same.load_weights("model.weights.h5")
    with pytest.warns(UserWarning, match="afresh.*steps=4"):
        other.load_weights("model.weights.h5")
    assert [int(each.optimizer.iterations) for each in (same, other)] == [4, 0]


def test_an_assigned_rate_is_not_replaced_in_silence():
    saved, model = small_model(keras_optim.Adam()), small_model(keras_optim.Adam())
    fit(saved)
    saved.save_weights("model.weights.h5")
    model.optimizer.learning_rate = 1e-5
    with pytest.warns(UserWarning, match="learning_rate=1e-05 by 0.001"):
        model.load_weights("model.weights.h5")


def test_iterations_may_be_set_back_after_a_weight_joined_late():
    model = small_model(keras_optim.Adam())
    model.layers[0].trainable = False
    fit(model, 2)
    model.layers[0].trainable = True
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    loaded.optimizer.iterations.assign(0)
    assert np.isfinite(fit(loaded).history["loss"]).all()


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_model_with_keras_optimizer_takes_the_weights_of_our_file(has_trained):
    saved, model = small_model(keras_optim.Adam()), small_model(keras.optimizers.SGD())
    fit(saved)
    saved.save_weights("model.weights.h5")
    if has_trained:
        fit(model)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights("model.weights.h5")
    assert_same_weights(model, saved)


@pytest.mark.filterwarnings("error:.*(afresh|Skipping)")
@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-2-*.keras")), ids=lambda path: path.stem
)
def test_checkpoints_of_format_2_resume_on_any_backend(path):
    """Beside each file are the weights that its run had after one more epoch."""
    expected, model = (
        json.loads(path.with_suffix(".json").read_text()),
        keras.saving.load_model(path),
    )
    model.jit_compile = BACKEND == "jax"
    for variable, slots in zip(model.weights, expected.get("slots") or (), strict=False):
        for name, values in slots.items():
            assert_array_equal(array(model.optimizer.slots(variable)[name]), values)
    fit(model, callbacks=[keras_optim.AveragedWeights()] if "ema" in path.stem else [])
    # Compact state rounds at random, and SOAP's bases amplify each backend's own rounding.
    tolerance = {"int8": 2e-2, "bfloat16": 1e-2, "soap": 1e-2}.get(
        path.stem.removeprefix("format-2-"), 1e-5
    )
    for variable, values in zip(model.weights, expected["weights"], strict=True):
        assert_allclose(array(variable), values, rtol=1e-5, atol=tolerance)


def test_soaps_former_limit_on_sides_comes_back_with_its_file():
    path = FIXTURES / "format-2-soap.keras"
    saved = keras.saving.load_model(path)
    model = keras.models.clone_model(saved)
    model.compile(
        keras_optim.SOAP.from_config(saved.optimizer.get_config() | {"max_precondition_dim": None}),
        "mse",
    )
    model.load_weights(path)
    assert model.optimizer.slots(model.weights[0])["right_basis"].shape == (40, 40)
    assert model.optimizer.max_precondition_dim == 10_000


def test_slots_are_there_right_after_loading():
    saved, model = trained(Adam()), small_model(Adam())
    saved.save_weights("model.weights.h5")
    model.load_weights("model.weights.h5")
    assert moments(model) == moments(saved)


def test_a_sharded_file_keeps_to_its_limit_and_resumes():
    def wide():
        model = keras.Sequential(
            [keras.Input((4,)), *(keras.layers.Dense(n) for n in [100] * 4 + [1])]
        )
        model.compile(Adam(), "mse")
        return model

    saved, model = wide(), wide()
    fit(saved)
    saved.save_weights("model.weights.json", max_shard_size=100 / 2**20)
    model.load_weights("model.weights.json")
    assert moments(model) == moments(saved)
