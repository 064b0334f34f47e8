"""A kernel works on addresses, so it must get only plain tensors, and take the backend's locks."""

import threading

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from tests.helpers import array, run_python, tensor, weight


@pytest.mark.oldest
@pytest.mark.backend("tensorflow")
def test_a_reader_in_another_thread_sees_whole_updates_and_loses_none():
    tf = pytest.importorskip("tensorflow")
    torn = []
    for _ in range(4):  # The first gather of a variable moves its memory.
        variable, optimizer = weight(np.zeros((1000, 1000))), keras_optim.SGD(1.0)
        optimizer.build([variable])
        step = tf.function(lambda o=optimizer: o.apply([tf.ones((1000, 1000))]))
        step()
        trainer = threading.Thread(target=lambda s=step: [s() for _ in range(40)])
        trainer.start()
        while trainer.is_alive():
            torn.append(np.ptp(tf.gather(variable.value, [0, 500, 999])))
        assert_array_equal(array(variable), -41)
    assert not any(torn)


@pytest.mark.oldest
@pytest.mark.backend("tensorflow")
def test_a_function_that_has_run_can_be_called_under_xla():
    tf = pytest.importorskip("tensorflow")
    variable, optimizer = weight(), keras_optim.Momentum(1.0)
    inner = tf.function(lambda: optimizer.apply([tf.constant(1.0)], [variable]))
    inner()
    outer = tf.function(lambda: inner())
    outer()
    tf.function(lambda: outer(), jit_compile=True)()
    assert array(variable) == pytest.approx(1 - 1 - 1.9 - 2.71)


@pytest.mark.backend("torch")
class TestOnPyTorch:
    @pytest.fixture(autouse=True)
    def _import(self):
        self.torch = pytest.importorskip("torch")

    def test_a_parameter_in_two_wrappers_takes_both_updates(self):
        module = self.torch.nn.Linear(500, 500, bias=False)
        self.torch.nn.init.zeros_(module.weight)
        weights = [keras.layers.TorchModuleWrapper(module).weights[0] for _ in range(2)]
        optimizer = keras_optim.SGD(1.0)
        for _ in range(20):
            optimizer.apply([tensor(np.ones((500, 500)))] * 2, weights)
        assert_array_equal(array(module.weight), -40)

    @pytest.mark.parametrize("kind", ["negated", "memoryless", "expanded"])
    def test_a_gradient_whose_memory_is_not_its_value(self, kind):
        variable, optimizer, ones = weight(np.zeros(64)), keras_optim.SGD(1.0), tensor(np.ones(64))
        gradient = {
            "negated": self.torch._neg_view(ones),
            "memoryless": self.torch._efficientzerotensor(64, device=ones.device),
            "expanded": tensor(3.0).expand(64),
        }[kind]
        for each in (ones, gradient, ones):
            optimizer.apply([each], [variable])
        assert_array_equal(array(variable), {"negated": -1, "memoryless": -2, "expanded": -5}[kind])

    def test_a_square_weight_that_is_transposed_in_place(self):
        variable, optimizer = weight(np.zeros((8, 8))), keras_optim.SGD(1.0)
        gradient = np.arange(64.0).reshape(8, 8)
        optimizer.apply([tensor(gradient)], [variable])
        variable.value.data = variable.value.data.T
        optimizer.apply([tensor(gradient)], [variable])
        assert_allclose(array(variable), -gradient.T - gradient)


@pytest.mark.once
def test_a_damaged_cache_is_compiled_anew(tmp_path):
    code = """
    import warnings
    warnings.simplefilter("error")
    from keras_optim.kernels.cpu import native
    print(native.c_function(1)(__import__("doubling").double).ctypes(4))
    """
    (tmp_path / "doubling.py").write_text("def double(x):\n    return 2 * x\n")
    assert run_python(code, NUMBA_CACHE_DIR="cache").strip() == "8"
    for path in (cached := list(tmp_path.glob("cache/*/*.nb*"))):
        path.write_bytes(path.read_bytes()[:20])
    assert cached
    assert run_python(code, NUMBA_CACHE_DIR="cache").strip() == "8"
