"""The driver finds room for its own needs on a GPU that PyTorch has filled and freed.

The frameworks' own allocators fail these. The tests share a process, in which they must come first,
since each is about the first use of some code.
"""

import contextlib
import ctypes
from functools import partial

import pytest
from helpers import ROOT, MiB, build_library, driver, output, program

import unipool

pytestmark = pytest.mark.usefixtures("gpu")
LARGE_VARIABLE = """.version 7.0
    .target sm_75
    .address_size 64
    .visible .global .align 4 .b8 table[67108864];
    .visible .entry mark() { st.global.u32 [table], 1; ret; }"""


@pytest.fixture
def ones(torch):
    ones = torch.ones(64, 64, device="cuda")
    assert ones.max() == 1
    return ones


@contextlib.contextmanager
def full_gpu(torch):
    """Gives a list of one tensor, with most of the GPU, for the test to drop.

    The rest is taken to its last page, or it would be luck which call is the first to find no room.
    """
    unipool.trim()
    size = unipool.stats().device_free - 128 * MiB
    most, rest = [torch.empty(size, dtype=torch.uint8, device="cuda")], []
    allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    try:
        for size in (32 * MiB, 2 * MiB):
            while allocate(ctypes.byref(taken := ctypes.c_void_p()), ctypes.c_size_t(size)) == 0:
                rest.append(taken)
        assert unipool.stats().device_free < 16 * MiB
        yield most
    finally:
        for taken in rest:
            driver("cuMemFree_v2", taken)


@contextlib.contextmanager
def just_freed(torch, options):
    """The cache keeps the whole GPU for a moment, in which a call passes only by being retried."""
    options(cache="100%")
    with full_gpu(torch) as most:
        most.clear()
        yield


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


@pytest.mark.parametrize("use", [use_cufft, use_cublas, use_cupys_kernel, use_nccl])
def test_code_is_first_used_when_the_cache_fills_the_gpu(torch, ones, options, use):
    with just_freed(torch, options):
        use(torch, ones)


def test_a_launch_finds_room_for_a_large_stack(torch, cupy, ones, options):
    source = """extern "C" __global__ void twice(float *data) {
          volatile float table[4096];
          for (int i = 0; i < 4096; i++) table[i] = 2 * i;
          *data = table[int(*data)];
        }"""
    kernel = cupy.RawKernel(source, "twice")
    assert kernel.local_size_bytes >= 4 * 4096
    with just_freed(torch, options):
        kernel((1,), (1,), (ones.data_ptr(),))
    assert ones[0, 0].item() == 2


def test_a_launch_finds_room_for_its_librarys_variables(torch, ones, options):
    source = LARGE_VARIABLE.encode()
    cuda = ctypes.CDLL("libcuda.so.1")
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    no_options = (None, None, 0) * 2
    assert cuda.cuLibraryLoadData(ctypes.byref(library), source, *no_options) == 0
    assert cuda.cuLibraryGetKernel(ctypes.byref(kernel), library, b"mark") == 0
    launch = partial(cuda.cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    with just_freed(torch, options):
        assert launch() == 0
    torch.cuda.synchronize()


def use_many_kernels(torch, ones):
    """A few can fit in the room that the driver already has for code."""
    floats = torch.float32, torch.float64, torch.float16, torch.bfloat16
    integers = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
    for data in map(ones.to, floats + integers):
        data.sort(), data.topk(2), data.cumprod(0), data.median(), data.unique(), data.cumsum(1)
        data.cummax(0), data.mode(), data.kthvalue(2), data.argmin(), data.flip(0), data.tril()


def use_triton(ones):
    import triton
    import triton.language as language

    @triton.jit
    def clear(data):
        language.store(data, 0.0)

    clear[(1,)](ones)
    assert ones[0, 0].item() == 0


def test_code_that_is_not_retried_finds_room_after_a_synchronization(torch, ones, tmp_path):
    source = """int cuModuleLoadData(void *, const char *), cuModuleGetGlobal_v2();
        int load(const char *code) {
          void *module, *table;
          int result = cuModuleLoadData(&module, code);
          return result ? result : cuModuleGetGlobal_v2(&table, 0, module, "table");
        }"""
    load = ctypes.CDLL(build_library(tmp_path / "libimports.so", source, "-lcuda")).load
    with full_gpu(torch) as most:
        assert load(LARGE_VARIABLE.encode()) == 2  # the control
        most.clear()
        torch.cuda.synchronize()
        assert load(LARGE_VARIABLE.encode()) == 0
        use_many_kernels(torch, ones)
        assert ones.cfloat().abs().max() == 1  # a kernel that PyTorch compiles at run time
        use_triton(ones)


def test_a_release_threshold_lets_another_process_start_after_the_pool_was_full(torch, options):
    options(release_threshold="50%")
    with full_gpu(torch) as most:
        most.clear()
        torch.cuda.synchronize()
        source = "import helpers; helpers.use_device(); print('started')"
        assert output(program(source, PYTHONPATH=str(ROOT / "tests"))) == "started\n"
