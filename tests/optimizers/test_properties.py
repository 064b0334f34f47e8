"""Drawn combinations of the base arguments, for every optimizer."""

import pickle
import warnings

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, array, sparse, tensor, weight, without_kernels
from tests.optimizers.cases import every_optimizer
from tests.optimizers.reference import Reference

SHAPES = [(6, 2), (3,)]
#: The gap between 1 and the next number, which bounds how well a weight can show its value.
SPACING = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@st.composite
def scenarios(draw, accumulation=(None, 2, 3)):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    options = {
        **pick({}, {"clipnorm": 0.7}, {"global_clipnorm": 0.9}, {"clipvalue": 0.4}),
        **pick({}, {"weight_decay": 0.2}, {"weight_decay": 0.2, "weight_decay_mode": "l2"}),
        **pick({}, {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 2}),
        "loss_scale_factor": pick(None, 8.0),
        "gradient_accumulation_steps": pick(*accumulation),
    }
    dtypes = [pick("float32", "float32", "bfloat16", "float16") for _ in SHAPES]
    return Scenario(
        options, dtypes, pick(False, True), pick(False, True), draw(st.integers(0, 999))
    )


class Scenario:
    """Options and six batches. The first weight's gradients are rows, with duplicates."""

    def __init__(self, options, dtypes, scheduled, has_gaps, seed):
        self.options, self.dtypes, self.scheduled = options, dtypes, scheduled
        random = np.random.default_rng(seed)

        def draw(shape):
            # Sixteenths, which every dtype holds exactly and sums without rounding.
            return random.integers(1, 32, shape) * random.choice([-1, 1], shape) / 16

        self.starts = [draw(shape) for shape in SHAPES]
        self.batches = []
        for _ in range(6):
            absent = random.integers(4) if has_gaps else None
            rows = (random.integers(0, 6, 4).tolist(), draw((4, 2)))
            self.batches.append([None if absent == 0 else rows, None if absent == 1 else draw(3)])

    def __repr__(self):
        return f"Scenario({self.options}, {self.dtypes}, {self.scheduled}, {self.batches})"

    def rate(self, finished):
        return 0.05 / (1 + 0.5 * finished) if self.scheduled else 0.05

    def dense_batches(self):
        for rows, other in self.batches:
            table = None if rows is None else np.zeros(SHAPES[0])
            if rows is not None:
                np.add.at(table, *rows)
            yield [table, other]

    def options_of(self, name):
        # SOAP's rotation is arbitrary for so few gradients, and has tests of its own.
        own = {"muon": {"weight_decay_mode": "decoupled"}, "soap": {"max_precondition_dim": 1}}
        return self.options | own.get(name, {})

    def optimizer(self, name, **changes):
        rate = keras_optim.schedules.inverse_time_decay(0.05, 0.5) if self.scheduled else 0.05
        return BY_NAME[name](rate, **self.options_of(name) | changes)

    def weights(self):
        return [weight(*pair) for pair in zip(self.starts, self.dtypes, "ab", strict=True)]

    def train(self, optimizer, weights=None, batches=None, as_rows=False):
        weights = weights or self.weights()
        batches = batches or (self.batches if as_rows else list(self.dense_batches()))
        for batch in batches:
            gradients = [
                sparse(*part, SHAPES[0], dtype)
                if isinstance(part, tuple)
                else part
                if part is None
                else tensor(part, "float32" if as_rows else dtype)
                for part, dtype in zip(batch, self.dtypes, strict=True)
            ]
            with warnings.catch_warnings(action="ignore"):
                optimizer.apply(gradients, weights)
        return [array(variable) for variable in weights]

    def assert_close(self, actual, expected):
        for one, other, dtype in zip(actual, expected, self.dtypes, strict=True):
            assert_allclose(one, other, rtol=SPACING[dtype], atol=1e-5)


@every_optimizer
@settings(max_examples=6 if BACKEND == "torch" else 3)
@given(scenarios())
def test_fused_plain_and_sparse_steps_all_equal_the_reference(name, scenario):
    """Every backend is held to the same float64 values, so the backends agree too."""
    reference = Reference(name, scenario.options_of(name), scenario.starts, scenario.rate)
    for batch in scenario.dense_batches():
        reference.apply(batch)
    for fused, as_rows in [(True, False), (False, False), (True, True)]:
        actual = scenario.train(scenario.optimizer(name, fused=fused), as_rows=as_rows)
        scenario.assert_close(actual, reference.weights)
    if BACKEND == "torch":  # Its way on a GPU is neither the kernel nor the plain one.
        with without_kernels():
            scenario.assert_close(scenario.train(scenario.optimizer(name)), reference.weights)


@every_optimizer
@settings(max_examples=3)
@given(scenarios(accumulation=[2]))
def test_micro_batches_equal_one_large_batch(name, scenario):
    batches = list(scenario.dense_batches())
    large = []
    for pair in zip(batches[::2], batches[1::2], strict=True):
        given = [[part for part in parts if part is not None] for parts in zip(*pair, strict=True)]
        large.append([sum(parts) / 2 if parts else None for parts in given])
    whole = scenario.optimizer(name, gradient_accumulation_steps=None)
    expected = scenario.train(whole, batches=large, as_rows=True)
    scenario.assert_close(scenario.train(scenario.optimizer(name)), expected)


@every_optimizer
@settings(max_examples=3)
@given(scenarios(), st.integers(1, 5))
def test_a_resumed_run_equals_an_unbroken_one(name, scenario, pause):
    batches = list(scenario.dense_batches())
    optimizer, weights = scenario.optimizer(name), scenario.weights()
    scenario.train(optimizer, weights, batches[:pause])
    resumed = scenario.train(pickle.loads(pickle.dumps(optimizer)), weights, batches[pause:])
    for actual, expected in zip(resumed, scenario.train(scenario.optimizer(name)), strict=True):
        assert_array_equal(actual, expected)
