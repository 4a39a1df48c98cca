"""The driver finds room for its own needs on a card that PyTorch has filled and freed."""

import ctypes
from contextlib import nullcontext
from functools import partial

import pytest
from helpers import ROOT, MiB, build_library, program

import unipool

pytestmark = pytest.mark.isolated
# The frameworks' own allocators fail these too. This is the control: a cache that nobody can ask.
CONTROL = {"route": "off", "cache": "100%"}
# With no headroom, a call passes only by being retried.
retried = pytest.mark.parametrize("control", [False, True], ids=["retried", "control"])
LARGE_VARIABLE = """.version 7.0
    .target sm_75
    .address_size 64
    .visible .global .align 4 .b8 table[67108864];
    .visible .entry mark() { st.global.u32 [table], 1; ret; }"""


def fill_the_card_with_cache(torch, others_hold=128 * MiB, cache_keeps_it=True):
    """To its last page, or it would be luck which call is the first to find no room."""
    freed = torch.empty(unipool.stats().device_free - others_hold, dtype=torch.uint8, device="cuda")
    allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    for size in (256 * MiB, 2 * MiB):
        while allocate(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)) == 0:
            pass
    assert unipool.stats().device_free < 16 * MiB
    del freed
    torch.cuda.synchronize()
    assert not cache_keeps_it or unipool.stats().device_free < 16 * MiB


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


USES = [use_cublas, use_cufft, use_cupys_kernel, use_nccl]


def start(**options):
    unipool.install(**options)
    import cupy  # noqa: F401 (a load could hand the cache back)
    import torch

    ones = torch.ones(64, 64, device="cuda")
    assert ones.max() == 1
    weights = torch.empty(unipool.stats().device_total // 5, dtype=torch.uint8, device="cuda")
    return torch, ones, weights


def start_without_headroom(control):
    return start(**CONTROL if control else {"cache": "100%"})


@retried
@pytest.mark.parametrize("use", USES)
def test_code_is_first_used_when_the_cache_fills_the_card(control, use):
    torch, ones, _weights = start_without_headroom(control)
    fill_the_card_with_cache(torch)
    with pytest.raises(RuntimeError) if control else nullcontext() as failure:
        use(torch, ones)
    print(failure)


def test_such_code_leaves_the_default_cache_its_room():
    torch, ones, _weights = start()
    fill_the_card_with_cache(torch, cache_keeps_it=False)
    for use in USES:
        use(torch, ones.fill_(1))
    assert unipool.stats().cache_limit == unipool.stats().device_total


@retried
def test_a_launch_finds_room_for_a_large_stack(control):
    torch, ones, _weights = start_without_headroom(control)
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


@retried
def test_a_launch_finds_room_for_its_librarys_variables(control):
    torch, _ones, _weights = start_without_headroom(control)
    source = LARGE_VARIABLE.encode()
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


def use_triton(ones):
    import triton
    import triton.language as language

    @triton.jit
    def clear(data):
        language.store(data, 0.0)

    clear[(1,)](ones)
    assert ones[0, 0].item() == 0


def test_a_launch_that_finds_no_room_for_its_code_says_so_and_harms_no_other():
    """The driver loads a kernel at its first launch, and does not try again."""
    torch, ones, _weights = start(cache="100%")
    fill_the_card_with_cache(torch)
    for error in ("out of memory", "unknown error"):
        with pytest.raises(RuntimeError, match=error):
            use_many_kernels(torch, ones)
        assert ones.max() == 1
        torch.cuda.empty_cache()


@pytest.mark.parametrize("percent_of_others", [1, 30])
@pytest.mark.parametrize("control", [False, True], ids=["default", "control"])
def test_the_headroom_serves_what_is_not_retried(control, percent_of_others, tmp_path):
    source = """int cuModuleLoadData(void *, const char *), cuModuleGetGlobal_v2();
        int load(const char *code) {
          void *module, *table;
          int result = cuModuleLoadData(&module, code);
          return result ? result : cuModuleGetGlobal_v2(&table, 0, module, "table");
        }"""
    path = build_library(tmp_path / "libimports.so", source, "-lcuda")
    torch, ones, _weights = start(**CONTROL if control else {})
    load = ctypes.CDLL(path).load
    total = unipool.stats().device_total
    fill_the_card_with_cache(torch, total * percent_of_others // 100, cache_keeps_it=control)
    assert load(LARGE_VARIABLE.encode()) == (2 if control else 0)
    with pytest.raises(RuntimeError, match="out of memory") if control else nullcontext():
        use_many_kernels(torch, ones)
    if not control:
        assert ones.cfloat().abs().max() == 1  # a kernel that PyTorch compiles at run time
        use_triton(ones)
    assert unipool.stats().cache_limit == total


@pytest.mark.parametrize("control", [False, True], ids=["default", "control"])
def test_another_process_can_start_after_the_pool_was_full(control):
    torch, _ones, _weights = start(**CONTROL if control else {})
    fill_the_card_with_cache(torch, cache_keeps_it=control)
    source = "import helpers; helpers.use_device()"
    assert bool(program(source, PYTHONPATH=str(ROOT / "tests")).returncode) == control
