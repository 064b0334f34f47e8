import contextlib
import importlib
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import keras
import numpy as np

from keras_optim.backends.active import backend

BACKEND = keras.config.backend()
ROOT = Path(__file__).parent.parent
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = backend.is_on_accelerator(keras.Variable(0.0))


def array(tensor):
    return np.array(keras.ops.convert_to_numpy(tensor), "float64")


def tensor(values, dtype="float32"):
    return keras.ops.convert_to_tensor(np.array(values, dtype), dtype)


def weight(values=1.0, dtype="float32", name="w"):
    return keras.Variable(tensor(values, dtype), dtype=dtype, name=name)


def sparse(indices, values, shape, dtype="float32"):
    """The backend's sparse gradient for these rows, duplicates and all."""
    values = tensor(values, dtype)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(values, tf.constant(indices), tf.constant(shape))
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        return BCOO((values, tensor(indices, "int32")[:, None]), shape=shape)
    import torch

    return torch.sparse_coo_tensor([list(indices)], values, shape, check_invariants=True)


def descend(optimizer, gradient, steps=1, start=1.0, dtype="float32"):
    """The weight after `steps` updates with one gradient."""
    variable = weight(start, dtype)
    step = stepper(optimizer, [variable], compiled=steps > 20 and BACKEND != "torch")
    gradient = tensor(gradient, dtype)
    for _ in range(steps):
        step([gradient])
    return array(variable)


def stepper(optimizer, weights, compiled=True, xla=False):
    """A function of the gradients that takes one step, as a custom loop on this backend would."""
    optimizer.build(weights)

    def step(gradients):
        optimizer.apply(gradients, weights)

    if not compiled:
        return step
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(step, jit_compile=xla)
    if BACKEND == "torch":
        import torch

        torch.compiler.reset()
        return torch.compile(step, fullgraph=True, backend="inductor" if xla else "eager")
    import jax

    pure = jax.jit(optimizer.stateless_apply)

    def stateless_step(gradients):
        state = [variable.value for variable in optimizer.variables]
        values, state = pure(state, gradients, [variable.value for variable in weights])
        for variable, value in zip(
            [*weights, *optimizer.variables], [*values, *state], strict=True
        ):
            variable.assign(value)

    return stateless_step


@contextlib.contextmanager
def without_kernels():
    """Steps use the backend's own operations, as on a device that we have no kernels for."""
    modules = ["cpu_kernels", *["torch.on_gpu"] * (BACKEND == "torch")]
    with contextlib.ExitStack() as stack:
        for name in modules:
            stack.enter_context(
                mock.patch(f"keras_optim.backends.{name}.why_not", return_value="a test")
            )
        yield


@contextlib.contextmanager
def recorded_operators():
    """Gives a list that fills with PyTorch's operator calls, and the tensors of each."""
    import torch

    def tensors(values):
        return list(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(values)))

    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            call = types.SimpleNamespace(
                name=function.__name__.partition(".")[0], keywords=keywords or {}
            )
            call.operands, call.results = tensors((arguments, keywords)), tensors(result)
            calls.append(call)
            return result

    with Recorder():
        yield calls


@contextlib.contextmanager
def x64():
    if not hasattr(keras.config, "x64_mode"):  # Before Keras 3.16, only JAX needs telling.
        with (
            importlib.import_module("jax.experimental").enable_x64()
            if BACKEND == "jax"
            else contextlib.nullcontext()
        ):
            yield
        return
    previous = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        keras.config.set_x64_mode(previous)


def regression(rows=32):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, x @ np.array([[1.0], [-2.0], [0.5], [3.0]], "float32")


def small_model(optimizer=None, dtype=None, **compile_arguments):
    """Two dense layers, with the same starting weights every time."""
    start = keras.initializers.GlorotUniform
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(3, "tanh", kernel_initializer=start(1), dtype=dtype),
            keras.layers.Dense(1, kernel_initializer=start(2), dtype=dtype),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_arguments)
    return model


def fit(model, epochs=1, batch_size=8, rows=32, **arguments):
    arguments = {"shuffle": False, "verbose": 0, **arguments}
    return model.fit(*regression(rows), epochs=epochs, batch_size=batch_size, **arguments)


def assert_same_weights(first, second, tolerance=0.0):
    for one, other in zip(first.weights, second.weights, strict=True):
        np.testing.assert_allclose(array(one), array(other), rtol=tolerance, atol=tolerance)


def blocks(page, language):
    """The examples in a Markdown file."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_python(code, *arguments, **environment):
    """Run code in a fresh process, and return what it printed."""
    path = (str(ROOT), os.environ.get("PYTHONPATH"))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
