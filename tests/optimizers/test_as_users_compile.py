"""The backends' own compilers at full optimisation, which may reorder what ours relies on."""

import json

import numpy as np
import pytest

from keras_optim.optimizers import BY_NAME
from tests.helpers import array, run_python, stepper, tensor, weight, without_kernels
from tests.optimizers.reference import Reference

CASES = [
    ("adam", {"weight_decay": 0.1, "global_clipnorm": 1.0, "use_ema": True}, "float32"),
    ("momentum", {"gradient_accumulation_steps": 2, "clipnorm": 1.0}, "bfloat16"),
    ("muon", {"ns_dtype": "float32"}, "float32"),
]
START = np.ones((4, 4))
#: One's square overflows, and the steps are smaller than bfloat16's spacing.
GRADIENTS = (
    np.random.default_rng(0).integers(1, 16, (12, 4, 4))
    / 8
    * np.r_[2.0**70, [1] * 11][:, None, None]
)


def gradients_for(options):
    return GRADIENTS[1:] if "ns_dtype" in options else GRADIENTS


def compiled_ends():
    for name, options, dtype in CASES:
        variable = weight(START, dtype)
        step = stepper(BY_NAME[name](0.004, **options), [variable], xla=True)
        with without_kernels():
            for gradient in gradients_for(options):
                step([tensor(gradient, dtype)])
        yield array(variable).tolist()


def test_xla_and_inductor_follow_the_reference():
    code = f"from {__name__} import *; print(json.dumps(list(compiled_ends())))"
    ends = json.loads(
        run_python(code, XLA_FLAGS="", JAX_ENABLE_COMPILATION_CACHE="false").splitlines()[-1]
    )
    for (name, options, dtype), end in zip(CASES, ends, strict=True):
        reference = Reference(name, options, [START], 0.004)
        for gradient in gradients_for(options):
            reference.apply([gradient])
        tolerance = 2**-9 if dtype == "bfloat16" else 2e-6
        assert np.array(end) == pytest.approx(reference.weights[0], abs=tolerance, rel=0), name
