"""Code that is not routed gets what PyTorch has freed, while PyTorch's weights stay."""

import ctypes
import subprocess
from functools import partial

import pytest
from helpers import PLUGIN_HOST, MiB, build_library

import unipool

pytestmark = pytest.mark.isolated
# The frameworks' own allocators fail these too. This is the control: a cache that nobody can ask.
controlled = pytest.mark.parametrize("control", [False, True], ids=["default", "control"])


def load_weights(torch):
    total = unipool.stats().device_total
    return torch.empty(total // 5, dtype=torch.uint8, device="cuda"), total * 6 // 10


def use_and_free(torch, size):
    torch.empty(size, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()


def install(control):
    unipool.install(**{"route": "off", "cache": "100%"} if control else {})


@controlled
def test_cupys_own_calls(control):
    import cupy
    import torch

    install(control)
    runtime = cupy.cuda.runtime
    _weights, size = load_weights(torch)
    if control:
        use_and_free(torch, size)
        with pytest.raises(runtime.CUDARuntimeError):
            runtime.malloc(size)
        return
    floats = cupy.cuda.texture.ChannelFormatDescriptor(
        32, 0, 0, 0, runtime.cudaChannelFormatKindFloat
    )
    for allocate in (
        lambda: cupy.cuda.MemoryPool().malloc(size),
        lambda: cupy.cuda.texture.CUDAarray(floats, 2048, 2048, size // (16 * MiB)),
        lambda: cupy.cuda.malloc_async(size),  # last, since the pool then sees an outsider
    ):
        use_and_free(torch, size)
        assert unipool.stats().cache_limit > size > unipool.stats().device_free
        allocate()
        runtime.deviceSynchronize()


def test_cupy_that_started_first():
    import cupy

    cupy.empty(1)
    install(control=False)
    import torch

    _weights, size = load_weights(torch)
    use_and_free(torch, size)
    assert cupy.cuda.runtime.malloc(size)


@controlled
@pytest.mark.parametrize("loader", ["python", "c"])
def test_a_library_with_a_static_runtime_that_is_loaded_last(control, loader, tmp_path):
    source, path = tmp_path / "solver.cc", tmp_path / "libsolver.so"
    source.write_text("""#include <cuda_runtime.h>
        extern "C" int work(size_t size) { void *ptr; return cudaMalloc(&ptr, size); }""")
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", source, "-o", path], check=True)
    install(control)
    import torch

    _weights, size = load_weights(torch)
    host = ctypes.CDLL(build_library(tmp_path / "libhost.so", PLUGIN_HOST))
    use_and_free(torch, size)
    work = ctypes.CDLL(path).work if loader == "python" else partial(host.run, bytes(path))
    assert work(ctypes.c_size_t(size)) == (2 if control else 0)
