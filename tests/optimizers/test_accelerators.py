"""What a GPU needs of a step, checked without one: kernels, no waits, no retraces."""

import collections
import re
from unittest import mock

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import BACKEND, array, recorded_operators, sparse, stepper, tensor, weight
from tests.optimizers.cases import MATRIX_RULES, every_optimizer


def demanding(name):
    schedule = keras_optim.schedules.linear_warmup(keras_optim.schedules.step_decay(0.1, 2), 3)
    return BY_NAME[name](
        schedule, weight_decay=0.1, global_clipnorm=1.0, gradient_accumulation_steps=2, use_ema=True
    )


def operator_calls(optimizer, count, dtype="float32", steps=1):
    """The operators of eager steps after the first, with the meta device standing in for a GPU."""
    with keras.device("meta"):
        weights = [keras.Variable("zeros", (30, 20), dtype) for _ in range(count)]
        gradients = [keras.ops.zeros((30, 20), dtype) for _ in weights]
        optimizer.apply(gradients, weights)
        with recorded_operators() as calls:
            for _ in range(steps):
                optimizer.apply(gradients, weights)
    return calls


@pytest.mark.backend("torch")
@pytest.mark.parametrize(("name", "most"), [("momentum", 8), ("rmsprop", 11), ("nadam", 40)])
def test_pytorch_makes_no_more_calls_than_keras(name, most):
    """`most` is the count of Keras 3.16."""
    assert len(operator_calls(BY_NAME[name](), 200)) <= most


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", [name for name in BY_NAME if name not in MATRIX_RULES])
def test_pytorchs_calls_do_not_grow_with_the_weights(name):
    options = {"weight_decay": 0.1, "global_clipnorm": 1.0, "use_ema": True}
    few, many = (len(operator_calls(BY_NAME[name](**options), count)) for count in (3, 30))
    assert few == many


FEATURES = {
    "clipped": {"clipnorm": 1.0, "weight_decay": 0.1, "state_dtype": "bfloat16"},
    "int8": {"global_clipnorm": 1.0, "state_dtype": "int8", "use_ema": True},
    "accumulated": {"gradient_accumulation_steps": 2, "clipvalue": 1.0, "loss_scale_factor": 2.0},
    "plain": {"fused": False, "global_clipnorm": 1.0, "state_dtype": "int8"},
}


@pytest.mark.backend("torch")
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", BY_NAME)
def test_the_portable_way_suits_any_device(name, feature):
    """CUDA refuses most mixtures of host and device tensors. MPS has no float64, and may read the
    source of a copy that does not block after it is freed."""
    options = FEATURES[feature] | {"soap": {"precondition_frequency": 1}}.get(name, {})
    if name in ("adagrad", "yogi"):
        options["initial_accumulator_value"] = 0.1
    optimizer = BY_NAME[name](**options)
    optimizer.add_group(var_names="variable", rate_multiplier=0.5)
    for call in operator_calls(optimizer, 2, "bfloat16" if feature == "int8" else "float32", 3):
        assert len({each.device for each in call.operands}) <= 1 or call.name == "copy_", call.name
        assert not [x for x in call.results if x.is_meta and "float64" in str(x.dtype)], call.name
        assert not call.keywords.get("non_blocking")


@pytest.mark.backend("torch")
def test_a_device_without_factorisations_has_them_done_on_the_cpu():
    from keras_optim.backends.torch.arrays import TorchArrays

    torch = pytest.importorskip("torch")
    arrays, on_mps = TorchArrays(torch.device("mps")), mock.Mock()
    on_mps.cpu.return_value, on_mps.dtype = torch.diag(torch.tensor([1.0, 3.0])), torch.float32
    arrays.from_host = lambda x: x
    assert abs(arrays.eigh(on_mps)).tolist() == [[0, 1], [1, 0]]
    assert abs(arrays.qr(on_mps)).tolist() == [[1, 0], [0, 1]]


