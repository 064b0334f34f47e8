"""The CPU kernel: that it is what runs, where it must not, and what raw memory could get wrong."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim.backends.active import backend
from keras_optim.backends.base import Backend
from keras_optim.kernels.cpu import arithmetic, platform
from keras_optim.optimizers import BY_NAME
from tests.helpers import (
    BACKEND,
    HAS_GPU,
    ROOT,
    array,
    run_python,
    small_model,
    stepper,
    tensor,
    weight,
)
from tests.optimizers.cases import every_optimizer

pytestmark = pytest.mark.skipif(
    HAS_GPU or bool(platform.host().why_unsupported()), reason="no CPU kernel runs here"
)


@pytest.fixture
def only_kernels(monkeypatch):
    def refuse(*_):
        pytest.fail("An elementwise stage ran without the kernel.")

    monkeypatch.setattr(Backend, "_each_weight", refuse)
    if BACKEND == "torch":
        monkeypatch.setattr("keras_optim.backends.torch.foreach.run", refuse)


@pytest.mark.usefixtures("only_kernels")
@every_optimizer
def test_training_runs_the_kernel_with_every_feature(name):
    options = {"weight_decay": 0.1, "global_clipnorm": 1.0, "gradient_accumulation_steps": 2}
    optimizer = BY_NAME[name](0.01, use_ema=True, state_dtype="int8", **options)
    model = small_model(optimizer, "bfloat16")
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 1)))
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 1)))
    assert int(optimizer.iterations) == 1
    assert all("compiled CPU kernels" in line for line in optimizer.explain().splitlines())


@pytest.mark.usefixtures("only_kernels")
def test_the_check_above_can_fail():
    with pytest.raises(pytest.fail.Exception, match="without the kernel"):
        keras_optim.SGD(fused=False).apply([tensor([1.0])], [weight([1.0])])


@pytest.mark.oldest
def test_explain_names_the_weights_the_way_and_the_reason():
    model = small_model()
    fast, plain = keras_optim.Muon(), keras_optim.Adam(fused=False)
    for optimizer in (fast, plain):
        optimizer.build(model.weights)
    matrices, vectors = fast.explain().splitlines()
    assert re.match(
        r"2 weights with 15 numbers \(\S+kernel, \S+kernel\).*kernels, with.*products", matrices
    )
    assert re.match(r"2 weights with 4 numbers .*bias.* on cpu: compiled CPU kernels\.$", vectors)
    assert re.match(r"4 weights .* operations, because `fused=False` is set\.$", plain.explain())


def test_a_kernel_that_disagrees_is_not_used(monkeypatch):
    class Own(keras_optim.Optimizer):
        def rule(self, gradient, slots, step):
            return keras_optim.Update(gradient * 1234)

    monkeypatch.setitem(arithmetic._FLOAT_INSTRUCTIONS, "add", "fsub")
    optimizer, variable = Own(), weight([1.0])
    with pytest.warns(UserWarning, match="own operations.*disagrees with NumPy about `weight`"):
        optimizer.apply([tensor([1.0])], [variable])
    assert array(variable) == 1235


@pytest.mark.backend("jax")
def test_a_jaxlib_that_refuses_our_handler_takes_the_portable_way():
    code = """
    import warnings, jax, keras, keras_optim
    jax.ffi.register_ffi_target = lambda *_, **__: None
    variable, optimizer = keras.Variable([1.0]), keras_optim.SGD(0.25)
    with warnings.catch_warnings(record=True) as caught:
        optimizer.apply([keras.ops.ones(1)], [variable])
    print(variable.numpy(), len(caught), optimizer.explain())
    """
    assert re.match(r"\[0.75\] 1 .*XLA's kernels, because", run_python(code))


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 65_536, 65_537, 1_000_001])
@pytest.mark.oldest
def test_every_element_and_no_other_is_updated(size):
    weights = [weight(np.zeros(n), name=f"w{i}") for i, n in enumerate((3, size, 3))]
    gradients = [np.arange(each.shape[0], dtype="float32") for each in weights]
    keras_optim.Momentum(1.0).apply(list(map(tensor, gradients)), weights)
    for variable, gradient in zip(weights, gradients, strict=True):
        assert_array_equal(array(variable), -gradient)


@pytest.mark.oldest
def test_nan_spreads_and_subnormal_moments_do_not_last():
    optimizer, variable = keras_optim.Adamax(beta_1=0.5), weight([0.0, 0.0])
    for gradient in ([np.nan, 3e-38], [1.0, 0.0]):
        optimizer.apply([tensor(gradient)], [variable])
    assert np.isnan(array(optimizer.slots(variable)["infinity_norm"])[0])
    assert not 0 < array(optimizer.slots(variable)["first_moment"])[1] < 2.0**-126


@pytest.mark.oldest
def test_a_value_that_was_read_before_the_step_keeps_it():
    variable = weight(np.ones(100))
    step = stepper(keras_optim.SGD(1.0), [variable], compiled=BACKEND != "torch")
    before = backend.copy(backend.read(variable))
    step([tensor(np.ones(100))])
    assert (array(before).sum(), array(variable).sum()) == (100, 0)


@pytest.mark.oldest
def test_two_threads_step_at_once():
    def train(seed):
        variable, optimizer = weight(np.zeros(1_000_000)), keras_optim.Lamb(0.1)
        gradient = tensor(np.random.default_rng(seed).normal(size=1_000_000))
        for _ in range(5):
            optimizer.apply([gradient], [variable])
        return array(variable)

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(train, (0, 1))), [train(0), train(1)])


@pytest.mark.backend("torch")
def test_forked_loaders_and_a_home_that_cannot_be_written(tmp_path):
    """Files stand where the caches would go, so even root can't write there."""
    shutil.copytree(
        ROOT / "keras_optim", "keras_optim", ignore=shutil.ignore_patterns("__pycache__")
    )
    for blocked in ("keras_optim/kernels/cpu/__pycache__", "home"):
        (tmp_path / blocked).touch()
    code = """
    import keras, torch, keras_optim
    model = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, (250_000, 1))])
    model.compile(keras_optim.SGD(1e-3), "mse")
    data = torch.utils.data.TensorDataset(torch.ones(4, 4), torch.ones(4, 1))
    loader = torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context="fork")
    model.fit(loader, epochs=2, verbose=0)
    print(int(model.optimizer.iterations), keras_optim.__file__)
    """
    home = str(tmp_path / "home")
    output = run_python(code, HOME=home, XDG_CACHE_HOME=home, KERAS_HOME=str(tmp_path))
    assert output.split() == ["4", str(tmp_path / "keras_optim/__init__.py")]


