import functools

import numpy as np
import pytest

from keras_optim import Muon
from tests.helpers import HAS_GPU, IS_INTERPRETED, without_kernels


@pytest.fixture
def no_kernel():
    with without_kernels():
        yield


@pytest.fixture
def way(request):
    """The arguments for one way of running a step."""
    if request.param == "portable":
        request.getfixturevalue("no_kernel")
    return {"fused": request.param != "plain"}


@pytest.fixture(autouse=True, scope="session")
def libdevice_for_the_interpreter():
    """Triton's interpreter lacks CUDA's library of functions, so NumPy's stand in."""
    with pytest.MonkeyPatch.context() as patch:
        if IS_INTERPRETED:
            from triton.language import tensor
            from triton.language.extra import libdevice
            from triton.runtime.interpreter import TensorHandle

            def call(function, *operands):
                like = max(operands, key=lambda each: each.handle.data.size)
                values = function(*(each.handle.data for each in operands))
                return tensor(TensorHandle(values, like.handle.dtype), like.type)

            for name in ("expm1", "log1p", "tanh", "pow"):
                function = getattr(np, name.replace("pow", "power"))
                patch.setattr(libdevice, name, functools.partial(call, function))
        yield


@pytest.fixture(autouse=True)
def exact_muon(request, monkeypatch):
    """On a GPU too, tests hold Muon to a CPU's tolerances, unless they choose its precision."""
    if HAS_GPU and "ns_dtype" not in request.fixturenames:
        original = Muon._orthogonalised

        def as_on_a_cpu(self, x, step):
            step.on_accelerator = False
            return original(self, x, step)

        monkeypatch.setattr(Muon, "_orthogonalised", as_on_a_cpu)