@pytest.mark.backend("torch")
@pytest.mark.parametrize("compiled", [False, True])
def test_products_ignore_the_precision_that_a_script_allows_its_model(compiled):
    torch = pytest.importorskip("torch")
    gradient, ends = tensor(np.random.default_rng(0).normal(size=(64, 256))), []
    for precision in ("highest", "medium"):
        variable = weight(np.zeros((64, 256)))
        step = stepper(keras_optim.Muon(1.0), [variable], compiled)
        torch.set_float32_matmul_precision(precision)
        try:
            with torch.autocast(gradient.device.type, enabled=precision == "medium"):
                step([gradient])
            assert torch.get_float32_matmul_precision() == precision
        finally:
            torch.set_float32_matmul_precision("highest")
        ends.append(array(variable))
    np.testing.assert_array_equal(*ends)


def lowered_for_cuda(optimizer, count=80):
    jax = pytest.importorskip("jax")
    weights = [weight(np.ones((64, 32))) for _ in range(count)]
    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        jax.default_matmul_precision("default"),
    ):
        optimizer.build(weights)
        values, state = ([x.value for x in group] for group in (weights, optimizer.variables))
        traced = jax.jit(optimizer.stateless_apply).trace(state, values, values)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def operation_count(text, function="main"):
    """With calls inlined, and without constants and broadcasts."""
    body = re.search(rf"func.func \w+ @{re.escape(function)}\((.*?)\n  }}", text, re.DOTALL)[1]
    own = re.findall(r'= "?(?:stablehlo|chlo)\.(?!constant|broadcast)', body)
    calls = collections.Counter(re.findall(r"call @([^(]+)", body))
    return len(own) + sum(count * operation_count(text, name) for name, count in calls.items())


@pytest.mark.backend("jax")
@pytest.mark.parametrize(("options", "most"), [({}, 1.1), ({"global_clipnorm": 1.0}, 1.2)], ids=str)
def test_xla_gets_a_program_about_as_small_as_keras(options, most):
    ours, theirs = (lowered_for_cuda(x.AdamW(**options)) for x in (keras_optim, keras.optimizers))
    assert operation_count(ours) <= most * operation_count(theirs)


@pytest.mark.backend("jax")
@pytest.mark.parametrize("name", ["muon", "soap"])
def test_every_product_on_xla_has_its_dtypes_full_precision(name):
    products = re.findall(r"stablehlo.dot_general.*", lowered_for_cuda(BY_NAME[name](), 1))
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in each for each in products)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_tensorflow_keeps_products_out_of_tf32(xla, monkeypatch):
    gradient, ends = tensor(np.random.default_rng(0).normal(size=(6, 13))), []
    for has_tf32 in (True, False):
        monkeypatch.setattr(
            "keras_optim.backends.tensorflow.arrays._may_use_tf32", lambda x=has_tf32: x
        )
        variable = weight(np.zeros(gradient.shape))
        step = stepper(keras_optim.Muon(1.0, fused=False), [variable], xla=xla)
        step([gradient])
        graph = str(step.get_concrete_function([gradient]).graph.as_graph_def())
        assert (("XlaDotV2" if xla else "DT_DOUBLE") in graph) == has_tf32
        ends.append(array(variable))
    np.testing.assert_allclose(*ends, atol=1e-5)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", ["adam", "nadam", "prodigy"])
def test_pytorch_compiles_accumulation_with_the_weights_on_another_device(name):
    torch = pytest.importorskip("torch")
    with keras.device("meta"):
        optimizer, variable = demanding(name), keras.Variable("zeros", (3, 2))
        step = stepper(optimizer, [variable])
        for _ in range(4):
            step([torch.empty(3, 2, device="meta")])
    assert int(optimizer.variables[0]._value) == 4


def compiled_text(optimizer, count, sparse_rows=False):
    """XLA's optimised program for a step."""
    weights = [weight(np.ones((8, 2))) for _ in range(count)]
    gradients = [
        sparse([1, 5, 1], np.ones((3, 2)), (8, 2)) if sparse_rows else tensor(np.ones((8, 2)))
    ] * count
    optimizer.build(weights)
    if BACKEND == "tensorflow":
        step = stepper(optimizer, weights, xla=True)
        return step.experimental_get_compiler_ir(gradients)(stage="hlo")
    state, values = ([each.value for each in group] for group in (optimizer.variables, weights))
    jax = pytest.importorskip("jax")
    return jax.jit(optimizer.stateless_apply).lower(state, gradients, values).compile().as_text()


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm"])
def test_clipping_takes_no_conditional(clipping):
    text = compiled_text(keras_optim.Adam(**{clipping: 1.0}), 5)
    assert "sqrt(" in text
    assert "conditional(" not in text


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}, {"lazy": True}], ids=str)
def test_an_embedding_under_xla_takes_no_loop(options):
    text = compiled_text(keras_optim.Adam(**options), 1, sparse_rows=True)
    assert "scatter(" in text
    assert "while(" not in text
    assert text.count(" sort(") <= ("lazy" in options)


