import ctypes
import fcntl
import gc
import os
import subprocess
import sys
import time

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
    assert isinstance(cupy.empty(1).data.mem, cupy.cuda.memory.PooledMemory) != shared
    return cupy


@pytest.fixture(scope="session")
def take_gpu():
    """Gives a function that waits until this process has the GPU, which it keeps until it ends.

    Imports take longer than most tests, so tools/test_gpu starts the processes side by side and
    names a file in GPU_LOCK. Nothing may start CUDA before the call.
    """

    def take():
        # Taken out of the environment, since children share their parent's turn.
        if path := os.environ.pop("GPU_LOCK", None):
            lock = os.open(path, os.O_RDWR | os.O_CREAT)
            fcntl.flock(lock, fcntl.LOCK_EX)
            # A process that ends may lose its lock before the driver has its memory back.
            last = os.read(lock, 10).decode().strip()
            while last and os.path.exists(f"/proc/{last}"):
                time.sleep(0.01)
            os.pwrite(lock, b"%10d" % os.getpid(), 0)

    return take


@pytest.fixture
def gpu(request, take_gpu):
    """Gives the test the whole GPU, and leaves it empty for the next test of this process."""
    inside = request.config.getoption("inside")
    if request.node.get_closest_marker("isolated") and not inside:
        yield
        return
    request.getfixturevalue("shared")
    torch, cupy = map(pytest.importorskip, ["torch", "cupy"])
    if not gc.get_freeze_count():
        gc.freeze()  # or each collection would walk all that the imports made
    take_gpu()
    yield
    if not inside:
        for name in ("last_exc", "last_value", "last_traceback"):
            vars(sys).pop(name, None)  # a failed test's arrays would fail the next one
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def options():
    """Gives a function that sets options until the test ends."""
    defaults = {"cache": "auto", "release_threshold": "auto", "idle_release": "off", "spill": "off"}
    changed = set()

    def change(**values):
        changed.update(values)
        unipool.install(**values)

    yield change
    if changed:
        unipool.install(**{name: defaults[name] for name in changed})


@pytest.fixture(scope="session")
def soon():
    """Gives a function that says whether a condition comes true. Its timeout is no target."""

    def comes_true(condition):
        deadline = time.monotonic() + 10
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    return comes_true


@pytest.fixture(scope="session")
def load_stranger(tmp_path_factory):
    """Gives a function that loads a library with a static runtime, which unipool does not know."""
    folder = tmp_path_factory.mktemp("stranger")
    source, path = folder / "stranger.cc", folder / "libstranger.so"
    source.write_text("""#include <cuda_runtime.h>
        extern "C" int work(size_t size) {
          void *ptr;
          cudaError_t result = cudaMalloc(&ptr, size);
          return result ? result : cudaFree(ptr);
        }""")
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", source, "-o", path], check=True)
    return lambda: ctypes.CDLL(path)
