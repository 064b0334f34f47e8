import gc
import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault(
    "KERAS_BACKEND", next(filter(importlib.util.find_spec, ("tensorflow", "jax", "torch")))
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The tests compile thousands of tiny programs. This skips LLVM's passes, and none of XLA's own.
# `test_as_users_compile.py` runs without it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# On a GPU, a model's own products would be in TF32, and each test worker would take all memory.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["MPLBACKEND"] = "agg"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_for_this_backend(item):
        marker = item.get_closest_marker("backend")
        return marker is None or os.environ["KERAS_BACKEND"] in marker.args

    config.hook.pytest_deselected(items=[item for item in items if not is_for_this_backend(item)])
    items[:] = filter(is_for_this_backend, items)


def pytest_collection_finish():
    """The libraries' millions of objects never become garbage, so stop searching them for it."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
