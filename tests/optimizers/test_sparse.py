import re

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, array, sparse, stepper, tensor, weight
from tests.optimizers.reference import Reference


@pytest.mark.parametrize(
    ("name", "options", "moved"),
    [
        ("adam", {}, 0.1),
        ("adam", {"lazy": True}, 0.1),
        ("adagrad", {}, 0.1),
        ("sgd", {"clipnorm": 1}, 0.1),
        ("sgd", {"clipvalue": 2}, 0.2),
        ("sgd", {"loss_scale_factor": 4}, 0.15),
    ],
)
@pytest.mark.parametrize("xla", [False, True])
def test_a_row_listed_six_times_is_summed_first(name, options, moved, xla):
    table = weight(np.zeros((4, 1)))
    step = stepper(BY_NAME[name](0.1, **options), [table], BACKEND != "torch", xla)
    step([sparse([2] * 6, np.ones((6, 1)), (4, 1))])
    assert_allclose(array(table)[:, 0], [0, 0, -moved, 0], rtol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, BACKEND != "torch"])
@pytest.mark.parametrize("name", ["adam", "adagrad"])
def test_embedding_in_fit(name, jit_compile):
    embedding = keras.layers.Embedding(4, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((6,), dtype="int32"), embedding])
    model.compile(BY_NAME[name](0.1), "mse", jit_compile=jit_compile)
    model.fit(np.full((1, 6), 2), np.ones((1, 6, 1)), verbose=0)
    assert_allclose(array(embedding.embeddings)[:, 0], [0, 0, 0.1, 0], rtol=1e-5)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
@pytest.mark.parametrize("accumulation", [None, 2])
def test_lazy_updates_touched_rows_only(name, accumulation):
    options = {"weight_decay": 0.5, "gradient_accumulation_steps": accumulation}
    optimizer = BY_NAME[name](0.1, lazy=True, **options)
    table = weight(np.ones((3, 2)))
    # Row 0 is touched by both updates, row 1 by the first only, and row 2 by neither.
    always, once = (Reference(name, options, [np.ones(2)], 0.1) for _ in range(2))
    for rows, references in [([0, 1], [always, once]), ([0], [always])]:
        for _ in range(accumulation or 1):
            optimizer.apply([sparse(rows, np.full((len(rows), 2), 3.0), (3, 2))], [table])
            for reference in references:
                reference.apply([np.full(2, 3.0)])
    assert_allclose(array(table), [*always.weights, *once.weights, [1, 1]], rtol=1e-5)
    second_moment = array(optimizer.slots(table)["second_moment"])
    assert_allclose(second_moment[1], once.slots[0]["second_moment"], rtol=1e-5)


def test_lazy_leaves_dense_gradients_to_the_usual_rule():
    tables = [weight(np.ones((2, 2))) for _ in range(2)]
    for table, lazy in zip(tables, (True, False), strict=True):
        optimizer = keras_optim.Adam(0.1, lazy=lazy)
        for gradient in ([[1, 1], [1, 1]], [[1, 1], [0, 0]]):
            optimizer.apply([tensor(gradient)], [table])
    assert_array_equal(*map(array, tables))


def test_a_gradient_that_is_sparse_by_element():
    dense = np.array([[0, 2.0], [0, 0]], "float32")
    if BACKEND == "tensorflow":
        gradient = pytest.importorskip("tensorflow").sparse.from_dense(dense)
    elif BACKEND == "jax":
        gradient = pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(dense)
    else:
        gradient = tensor(dense).to_sparse()
    table = weight(np.zeros((2, 2)))
    keras_optim.SGD(0.1).apply([gradient], [table])
    assert_allclose(array(table), -0.1 * dense)


@pytest.mark.backend("jax")
def test_a_sparse_step_copies_no_table():
    jax = pytest.importorskip("jax")
    optimizer, table = keras_optim.Adagrad(), weight(np.ones((5000, 8)))
    optimizer.build([table])
    state = [each.value for each in optimizer.variables]
    # As in `fit`, the inputs come in the order of the outputs. JAX would otherwise cross them.
    step = jax.jit(lambda w, s, g: optimizer.stateless_apply(s, g, w), donate_argnums=(0, 1))
    program = step.lower(
        [table.value], state, [sparse([1, 3], np.ones((2, 8)), table.shape)]
    ).compile()
    assert not re.search(r"f32\[5000,8\]\S* copy\(", program.as_text())
