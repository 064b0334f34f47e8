"""What scripts written for Keras' optimizers do, and the mistakes that they can make."""

import inspect

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim import SGD, Adam
from keras_optim.optimizers import BY_NAME
from tests.helpers import (
    BACKEND,
    array,
    assert_same_weights,
    fit,
    regression,
    small_model,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.cases import every_optimizer


@every_optimizer
def test_zeroing_the_variables_gives_a_fresh_optimizer(name):
    start = {"initial_accumulator_value": 0.3} if name in ("adagrad", "yogi") else {}
    used, fresh = (BY_NAME[name](0.1, clipnorm=2.0, weight_decay=0.1, **start) for _ in range(2))
    gradients = [[tensor(each)] for each in np.random.default_rng(0).normal(size=(3, 4, 4))]
    ends = []
    for optimizer, rounds in ((used, 2), (fresh, 1)):
        variable = weight(np.ones((4, 4)))
        step = stepper(optimizer, [variable], compiled=BACKEND != "torch")
        for _ in range(rounds):
            for each in optimizer.variables if optimizer is used else ():
                each.assign(keras.ops.zeros(each.shape, each.dtype))
            keras.tree.flatten(optimizer.learning_rate)[0].assign(0.1)
            variable.assign(np.ones((4, 4), "float32"))
            for each in gradients:
                step(each)
        ends.append(array(variable))
    assert_array_equal(*ends)
    assert used.get_config() | {"name": ""} == fresh.get_config() | {"name": ""}


@pytest.mark.parametrize("hook", ["update_step", "_clip_gradients"])
@pytest.mark.oldest
def test_a_hook_of_keras_step_is_refused_at_once(hook):
    subclass = type("Custom", (Adam,), {hook: lambda self, *arguments: None})
    with pytest.raises(TypeError, match=f"Custom overrides `{hook}`.*`rule"):
        subclass()


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Lion", "Ftrl", "Adafactor"]
)
@pytest.mark.oldest
def test_arguments_in_keras_order_mean_what_they_do_there(name):
    theirs = inspect.signature(getattr(keras.optimizers, name)).parameters
    names = list(theirs)[: list(theirs).index("clipnorm")]
    names = names[:-1] if names[-1] == "weight_decay" else names
    defaults = [theirs[each].default for each in names]
    values = [not each if isinstance(each, bool) else each / 2 for each in defaults]
    config = getattr(keras_optim, name)(*values).get_config()
    assert [config[each] for each in names] == values


@pytest.mark.oldest
def test_the_signature_shows_the_declared_options():
    signature = inspect.signature(keras_optim.AdamW)
    assert str(signature).startswith("(learning_rate=0.001, weight_decay=0.004, beta_1=0.9,")
    assert signature.parameters["bias_correction"].default is True


@pytest.mark.oldest
def test_a_moving_average_on_a_model_that_fit_builds():
    model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(1)])
    model.compile(Adam(0.05, use_ema=True, ema_momentum=0.5), "mse")
    losses = fit(model, 3).history["loss"]
    assert model.evaluate(*regression(), verbose=0) < losses[0]


@pytest.mark.parametrize("make", [float, np.float32, tensor])
@pytest.mark.oldest
def test_any_loss_can_be_scaled(make):
    optimizer = SGD(loss_scale_factor=4.0)
    optimizer.build([weight()])
    optimizer.loss_scale_factor = 8.0
    assert float(optimizer.scale_loss(make(1.5))) == 12


@pytest.mark.parametrize("shape", [(300,), (300, 200), (1, 200, 300), ()])
@pytest.mark.oldest
def test_a_gradient_of_another_shape_is_an_error_that_names_the_weight(shape):
    variable, optimizer = weight(np.ones((200, 300)), name="table"), Adam()
    optimizer.apply([tensor(np.zeros((200, 300)))], [variable])
    with pytest.raises(ValueError, match=r"gradient of 'table' has shape"):
        optimizer.apply([tensor(np.ones(shape))], [variable])
    assert (array(variable) == 1).all()


@pytest.mark.parametrize("way", ["kernel", "portable"], indirect=True)
@pytest.mark.oldest
def test_a_gradient_may_be_a_weights_own_memory(way):
    first, second = (weight(np.arange(40000.0).reshape(200, 200) + n) for n in (0, 1))
    starts, optimizer = [array(first), array(second)], SGD(0.25, weight_decay=1.0)
    optimizer.apply([keras.ops.zeros((200, 200))] * 2, [first, second])
    values = [
        each.value.detach() if BACKEND == "torch" else keras.ops.convert_to_tensor(each)
        for each in (second, first)
    ]
    optimizer.apply(values, [first, second])
    assert_allclose(array(second), 0.75 * (0.75 * starts[1] - 0.25 * starts[0]), rtol=1e-6)
    assert_allclose(array(first), 0.75 * (0.75 * starts[0] - 0.25 * starts[1]), rtol=1e-6)


