"""A user's rule gives its formula's result in every way of running it, or an error at `build`."""

import copy
import math

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import keras_optim
from keras_optim import Slot, Update, ops, options
from tests.helpers import array, descend, stepper, tensor, weight
from tests.optimizers.cases import every_way


def optimizer_with(rule, slots=None, **arguments):
    members = {"rule": lambda self, *given: rule(*given), "initial_slots": lambda self: slots or {}}
    return type("Own", (keras_optim.Optimizer,), members)(1.0, **arguments)


def ends(optimizer, starts, gradients):
    weights = list(map(weight, starts))
    for batch in gradients:
        optimizer.apply(list(map(tensor, batch)), weights)
    return list(map(array, weights))


#: Each with its counterpart in NumPy.
FORMULAS = {
    "where": (
        lambda g: ops.where((g > 0.5) | (g <= -1), g, 0.25),
        lambda g: np.where((g > 0.5) | (g <= -1), g, 0.25),
    ),
    "mask": (lambda g: ~(g < 0) * g + (g == g) + (g != 0), lambda g: (g >= 0) * g + 2),
    "powers": (
        lambda g: 2**g + abs(g) ** 1.5 + g**2 + abs(g) ** -0.5,
        lambda g: 2**g + abs(g) ** 1.5 + g**2 + abs(g) ** -0.5,
    ),
    "library": (
        lambda g: ops.tanh(g) + ops.expm1(g) + ops.log(ops.exp(g) + 1),
        lambda g: np.tanh(g) + np.expm1(g) + np.logaddexp(g, 0),
    ),
    "steps": (
        lambda g: ops.floor(g) + g % 0.75 + g // 0.75 + ops.sign(g),
        lambda g: np.floor(g) + g % 0.75 + g // 0.75 + np.sign(g),
    ),
    "bounds": (
        lambda g: ops.maximum(0.1, g) + ops.minimum(g, g * g) + 1 / (3 - ops.clip(g, -1, 1)),
        lambda g: np.maximum(0.1, g) + np.minimum(g, g * g) + 1 / (3 - np.clip(g, -1, 1)),
    ),
    "norm": (lambda g: g / ops.norm(g), lambda g: g / np.linalg.norm(g)),
    "two sums in turn": (
        lambda g: (g - ops.mean(g)) / ops.norm(g - ops.mean(g)),
        lambda g: (g - g.mean()) / np.linalg.norm(g - g.mean()),
    ),
    "axes": (
        lambda g: g - ops.mean(g, 0) + ops.sum(g, -1),
        lambda g: g - g.mean(0) + g.sum(1, keepdims=True),
    ),
    "matrices": (lambda g: g @ g.T @ g / g.shape[1], lambda g: g @ g.T @ g / g.shape[1]),
    "a count": (lambda g: g * ops.sum_of_squares(g > 0), lambda g: g * (g > 0).sum()),
    "a constant": (lambda g: np.float32(0.5), lambda g: 0.5 + 0 * g),
}


@every_way
@pytest.mark.parametrize("name", FORMULAS)
def test_each_operation(name, way):
    formula, expected = FORMULAS[name]
    gradients = list(np.random.default_rng(0).normal(size=(3, 5, 9)).astype("float32"))
    optimizer = optimizer_with(lambda g, slots, step: Update(formula(g)), **way)
    actual = ends(optimizer, np.zeros((3, 5, 9)), [gradients])
    assert_allclose(
        actual, [expected(g.astype("float64")) for g in gradients], rtol=1e-5, atol=1e-5
    )


def expressions():
    """Functions of a library of operations, the gradient, a slot and a scalar."""
    leaves = st.sampled_from(
        [lambda _, g, s, t: g, lambda _, g, s, t: s, lambda _, g, s, t: t, lambda *_: 0.75]
    )
    joins = st.sampled_from(
        [
            lambda _, a, b: a + b,
            lambda _, a, b: a - b,
            lambda _, a, b: a * b,
            lambda library, a, b: a / (1 + library.absolute(b)),
            lambda library, a, b: library.maximum(a, b),
            lambda library, a, b: library.sqrt(library.absolute(a) + 1) - b,
        ]
    )

    def joined(join, left, right):
        return lambda library, *given: join(library, left(library, *given), right(library, *given))

    return st.recursive(leaves, lambda parts: st.builds(joined, joins, parts, parts), max_leaves=7)


@pytest.mark.parametrize("way", ["kernel", "portable"], indirect=True)
@settings(max_examples=25)
@given(change=expressions(), slot=expressions())
def test_drawn_rules_equal_numpy(change, slot, way):
    def rule(g, slots, step):
        given = (ops, g, slots["s"], 1 / step.count)
        return Update(change(*given), s=slot(*given))

    gradients = np.random.default_rng(0).uniform(-1, 1, (3, 1, 37)).astype("float32")
    w, s = np.zeros(37), np.full(37, 0.5)
    for count, [g] in enumerate(gradients.astype("float64"), 1):
        w, s = w + change(np, g, s, 1 / count), slot(np, g, s, 1 / count) + 0 * s
    [actual] = ends(optimizer_with(rule, {"s": 0.5}), [np.zeros(37)], gradients)
    assert_allclose(actual, w, rtol=1e-4, atol=1e-5)


