import pytest

from tests.helpers import without_kernels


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