@pytest.mark.backend("tensorflow")
@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize("name", ["adam", "nadam", "lamb", "muon"])
def test_tensorflow_neither_branches_nor_compiles_unasked(name):
    """A branch reads its condition from the device, and Apple's plug-in has no XLA."""
    step = stepper(BY_NAME[name](weight_decay=0.1, clipnorm=1.0), [weight(np.ones((400, 400)))])
    graph = step.get_concrete_function([tensor(np.ones((400, 400)))]).graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    assert not [node.op for node in nodes if re.search("Case|If|Switch", node.op)]
    assert "_XlaMustCompile" not in str(graph)


@pytest.mark.backend("tensorflow")
@every_optimizer
def test_tensorflow_traces_once(name):
    optimizer = demanding(name)
    step = stepper(optimizer, [weight([1.0, 2.0])])
    for decay in (0.1, 0.2, 0.3):
        optimizer.weight_decay = decay
        step([tensor([1.0, 1.0])])
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.backend("jax")
@pytest.mark.usefixtures("no_kernel")
@every_optimizer
def test_jax_neither_transfers_nor_retraces(name):
    jax = pytest.importorskip("jax")
    optimizer, variable = demanding(name), weight([1.0, 2.0])
    optimizer.build([variable])
    traces = []

    @jax.jit
    def step(state, gradients, values):
        traces.append(None)
        return optimizer.stateless_apply(state, gradients, values)

    values, state = [variable.value], [each.value for each in optimizer.variables]
    gradients = [tensor([1.0, 1.0])]
    values, state = step(state, gradients, values)
    with jax.transfer_guard("disallow"):
        for _ in range(3):
            values, state = step(state, gradients, values)
    assert len(traces) == 1


@pytest.mark.backend("jax")
@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize("clipping", ["global_clipnorm", "clipnorm"])
def test_the_compiled_program_grows_in_step_with_the_number_of_tensors(clipping):
    jax = pytest.importorskip("jax")

    def operands(count):
        optimizer = keras_optim.Adam(**{clipping: 1.0})
        weights = [weight([1.0, 2.0]) for _ in range(count)]
        optimizer.build(weights)
        values, state = ([each.value for each in group] for group in (weights, optimizer.variables))
        lowered = jax.jit(optimizer.stateless_apply).lower(state, values, values)
        return lowered.compile().as_text().count("%")

    assert operands(40) <= 10 * operands(4)


@pytest.mark.backend("torch")
@every_optimizer
def test_pytorch_never_reads_from_the_weights_device(name):
    """Meta tensors have no values, so any read raises."""
    torch = pytest.importorskip("torch")
    with keras.device("meta"):
        weights = [keras.Variable("zeros", shape) for shape in [(3,), (200, 200)]]
    optimizer = demanding(name)
    for _ in range(4):
        optimizer.apply([torch.empty(each.shape, device="meta") for each in weights], weights)
    assert all(slot.value.is_meta for each in weights for slot in optimizer.slots(each).values())
    assert int(optimizer.iterations) == 2


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", ["nesterov", "rmsprop", "adam", "nadam", "radam", "lamb"])
def test_pytorch_compiles_one_graph_that_equals_the_eager_step(name):
    torch = pytest.importorskip("torch")
    results = []
    for compiled in (True, False):
        optimizer, variable = demanding(name), weight([1.0, 2.0])
        step = stepper(optimizer, [variable], compiled)
        step([tensor([1.0, 3.0])])
        with torch.compiler.set_stance("fail_on_recompile"):
            for decay in (0.2, 0.3, 0.4):
                optimizer.weight_decay = decay
                step([tensor([decay, 3.0])])
        results.append(variable.numpy())
    np.testing.assert_allclose(*results, rtol=1e-6)
