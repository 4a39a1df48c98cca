import gc

import pytest

import unipool
from unipool import _core


@pytest.fixture(autouse=True, scope="session")
def _gpu(request):
    # An isolated test's own process must not have CUDA started for it.
    if not request.config.getoption("inside"):
        try:
            _core.describe_driver()
        except unipool.Error as error:
            pytest.skip(str(error))


@pytest.fixture
def shared(request):
    """Installs unipool, unless --native asks to show that the test passes without it too."""
    gc.collect()
    if request.config.getoption("native"):
        return False
    unipool.install()
    return True


@pytest.fixture
def torch(shared):
    torch = pytest.importorskip("torch")
    assert torch.cuda.get_allocator_backend() == ("unipool" if shared else "native")
    torch.cuda.init()
    torch.manual_seed(0)
    return torch


@pytest.fixture
def cupy(shared):
    cupy = pytest.importorskip("cupy")
    assert (_core.pool_of(cupy.empty(1).data.ptr) != 0) == shared
    return cupy
