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


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (Momentum, keras_optim.RMSprop, "saved by Momentum, but this is RMSprop"),
        (lambda: keras_optim.SGD(momentum=0.9), keras_optim.SGD, r"slots \['velocity'\]"),
        (lambda: Momentum(learning_rate_placement="outside"), Momentum, "learning_rate_placement"),
        (Adam, lambda: Adam(bias_correction=False), "bias_correction='both'"),
        (lambda: Adam(use_ema=True), Adam, "use_ema"),
        (keras.optimizers.Adam, Adam, "Keras' own optimizers"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_the_advice_works(saved, target, message):
    source = trained(saved())
    source.save_weights("model.weights.h5")
    model = small_model(target())
    model.optimizer.build(model.trainable_weights)
    before = state_of(model.optimizer)
    with pytest.raises(ValueError, match=f"{message}.*before `compile`"):
        model.load_weights("model.weights.h5")
    assert state_of(model.optimizer) == before

    uncompiled = small_model()
    uncompiled.load_weights("model.weights.h5")
    assert_same_weights(uncompiled, source)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: [weight(np.ones(3))], r"shape \(3,\)"),
        (lambda: [weight(dtype="bfloat16")], "dtype bfloat16"),
        (lambda: [weight(), weight(name="extra")], "'extra'"),
    ],
)
def test_state_for_other_weights_is_refused(other, message):
    optimizer = Momentum()
    optimizer.apply([tensor(1.0)], [weight()])
    restored = copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match=message):
        restored.build(other())
    assert not restored.built


def test_weights_whose_names_and_positions_disagree_are_refused():
    optimizer, weights = Momentum(), [weight(name="w_1"), weight(name="w_2")]
    optimizer.apply([tensor(1.0), tensor(2.0)], weights)
    with pytest.raises(ValueError, match="another order"):
        copy.deepcopy(optimizer).build(weights[::-1])


def test_a_newer_format_is_refused():
    trained(Adam()).save_weights("model.weights.h5")
    with h5py.File("model.weights.h5", "r+") as file:
        group = file["optimizer/vars"]
        header = json.loads(group.pop("header")[()].tobytes())
        group["header"] = np.frombuffer(
            json.dumps({**header, "format_version": 2}).encode(), "uint8"
        )
    with pytest.raises(ValueError, match="format 2"):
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
    for wrong, message in [(arrays[:-1], "Expected 12 arrays"), ([*arrays[:-1], [1, 2]], "shape")]:
        with pytest.raises(ValueError, match=message):
            other.set_weights(wrong)
    assert state_of(other) == before
    other.set_weights(arrays)
    assert (state_of(other)[0], other.beta_1) == (state_of(optimizer)[0], 0.5)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.keras")), ids=lambda path: path.stem)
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
