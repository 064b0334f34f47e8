"""Every emitter computes what NumPy does, for every operation and for any way of combining them."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from keras_optim import Slot, Update, ops
from keras_optim.backends.active import backend
from keras_optim.backends.job import Job, Table
from keras_optim.lowering.arrays import NUMPY
from keras_optim.lowering.lowered import Lowered, TableLayout
from keras_optim.lowering.program import Program
from keras_optim.rules import node as nodes
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import apply, cast, elementwise
from keras_optim.rules.operations import OPERATIONS
from tests.helpers import BACKEND, IS_INTERPRETED, array, tensor, weight
from tests.optimizers.cases import every_way
from tests.optimizers.test_own_rules import ends, optimizer_with

pytestmark = pytest.mark.triton

SHAPE = (47, 47)  # More than one tile of a GPU kernel, and the last block is partial.
LAYOUT = TableLayout(("setting",), "float32")
X, Y = (nodes.tensor(name, SHAPE, "float32", "float32") for name in ("weight", "other"))
SETTING, SHARED = nodes.setting("setting"), nodes.measured("shared")
INTEGERS = cast(ops.floor(X * 100), "int32")
SPECTRUM = X @ X.T * 1e-3 + ops.identity(X) * cast(apply("position", X), "float32") / 48

#: One stretch of elementwise operations can be wrong only where it differs, so each is a variable.
ELEMENTWISE = [
    *(X + Y, X - Y, X * Y, X / Y, X % 0.75, abs(X) ** Y, -X, abs(X), SETTING * X + SHARED),
    *(function(X, Y) for function in (ops.maximum, ops.minimum)),
    *(function(X) for function in (ops.sign, ops.floor, ops.exp, ops.expm1, ops.tanh)),
    *(ops.sqrt(abs(X)), ops.log(abs(X)), elementwise("log1p", abs(X))),
    *(X < Y, X <= Y, ops.floor(X) == 0, ops.floor(X) != 0, (X < 0) & (Y < 0), (X < 0) | ~(Y < 0)),
    *(ops.where(X < Y, X, 0.5), ops.where((SETTING > 1) & (X > 0), X, Y)),
    *(INTEGERS & 21, INTEGERS | 8, INTEGERS << 3, INTEGERS >> 2, ops.maximum(INTEGERS, 7) * 3 - 1),
    *(nodes.convert("round", X, dtype) for dtype in ("float16", "bfloat16")),
    *(nodes.convert("bitcast", X, "int32") >> 16, cast(INTEGERS & 255, "uint8")),
    *(apply("position", X), apply("spread", apply("block_max", INTEGERS), X)),
    *(apply("fill", X, nodes.lift(SETTING, X.type, "float32")), X / ops.norm(X) * ops.mean(abs(Y))),
]
SHAPED = [
    *(X.T + Y, X @ Y, ops.matmul_add(X, Y, X, 2.0, -3.0), ops.identity(X) + Y),
    *(X * ops.sum(Y, 0), X * ops.sum(Y * Y, 1), X + (ops.sum(Y, 0) > 0), ops.sum(Y, (0, 1)) * X),
    nodes.reshape(nodes.reshape(X, (1, 47 * 47)) * 2, SHAPE),
    *(abs(ops.eigenvectors(SPECTRUM)), abs(ops.orthogonal_factor(SPECTRUM + ops.identity(X)))),
    ops.columns(X, ops.falling_order(ops.sum(Y, 0))),
    ops.when(SETTING > 1, lambda x: {"x": x.T}, x=X)["x"],
    ops.cast(ops.cast(ops.floor(X * 4), "float16") @ ops.cast(ops.sign(Y), "float16"), "float32"),
]


def graph_of(expressions):
    return Graph({f"output {n}": cast(each, "float32") for n, each in enumerate(expressions)})


def test_the_expressions_use_every_operation():
    stages = Lowered(graph_of(SHAPED), LAYOUT, [X.size], [0]).stages
    graphs = [graph_of(ELEMENTWISE), *(each.graph for each in stages)]
    assert {node.op for each in graphs for node in each.nodes} == {*OPERATIONS, "input", "constant"}


@every_way
@pytest.mark.parametrize("expressions", [ELEMENTWISE, SHAPED], ids=["elementwise", "shaped"])
def test_every_operation(expressions, way):
    graph, random = graph_of(expressions), np.random.default_rng(0)
    values = random.uniform(0.1, 2, (2, 2, *SHAPE)) * random.choice([-1, 1], (2, 2, *SHAPE))
    names = ["weight", "other", *graph.outputs]
    variables = [
        dict(zip(names, map(weight, [*own, *np.zeros((len(expressions), *SHAPE))]), strict=True))
        for own in values
    ]
    settings = np.float32([[0.5, 1.5]])
    table = Table(settings if BACKEND == "torch" else tensor(settings), {"shared": tensor(3.0)})
    job = Job(Lowered(graph, LAYOUT, [X.size] * 2, [0, 1], way["fused"]), variables, ())
    backend.entry_point(backend.run)(job, [], table)

    for own, (x, y), setting in zip(variables, values.astype("float32"), settings[0], strict=True):
        inputs = {"weight": x[None], "other": y[None], "setting": setting[None], "shared": 3.0}
        for name, expected in Program(graph, "float32", True).run(NUMPY, inputs).items():
            scale = np.abs(expected).max() * (1e-4 if expressions is SHAPED else 1e-7)
            expected = np.broadcast_to(expected, (1, *SHAPE))[0]
            assert_allclose(array(own[name]), expected, rtol=1e-5, atol=scale, err_msg=name)


def shaped_expressions():
    """Functions of a library of operations, the gradient, the weight and two slots."""
    leaves = st.sampled_from([lambda _, *given, n=n: given[n] for n in range(4)])
    joins = st.sampled_from(
        [
            lambda _, a, b: a - b,
            lambda library, a, b: a / (1 + library.absolute(b)),
            lambda library, a, b: a + library.along(b, 0) / 8,
            lambda library, a, b: a * library.along(b * b, 1) / 8,
            lambda library, a, b: a + library.sum(b) / 32,
            lambda _, a, b: a @ b.T @ a / 32,
        ]
    )

    def joined(join, left, right):
        return lambda library, *given: join(library, left(library, *given), right(library, *given))

    return st.recursive(leaves, lambda parts: st.builds(joined, joins, parts, parts), max_leaves=5)


class Ours:
    absolute, sum, along = map(staticmethod, (ops.absolute, ops.sum, ops.sum))


class NumPys:
    absolute, sum = map(staticmethod, (np.absolute, np.sum))
    along = staticmethod(lambda x, axis: x.sum(axis, keepdims=True))


@settings(max_examples=25 if BACKEND == "torch" and not IS_INTERPRETED else 8)
@given(*[shaped_expressions()] * 3)
def test_drawn_rules_read_the_old_values_in_every_stage(change, first, second):
    def rule(g, slots, step):
        given = (Ours, g, step.weight, slots["a"], slots["b"])
        return Update(change(*given) / 4, a=first(*given), b=second(*given))

    random = np.random.default_rng(0)
    starts, *gradients = random.uniform(-1, 1, (3, 2, 5, 7)).astype("float32")
    optimizer = optimizer_with(rule, {"a": 0.5, "b": Slot(lambda w: w * w)}, clipnorm=1e3)
    actual = ends(optimizer, starts, gradients)
    for index, w in enumerate(starts.astype("float64")):
        a, b = np.full((5, 7), 0.5), w * w
        for batch in gradients:
            given = (NumPys, batch[index], w, a, b)
            w, a, b = w + change(*given) / 4, first(*given), second(*given)
        assert_allclose(actual[index], w, rtol=1e-4, atol=1e-5 * np.abs(w).max())


def test_weights_of_any_size_share_one_job_under_a_mean():
    optimizer = optimizer_with(lambda g, slots, step: Update(g - ops.mean(g)))
    weights = [keras.Variable("zeros", shape) for shape in [(3,), (4, 5)]]
    optimizer.apply([tensor([1, 2, 6]), tensor(np.ones((4, 5)))], weights)
    assert len(optimizer.engine.stepper.plan.update) == 1
    assert_allclose(array(weights[0]), [-2, -1, 3], atol=1e-6)
    assert_allclose(array(weights[1]), 0, atol=1e-6)
