"""lib/frameworks/torch under the real PyTorch wheels, on the fake runtime."""

import ctypes
import subprocess

import pytest
from helpers import ROOT, MiB, driver, output, python, torch_on_fake_driver

import unipool
from unipool import _core, _torch_build

VERSIONS = [libraries.parts[-3] for libraries in sorted(ROOT.glob(".cache/torch/*/torch/lib"))]
isolated = pytest.mark.isolated(**torch_on_fake_driver())
pytestmark = pytest.mark.skipif(not VERSIONS, reason="tools/setup --all downloads PyTorch")

# What NCCL's hook does: attaches a tracker, and registers each segment of a snapshot.
TRACKER = """
#include <c10/cuda/CUDACachingAllocator.h>
using namespace c10::cuda::CUDACachingAllocator;
extern "C" void attach() { attachAllocatorTraceTracker([](const auto &) {}); }
extern "C" int count_segments() { return snapshot().segments.size(); }
"""


@pytest.fixture
def torch(request):
    if request.config.getoption("inside"):
        unipool.install()
        import torch

        assert torch.cuda.get_allocator_backend() == "unipool"
        return torch


def run_memory_tests(version, *options):
    files = ["tests/gpu/test_torch_memory.py", "tests/gpu/test_torch_private_pools.py"]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    return output(python(*arguments, *options, cwd=ROOT, **torch_on_fake_driver(version)))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_gpu_tests_of_the_memory_api_pass(version):
    assert " passed" in run_memory_tests(version)


def test_the_gpu_tests_of_the_memory_api_pass_natively():
    assert " passed" in run_memory_tests("2.16.0", "--native")


@pytest.mark.parametrize(
    ("version", "mode"), [("2.6.0", "exported"), ("2.16.0", "exported"), ("2.16.0", "moved")]
)
def test_the_gpu_tests_of_ipc_pass(version, mode, tmp_path):
    path = ROOT / "tests/gpu/programs/ipc.py"
    variables = torch_on_fake_driver(version) | {"FAKE_CUDA_GPU": str(tmp_path / "gpu")}
    assert "passed" in output(python(path, mode, **variables))


@pytest.mark.isolated(**torch_on_fake_driver(), FAKE_CUDA_EXPORTS="0")
def test_where_no_pool_can_be_exported_a_tensor_moves_when_it_is_shared(torch):
    tensor = torch.arange(MiB).cuda()
    assert _core.pool_of(tensor.data_ptr()) == unipool.pool_handle()
    with pytest.warns(unipool.SharingWarning, match="cannot be exported"):
        tensor.untyped_storage()._share_cuda_()
    assert not _core.pool_of(tensor.data_ptr())
    assert torch.cuda.memory_allocated() == 8 * MiB
    assert tensor.cpu().equal(torch.arange(MiB))

    too_big = torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        too_big.untyped_storage()._share_cuda_()


@isolated
def test_inside_a_mem_pool_others_memory_is_reused_and_the_peak_fits_the_device(torch):
    allocate, free = (
        _core.library["unipool_onnxruntime_alloc"],
        _core.library["unipool_onnxruntime_free"],
    )
    allocate.restype = ctypes.c_void_p
    torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
        for _ in range(20):
            address = allocate(ctypes.c_size_t(200 * MiB))
            assert address
            free(ctypes.c_void_p(address))
    assert torch.cuda.max_memory_reserved() <= torch.cuda.mem_get_info()[1]


