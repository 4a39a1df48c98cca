"""PyTorch's memory API. Every test passes on the native allocator too."""

import pickle

import pytest
from helpers import GiB, MiB


def block(torch, size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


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
    assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    assert torch.accelerator.max_memory_reserved() == cuda.max_memory_reserved()
    reserved = cuda.memory_reserved()
    torch.accelerator.empty_cache()
    assert cuda.memory_reserved() <= reserved - 32 * MiB
    torch.accelerator.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == start + 1024
    assert cuda.max_memory_reserved() == cuda.memory_reserved()
    del small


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
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.02)
    try:
        block(torch, total // 100)
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
            block(torch, total // 25 // GiB * GiB + GiB)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.02)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert seen == [(0, total // 25 // GiB * GiB + GiB)]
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
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        block(torch, 512 * 1024)
    changes = [event.device_memory_usage for event in profile.events()]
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


@pytest.mark.parametrize("size", [4096, 64 * MiB])
def test_l1_record_stream_protects_a_slow_read(torch, cupy, size):
    # Loading a kernel for the first time would wait for the slow stream.
    cupy.full(size, 3, "uint8")
    block(torch, size).fill_(2)
    side, seen = torch.cuda.Stream(), block(torch, size)
    data = block(torch, size).fill_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        seen.copy_(data)
    data.record_stream(side)
    del data
    others = [block(torch, size).fill_(2) for _ in range(3)]
    others += [cupy.full(size, 3, "uint8") for _ in range(3)]
    torch.cuda.synchronize()
    assert seen.eq(1).all()


def test_l2_a_tensor_outlives_its_external_stream(torch, cupy):
    start = torch.cuda.memory_allocated()
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        tensors = [block(torch, size).fill_(1) for size in (512, 64 * MiB)]
    del stream
    tensors.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == start