@every_way
def test_slots_may_exchange_values_and_remember_the_weight(way):
    def rule(g, slots, step):
        return Update(slots["a"] + slots["last"], a=slots["b"], b=slots["a"], last=step.weight)

    optimizer = optimizer_with(rule, {"a": 1.0, "b": 10.0, "last": 0.0}, **way)
    assert ends(optimizer, [100.0], [[0.0]] * 3) == [101 + 110 + 102]


@every_way
@pytest.mark.parametrize("name", ["average", "gradient", "weight", "gradient_sum", "compensation"])
def test_a_slot_may_have_any_name(name, way):
    @keras.saving.register_keras_serializable("tests")
    class Summing(keras_optim.Optimizer):
        def initial_slots(self):
            return {name: 0.0}

        def rule(self, gradient, slots, step):
            return Update(-slots[name] - gradient, **{name: slots[name] + gradient})

    optimizer, variable = Summing(use_ema=True, **way), weight(0.0)
    for _ in range(2):
        optimizer.apply([tensor(1.0)], [variable])
        optimizer = copy.deepcopy(optimizer)
    optimizer.apply([tensor(1.0)], [variable])
    assert array(variable) == -6


@every_way
def test_a_slot_of_its_own_shape_and_work_every_second_update(way):
    def rule(g, slots, step):
        peak = ops.when(step.count % 2 == 1, lambda g, peak: {"peak": ops.sum(g, 0)}, g=g, **slots)[
            "peak"
        ]
        return Update(peak + 0 * g, peak=peak)

    optimizer = optimizer_with(rule, {"peak": Slot(shape=(1, 2))}, **way)
    [end] = ends(optimizer, [np.zeros((3, 2))], [[np.full((3, 2), n)] for n in (1.0, 10.0, 100.0)])
    assert (end == 3 + 3 + 300).all()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, s, step: Update(g if step.count > 1 else -g), "ops.where"),
        (lambda g, s, step: Update(math.sqrt(step.count) * g), "instead of `math`"),
        (lambda g, s, step: Update(keras.ops.sign(g)), "keras_optim.ops"),
        (lambda g, s, step: Update(g * np.ones(2)), "its own tensors and with numbers"),
        (lambda g, s, step: Update(g, momentum=g), r"slot 'momentum', but has \['m'\]"),
        (lambda g, s, step: Update(g, m=g.T @ g), r"shapes .* don't broadcast"),
        (lambda g, s, step: Update(step.beta * g), "beta"),
        (lambda g, s, step: g, "must return an `Update`"),
    ],
)
def test_a_faulty_rule_fails_at_build(rule, message):
    optimizer = optimizer_with(rule, {"m": 0.0})
    with pytest.raises(ValueError, match=f"(?s)rule of Own.*{message}"):
        optimizer.build([weight(np.ones((3, 2)))])
    assert not optimizer.built
    assert len(optimizer.variables) == 2


class AsReleased(keras_optim.Optimizer):
    """With every hook of the first release's manual, and its own constructor."""

    beta = options.decay_rate()
    boost = options.number()
    elementwise = False

    def __init__(self, learning_rate=0.1, beta=0.5, boost=2.0, sign=-1, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.beta, self.boost, self.sign = beta, boost, sign

    def initial_slots(self):
        return {"mean": 1.0}

    def initial_scalars(self):
        return {"product": 1.0}

    def carry(self, step):
        return {"product": step.product * step.beta.value}

    def prepare(self, step):
        return {"size": step.learning_rate * self.boost / (1 - step.product)}

    def rule(self, gradient, slots, step):
        mean = ops.average(slots["mean"], gradient, step.beta)
        return Update(self.sign * step.size * mean, mean=mean)

    def rescale(self, change, weight, step):
        return change * ops.norm(weight)


def test_a_rule_as_the_first_manual_taught_it():
    first = 2 - 2 * (0.1 * 2 / 0.5 * 2)
    assert descend(AsReleased(), 3.0, 2, start=2.0) == pytest.approx(first * (1 - 0.2 / 0.75 * 2.5))


def test_an_option_that_a_rule_reads_from_self_is_never_stale():
    optimizer, variable = AsReleased(), weight(2.0)
    step = stepper(optimizer, [variable], compiled=False)
    optimizer.boost, optimizer.sign = 1.0, 1
    step([tensor(3.0)])
    assert array(variable) == pytest.approx(2 + 2 * (0.1 / 0.5 * 2))
    with pytest.raises(ValueError, match="group can't have `boost"):
        optimizer.add_group([variable], boost=3.0)


def test_an_option_needs_a_value():
    with pytest.raises(TypeError, match=r"`beta`.*default="):
        type("Own", (keras_optim.Optimizer,), {"beta": options.decay_rate()})()


@every_way
def test_a_matrix_times_a_stack_of_them(way):
    def rule(g, slots, step):
        return Update((slots["m"] + ops.identity(slots["m"])) @ g)

    gradient = np.random.default_rng(0).normal(size=(5, 3, 3))
    optimizer = optimizer_with(rule, {"m": keras_optim.Slot(1.0, (3, 3))}, **way)
    optimizer.apply([tensor(gradient)] * 2, weights := [weight(0 * gradient) for _ in range(2)])
    assert_allclose(array(weights[1]), (1 + np.eye(3)) @ gradient, atol=1e-5)