@pytest.mark.backend("torch")
@pytest.mark.oldest
def test_a_plain_parameter_is_refused_with_advice_that_works():
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(keras.ops.ones(2))
    with pytest.raises(ValueError, match=r"Parameter.*keras\.Variable"):
        SGD(0.5).apply([torch.ones(2)], [parameter])
    SGD(0.5).apply([torch.ones(2)], [keras.Variable(parameter)])
    assert parameter.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("accumulation", [None, 3])
@pytest.mark.oldest
def test_training_goes_on_past_the_counters_range(accumulation):
    variable, optimizer = weight(0.0), Adam(0.1, 0, 0, gradient_accumulation_steps=accumulation)
    step, counter = (
        stepper(optimizer, [variable], compiled=BACKEND != "torch"),
        optimizer.variables[0],
    )
    counter.assign(np.iinfo(counter.dtype).max - 4)
    for _ in range(12):
        step([tensor(1.0)])
    assert array(variable) == pytest.approx(-1.2 / (accumulation or 1))


@pytest.mark.oldest
def test_an_exclusion_that_matches_nothing_warns():
    optimizer = keras_optim.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias", "dense/kernel"])
    with pytest.warns(UserWarning, match=r"\['dense/kernel'\], which no weight's name matches"):
        optimizer.build(small_model().weights)


@pytest.mark.oldest
def test_a_number_under_a_schedule_rescales_it():
    optimizer, variable = SGD(keras_optim.schedules.linear_warmup(0.4, 4)), weight(0.0)
    step = stepper(optimizer, [variable])
    step([tensor(1.0)])
    optimizer.learning_rate = float(optimizer.learning_rate) / 10
    for _ in range(4):
        step([tensor(1.0)])
    assert array(variable) == pytest.approx(-(0.1 + 0.02 + 0.03 + 0.04 + 0.04))
    assert float(SGD.from_config(optimizer.get_config()).learning_rate) == pytest.approx(0.01)
    with pytest.raises(ValueError, match="gives 0 now"):
        SGD(keras.optimizers.schedules.CosineDecay(0.0, 4)).learning_rate = 0.1


@pytest.mark.backend("tensorflow")
class TestTensorFlowsOwnCheckpoints:
    @pytest.fixture(autouse=True)
    def _import(self):
        self.tf = pytest.importorskip("tensorflow")

    def checkpoint(self, model):
        return self.tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("is_built", [False, True])
    def test_they_resume_exactly(self, dtype, is_built):
        source, resumed = (small_model(Adam(0.05, use_ema=True), dtype) for _ in range(2))
        x, y = regression()
        for _ in range(3):
            source.train_on_batch(x, y)
        source.optimizer.beta_1 = 0.5
        path = self.checkpoint(source).save("checkpoint")
        if is_built:
            resumed.optimizer.build(resumed.trainable_weights)
        self.checkpoint(resumed).restore(path)
        for model in (source, resumed):
            fit(model)
        assert_same_weights(resumed, source)
        assert resumed.optimizer.beta_1 == 0.5

    def test_one_from_keras_optimizer_is_an_error(self):
        source, model = small_model(keras.optimizers.Adam()), small_model(Adam())
        fit(source)
        with pytest.raises(ValueError, match="from_keras"):
            self.checkpoint(model).restore(self.checkpoint(source).save("checkpoint"))
        assert int(model.optimizer.iterations) == 0


@pytest.mark.oldest
def test_the_decay_of_old_scripts_is_ignored_with_a_warning_as_in_keras():
    with pytest.warns(UserWarning, match="`decay` is ignored"):
        optimizer = keras_optim.SGD(0.1, decay=0.5, name="sgd")
    assert optimizer.get_config() == keras_optim.SGD(0.1, name="sgd").get_config()


@pytest.mark.oldest
def test_values_that_keras_takes_for_off():
    off = {"loss_scale_factor": 0, "ema_overwrite_frequency": 0, "ema_momentum": None}
    assert keras_optim.SGD(**off, name="a").get_config() == keras_optim.SGD(name="a").get_config()