@pytest.mark.backend("torch")
def test_pytorch_notices_the_write_and_weights_that_moved():
    torch = pytest.importorskip("torch")
    variable, optimizer = weight(np.ones((40, 30))), keras_optim.SGD(1.0)
    loss = variable.value.square().sum()
    gradient = tensor(np.arange(1200.0).reshape(40, 30))
    optimizer.apply([gradient], [variable])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    for moved in (torch.zeros(40, 30), torch.zeros(30, 40).T):
        variable.value.data = moved
        optimizer.apply([gradient], [variable])
        assert_array_equal(array(variable), -array(gradient))


@pytest.mark.oldest
@pytest.mark.backend("jax")
class TestUnderJaxsTransformations:
    @pytest.fixture(autouse=True)
    def _step(self):
        self.jax = pytest.importorskip("jax")
        optimizer = keras_optim.Momentum(0.5, global_clipnorm=100.0)
        optimizer.build([weight([1.0, 2.0])])
        state = [each.value for each in optimizer.variables]
        self.step = lambda g: optimizer.stateless_apply(state, [g], [tensor([1.0, 2.0])])[0][0]

    def test_grad(self):
        gradient = self.jax.grad(lambda g: self.step(g).sum())(tensor([1.0, 3.0]))
        assert_allclose(gradient, [-0.5, -0.5])

    def test_vmap(self):
        assert_allclose(self.jax.vmap(self.step)(tensor([[2, 2], [0, 4]])), [[0, 1], [1, 0]])

    def test_export(self):
        exported = pytest.importorskip("jax.export").export(self.jax.jit(self.step))(
            tensor([0.0, 0.0])
        )
        assert "custom_call" not in exported.mlir_module()
        assert_allclose(exported.call(tensor([2.0, 2.0])), [0, 1])

    def test_shard_map(self):
        mesh, whole = self.jax.make_mesh((1,), "x"), self.jax.sharding.PartitionSpec()
        mapped = self.jax.shard_map(self.step, mesh=mesh, in_specs=whole, out_specs=whole)
        assert_allclose(self.jax.jit(mapped)(tensor([2.0, 2.0])), [0, 1])


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("was_traced", [False, True])
@pytest.mark.oldest
def test_a_saved_model_holds_no_op_of_ours(was_traced):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.weight, module.optimizer = tf.Variable([1.0]), keras_optim.SGD(0.25)
    module.optimizer.build([module.weight])
    module.train = tf.function(
        lambda: module.optimizer.apply([tf.ones(1)], [module.weight]), input_signature=[]
    )
    if was_traced:
        module.train()
    tf.saved_model.save(module, "saved")
    with open("saved/saved_model.pb", "rb") as file:
        assert b"KerasOptimStep" not in file.read()
    loaded = tf.saved_model.load("saved")
    loaded.train()
    assert array(loaded.weight) == 0.75 - 0.25 * was_traced
