"""Code that is not routed gets what PyTorch has freed, while PyTorch's weights stay."""

import ctypes
import subprocess
from contextlib import nullcontext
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


def fill_the_card_with_cache(torch):
    """To its last page, or it would be luck which call is the first to find no room."""
    freed = torch.empty(unipool.stats().device_free - 128 * MiB, dtype=torch.uint8, device="cuda")
    allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    while allocate(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2 * MiB)) == 0:
        pass
    del freed
    torch.cuda.synchronize()
    assert unipool.stats().device_free < 16 * MiB


def use_cublas(torch, ones):
    assert (ones @ ones).max() == 64


def use_cufft(torch, ones):
    assert torch.view_as_real(torch.fft.fft2(ones)).max() == 4096


def use_nccl(torch, ones):
    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(ones)
    assert ones.max() == 1
    distributed.destroy_process_group()


def use_cupys_kernel(_torch, ones):
    import cupy

    source = """__device__ float table[1 << 24];
        extern "C" __global__ void swap(float *data) {
          *data = atomicExch(&table[int(*data)], *data);
        }"""
    cupy.RawKernel(source, "swap")((1,), (1,), (ones.data_ptr(),))
    assert ones[0, 0].item() == 0


def start(control):
    install(control)
    import cupy  # noqa: F401 (a load could hand the cache back)
    import torch

    ones = torch.ones(64, 64, device="cuda")
    assert ones.max() == 1
    return torch, ones, load_weights(torch)[0]


@controlled
@pytest.mark.parametrize("use", [use_cublas, use_cufft, use_cupys_kernel, use_nccl])
def test_code_is_first_used_when_the_cache_fills_the_card(control, use):
    torch, ones, _weights = start(control)
    fill_the_card_with_cache(torch)
    with pytest.raises(RuntimeError) if control else nullcontext() as failure:
        use(torch, ones)
    print(failure)
    assert unipool.stats().cache_limit == unipool.stats().device_total


@controlled
def test_a_launch_finds_room_for_a_large_stack(control):
    torch, ones, _weights = start(control)
    import cupy

    source = """extern "C" __global__ void twice(float *data) {
          volatile float table[4096];
          for (int i = 0; i < 4096; i++) table[i] = 2 * i;
          *data = table[int(*data)];
        }"""
    kernel = cupy.RawKernel(source, "twice")
    assert kernel.local_size_bytes >= 4 * 4096
    fill_the_card_with_cache(torch)
    with pytest.raises(RuntimeError, match="out of memory") if control else nullcontext():
        kernel((1,), (1,), (ones.data_ptr(),))
    assert ones[0, 0].item() == (1 if control else 2)


@controlled
def test_a_launch_finds_room_for_its_librarys_variables(control):
    torch, _ones, _weights = start(control)
    source = b""".version 7.0
        .target sm_75
        .address_size 64
        .visible .global .align 4 .b8 table[67108864];
        .visible .entry mark() { st.global.u32 [table], 1; ret; }"""
    driver = ctypes.CDLL("libcuda.so.1")
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    no_options = (None, None, 0) * 2
    assert driver.cuLibraryLoadData(ctypes.byref(library), source, *no_options) == 0
    assert driver.cuLibraryGetKernel(ctypes.byref(kernel), library, b"mark") == 0
    launch = partial(driver.cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    fill_the_card_with_cache(torch)
    assert launch() == (2 if control else 0)
    torch.cuda.synchronize()


def use_many_kernels(torch, ones):
    """A few can fit in the room that the driver already has for code."""
    floats = torch.float32, torch.float64, torch.float16, torch.bfloat16
    integers = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
    for data in map(ones.to, floats + integers):
        data.sort(), data.topk(2), data.cumprod(0), data.median(), data.unique(), data.cumsum(1)
        data.cummax(0), data.mode(), data.kthvalue(2), data.argmin(), data.flip(0), data.tril()


@controlled
def test_a_launch_that_finds_no_room_for_its_code_says_so_and_harms_no_other(control):
    """The driver loads a kernel at its first launch, and does not try again."""
    torch, ones, _weights = start(control)
    fill_the_card_with_cache(torch)
    for error in ("out of memory", "unknown error"):
        with pytest.raises(RuntimeError, match=error):
            use_many_kernels(torch, ones)
        assert ones.max() == 1
        torch.cuda.empty_cache()