@pytest.mark.isolated(**torch_on_fake_driver("2.6.0"))
def test_out_of_memory_releases_a_dead_graphs_memory_after_a_failed_capture(torch):
    source, dead = torch.empty(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(dead):
        torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
    failing = torch.cuda.graph(torch.cuda.CUDAGraph())
    with pytest.raises(RuntimeError), torch.cuda.stream(torch.cuda.Stream()), failing:
        source.item()
    del dead
    tensor = torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
    assert _core.pool_of(tensor.data_ptr()) == unipool.pool_handle()


@pytest.mark.isolated(**torch_on_fake_driver(), UNIPOOL_POOL="mapped")
def test_a_capture_gets_idle_memory_that_the_driver_cannot_take_by_itself(torch):
    source, graph = torch.arange(9).cuda(), torch.cuda.CUDAGraph()
    torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] < 1200 * MiB
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # torch.cuda.graph would trim the pool first
        result = torch.empty(150 * MiB, dtype=torch.int64, device="cuda")[:9].copy_(source)
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
            torch.empty(1200 * MiB, dtype=torch.uint8, device="cuda")
        graph.capture_end()
    torch.cuda.synchronize()
    graph.replay()
    assert result.cpu().equal(torch.arange(9))
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@pytest.mark.isolated(**torch_on_fake_driver(), TMS_INIT_ENABLE="1")
def test_torch_stays_out_when_torch_memory_saver_wants_every_tensor():
    unipool.install()
    with pytest.warns(unipool.SharingWarning, match="torch is not in the .*TMS_INIT_ENABLE"):
        import torch
    assert torch.cuda.get_allocator_backend() == "native"


@pytest.mark.isolated(**torch_on_fake_driver(), CXX="false")
def test_a_torch_that_the_subclass_does_not_fit_warns_once_and_allocates(tmp_path):
    unipool.install(build_dir=tmp_path)
    with pytest.warns(unipool.SharingWarning, match="does not compile for torch") as warnings:
        import torch
    assert [warning.category for warning in warnings].count(unipool.SharingWarning) == 1
    tensor = torch.arange(MiB).cuda()
    assert _core.pool_of(tensor.data_ptr()) == unipool.pool_handle()
    assert tensor.cpu().equal(torch.arange(MiB))


@pytest.mark.isolated(**torch_on_fake_driver(), FAKE_CUDA_DEVICES="4", UNIPOOL_RESERVE="64MiB")
def test_figures_are_those_of_torchs_device_even_before_it_has_a_context(torch):
    assert torch._C._cuda_getDeviceCount() == 4
    torch.cuda.set_device(3)
    _tensor = torch.empty(MiB, dtype=torch.uint8, device="cuda")
    assert unipool.stats().frameworks["torch"] == MiB
    assert torch.cuda.memory_allocated(0) == 0
    driver("cuCtxSetCurrent", None)
    torch._C._cuda_getDevice = lambda: 2  # as after set_device(2) on CUDA 11
    assert unipool.stats().device == 2
    started = filter(_core.library.unipool_adapter_idle_bytes, range(4))
    assert list(started) == [2, 3]


@isolated
def test_a_tracker_is_shown_no_block_whose_end_it_would_not_hear_of(torch, tmp_path):
    (tmp_path / "tracker.cc").write_text(TRACKER)
    wheel = _torch_build.Torch.installed()
    build = ["c++", *wheel.compile_flags(), "-shared", "-fPIC", "tracker.cc", "-o", "tracker.so"]
    subprocess.run([*build, f"-L{wheel.folder}/lib", "-lc10_cuda"], cwd=tmp_path, check=True)
    tracker = ctypes.CDLL(str(tmp_path / "tracker.so"))
    tensor = torch.empty(MiB, device="cuda")
    assert tracker.count_segments() == 1
    tracker.attach()
    assert tracker.count_segments() == 0
    assert tensor.data_ptr() in [segment["address"] for segment in torch.cuda.memory_snapshot()]


@pytest.mark.isolated(**torch_on_fake_driver(), UNIPOOL_CACHE="off")
def test_torchs_statistics_add_no_driver_call_to_a_miss(torch):
    calls = ctypes.CDLL("libcuda.so.1").fake_cuda_calls

    def calls_of_ten(allocate_and_free):
        allocate_and_free()
        before = calls(b"cuMemPoolGetAttribute") + calls(b"cuMemGetInfo_v2")
        for _ in range(10):
            allocate_and_free()
        return calls(b"cuMemPoolGetAttribute") + calls(b"cuMemGetInfo_v2") - before

    def through_the_core():
        ptr = ctypes.c_void_p()
        _core.check(_core.library.unipool_alloc(ctypes.byref(ptr), ctypes.c_size_t(MiB), 0, None))
        _core.check(_core.library.unipool_free(ptr, None))

    through_torch = calls_of_ten(lambda: torch.empty(MiB // 4, device="cuda"))
    assert through_torch == calls_of_ten(through_the_core)
