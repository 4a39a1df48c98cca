"""PyTorch's memory API. Every test passes on the native allocator too.

None needs a kernel, so tests/python/test_torch_allocator.py also runs them on the fake driver.
"""

import contextlib
import ctypes
import pickle

import pytest
from helpers import MiB, driver
from torch_helpers import block, capped, needs

import unipool


def test_allocated_reserved_peaks_and_resets(torch):
    cuda = torch.cuda
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    start = cuda.memory_allocated()
    small, large = block(torch, 1000), block(torch, 64 * MiB)
    assert cuda.memory_allocated() - start == 1024 + 64 * MiB
    del large
    assert cuda.memory_allocated() - start == 1024
    assert cuda.max_memory_allocated() - start == 1024 + 64 * MiB
    assert cuda.max_memory_reserved() >= cuda.memory_reserved() >= start + 64 * MiB
    api = torch.accelerator if torch.__version__ >= "2.9" else cuda
    assert api.memory_allocated() == cuda.memory_allocated()
    assert api.max_memory_reserved() == cuda.max_memory_reserved()
    reserved = cuda.memory_reserved()
    api.empty_cache()
    assert cuda.memory_reserved() <= reserved - 32 * MiB
    api.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == start + 1024
    assert cuda.max_memory_reserved() == cuda.memory_reserved()
    del small


def test_the_reserved_peak_outlasts_empty_cache_unread(torch):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    block(torch, 128 * MiB)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_reserved() >= start + 128 * MiB


def test_memory_stats_and_summary(torch):
    torch.cuda.reset_accumulated_memory_stats()
    block(torch, 1000)
    block(torch, 32 * MiB)
    stats = torch.cuda.memory_stats()
    assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] == 2
    assert stats["requested_bytes.small_pool.allocated"] == 1000
    assert stats["allocated_bytes.large_pool.freed"] == 32 * MiB
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_fraction_observer_and_error_type(torch):
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(
        lambda device, size, *_: seen.append((device, size))
    )
    total = torch.cuda.mem_get_info()[1]
    too_much = total // 25 // (2 * MiB) * 2 * MiB
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.02)
    try:
        block(torch, total // 100)
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
            block(torch, too_much)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.02)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert seen == [(0, too_much)]
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1
    block(torch, total // 25)
    torch.cuda.empty_cache()


def test_caching_allocator_alloc(torch):
    start = torch.cuda.memory_allocated()
    for stream in (None, torch.cuda.Stream()):
        address = torch.cuda.caching_allocator_alloc(4096, stream=stream)
        assert torch.cuda.memory_allocated() == start + 4096
        torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == start


def test_profiler_sees_allocations(torch):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        block(torch, 512 * 1024)
    changes = [event.device_memory_usage for event in profile.function_events]
    assert (min(changes), max(changes)) == (-512 * 1024, 512 * 1024)


def test_history_and_snapshot_open_in_the_viewer(torch, tmp_path):
    from torch.cuda import _memory_viz

    torch.cuda.memory._record_memory_history(stacks="python")
    kept = block(torch, 12345)
    block(torch, 54321)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot")
    torch.cuda.memory._record_memory_history(None)

    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    blocks = [b for segment in snapshot["segments"] for b in segment["blocks"]]
    (found,) = [b for b in blocks if b["address"] == kept.data_ptr()]
    assert (found["requested_size"], found["state"]) == (12345, "active_allocated")
    assert found["frames"][0]["name"] == "block"
    actions = [e["action"] for e in snapshot["device_traces"][0] if e["size"] == 54321]
    assert actions == ["alloc", "free_requested", "free_completed"]
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "12.1KiB" in _memory_viz.trace(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)
    assert "<html>" in _memory_viz.segment_plot(snapshot)


def test_a_snapshot_shows_idle_memory_and_adds_up(torch):
    kept = block(torch, 12345)
    block(torch, 64 * MiB)
    segments = torch.cuda.memory_snapshot()
    blocks = [b for segment in segments for b in segment["blocks"]]
    assert sum(b["size"] for b in blocks if b["state"] == "inactive") >= 64 * MiB
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated()
    del kept


def test_retries_are_counted_and_reset(torch, shared):
    torch.cuda.reset_accumulated_memory_stats()
    with contextlib.ExitStack() as stack:
        if shared:
            torch.cuda.empty_cache()
            unipool.install(limit=unipool.stats().used + 96 * MiB)
            stack.callback(unipool.install, limit=0)
        else:
            stack.enter_context(capped(torch, 96 * MiB))
        first = block(torch, 64 * MiB)
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 0
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 64\.00 MiB\. GPU 0"):
            block(torch, first.numel())
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0


def test_record_stream_orders_reuse_behind_the_reader(torch):
    size, side = 32 * MiB, torch.cuda.Stream()
    data, seen = torch.ones(size, dtype=torch.uint8).cuda(), block(torch, size)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        seen.copy_(data)
    data.record_stream(side)
    del data
    others = [torch.zeros(size, dtype=torch.uint8).cuda() for _ in range(3)]
    torch.cuda.synchronize()
    assert seen.cpu().all() and not others[0].cpu().any()


def test_a_tensor_outlives_its_external_stream(torch):
    start, stream = torch.cuda.memory_allocated(), ctypes.c_void_p()
    torch.cuda.synchronize()
    driver("cuStreamCreate", ctypes.byref(stream), 1)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
        tensors = [block(torch, size).clone() for size in (512, 64 * MiB)]
    driver("cuStreamDestroy_v2", stream)
    tensors.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == start


def test_tensors_cross_a_switch_of_caching_both_ways(torch):
    source, graph = block(torch, 4096), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        of_graph = source.clone()
    start = torch.cuda.memory_allocated()
    torch.cuda.caching_allocator_enable(False)
    try:
        uncached = torch.arange(MiB).cuda()
        uncached.record_stream(torch.cuda.Stream())
        assert torch.cuda.memory_allocated() == start
        del source, of_graph
        assert torch.cuda.memory_allocated() == start - 2 * 4096
    finally:
        torch.cuda.caching_allocator_enable(True)
    assert uncached.cpu().equal(torch.arange(MiB))
    del uncached
    assert torch.cuda.memory_allocated() == start - 2 * 4096


def test_a_lazy_clone_is_lazy_on_the_tensors_own_stream(torch):
    needs(torch, "2.16")
    side = torch.cuda.Stream()
    for stream in (torch.cuda.default_stream(), side):
        with torch.cuda.stream(stream):
            tensor = block(torch, 4096)
            assert torch._C._is_cow_tensor(tensor._lazy_clone())
    with torch.cuda.stream(side):
        tensor = block(torch, 4096)
    torch.cuda.synchronize()
    assert not torch._C._is_cow_tensor(tensor._lazy_clone())
