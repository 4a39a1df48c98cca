"""Pinned host memory in each framework. PyTorch's part also runs on the fake driver."""

import ctypes
import os
import time

import numpy
import pytest
from helpers import MiB
from native_rule import Gate

import unipool


def owned(framework):
    return unipool.stats("host").frameworks.get(framework, 0)


def pinned(torch, size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def held(torch):
    return torch.cuda.host_memory_stats()["allocated_bytes.current"]


def test_torch_counts_its_pinned_tensors(torch, shared):
    def stat(name):
        return torch.cuda.host_memory_stats()[name]

    tensor = pinned(torch, 1)
    before = stat("active_bytes.current"), stat("active_requests.current")
    tensor = pinned(torch, 64 * MiB), tensor
    assert tensor[0].is_pinned()
    assert stat("active_bytes.current") == before[0] + 64 * MiB
    assert stat("active_requests.current") == before[1] + 1
    assert stat("allocated_bytes.current") >= 64 * MiB
    if shared:
        assert owned("torch") >= 64 * MiB
        assert "Pinned host" in repr(unipool.stats())
    del tensor
    torch.cuda.empty_cache()
    assert stat("allocated_bytes.current") >= 64 * MiB
    torch._C._host_emptyCache()
    assert stat("allocated_bytes.current") < 64 * MiB <= stat("allocated_bytes.peak")


def test_torch_counts_the_peak_of_small_pinned_tensors(torch, shared):
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    tensors = [pinned(torch, MiB) for _ in range(80)]
    del tensors
    if shared:
        unipool.trim("host")
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] >= 80 * MiB


@pytest.mark.parametrize("size", [4096, 16 * MiB])
@pytest.mark.parametrize("form", ["whole", "view", "alias"])
def test_torch_keeps_a_block_until_its_copy_has_finished(torch, shared, size, form):
    if form == "alias" and not shared:
        pytest.skip("the native allocator does not know an alias that starts inside a block")
    target = torch.empty(size - 512, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    spare = [pinned(torch, size) for _ in range(2)]  # so that nothing is pinned behind the gate
    del spare
    source = pinned(torch, size).fill_(7)
    address = source.data_ptr()
    part = {
        "whole": lambda whole: whole[:-512],
        "view": lambda whole: whole[512:],
        "alias": lambda whole: torch.from_numpy(whole.numpy()[512:]),
    }[form](source)
    stream = torch.cuda.Stream()
    with Gate(stream.cuda_stream), torch.cuda.stream(stream):
        target.copy_(part, non_blocking=True)
        del source, part
        assert pinned(torch, size).fill_(9).data_ptr() != address
    stream.synchronize()
    assert (target.cpu().numpy() == 7).all()


def test_torch_pins_a_forked_data_loaders_batches(torch, shared):
    rows = torch.arange(64 * 1000).view(64, 1000)
    loader = torch.utils.data.DataLoader(
        rows.pin_memory(), 8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert not shared or owned("torch") >= 2 * rows.nbytes
    assert torch.equal(torch.cat(batches), rows)


def test_a_graph_copies_from_pinned_memory(torch):
    source = torch.full((1000,), 7.0).pin_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.cuda(non_blocking=True) + 1
        back = result.to("cpu", non_blocking=True)
    source.fill_(1)
    graph.replay()
    torch.cuda.synchronize()
    assert back.sum() == 2000


def test_a_pinned_tensor_can_stand_in_for_device_memory(torch):
    """As an inference server does, to leave weights on the host."""
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    tensor, found = pinned(torch, 4096).fill_(7), ctypes.c_void_p()
    on_host, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(4096)
    assert runtime.cudaHostGetDevicePointer(ctypes.byref(found), on_host, 0) == 0
    target = torch.zeros(4096, dtype=torch.uint8, device="cuda")
    within_the_device = 3
    on_device = ctypes.c_void_p(target.data_ptr())
    assert runtime.cudaMemcpyAsync(on_device, found, size, within_the_device, None) == 0
    assert target.sum() == 7 * 4096


@pytest.mark.isolated(UNIPOOL_HOST_LIMIT="64MiB")
def test_torch_raises_its_own_error_past_the_limit(torch, shared):
    kept = pinned(torch, 40 * MiB)
    if shared:
        with pytest.raises(torch.OutOfMemoryError, match=r"pinned.*torch 40\.00 MiB.*HOST_LIMIT"):
            pinned(torch, 40 * MiB)
        del kept
    assert pinned(torch, 40 * MiB).is_pinned()


@pytest.mark.isolated(UNIPOOL_PINNED="off")
def test_torch_keeps_its_own_pool_when_asked(torch):
    assert pinned(torch, MiB).is_pinned()
    assert unipool.stats().host is None


@pytest.mark.isolated(UNIPOOL_CPU_TENSORS="pinned", UNIPOOL_HOST_LIMIT="64MiB")
def test_torch_cpu_tensors_can_be_pinned_and_a_child_still_has_its_own(torch, shared):
    tensor = torch.full((1000,), 7.0)
    assert tensor.is_pinned() == shared
    past_the_limit = torch.empty(100 * MiB, dtype=torch.uint8)
    assert not past_the_limit.is_pinned()
    if not (child := os.fork()):
        intact = bool(tensor[999] == 7)
        tensor.numpy()[:] = 9
        del tensor, past_the_limit
        os._exit(0 if intact and torch.ones(10).sum() == 10 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert tensor.cuda(non_blocking=True).cpu().sum() == 7000


@pytest.mark.isolated(UNIPOOL_IDLE_RELEASE="200ms")
def test_torch_pins_a_periodic_checkpoint_once(torch):
    weights = torch.empty(40 * MiB, dtype=torch.uint8, device="cuda")

    def checkpoint():
        state = [weights.to("cpu", non_blocking=True) for _ in range(4)]
        torch.cuda.synchronize()
        return sorted(each.data_ptr() for each in state), held(torch)

    first = checkpoint()
    time.sleep(1)
    assert held(torch) == first[1]
    assert checkpoint() == first


@pytest.mark.isolated
def test_torch_holds_one_block_of_each_power_of_two_for_rising_sizes(torch):
    for size in range(17 * MiB, 128 * MiB, 5 * MiB):
        pinned(torch, size)
    assert held(torch) == (32 + 64 + 128) * MiB


@pytest.mark.parametrize("size", [4096, 16 * MiB])
def test_cupy_copies_a_pinned_tensor_that_it_has_wrapped(torch, cupy, size):
    tensor = pinned(torch, size).fill_(7)
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, 0)
    array = cupy.ndarray(size, "uint8", cupy.cuda.MemoryPointer(memory, 0))
    assert (array.get() == 7).all()
    array.set(numpy.full(size, 9, "uint8"))
    assert (array.copy().get() == 9).all()
    assert tensor[-1] == 9


@pytest.mark.isolated
def test_cupys_rising_sizes_reuse_memory_while_the_device_is_busy(cupy):
    def address(mebibytes):
        return cupy.cuda.alloc_pinned_memory(mebibytes * MiB).ptr

    addresses = {address(65)}
    stream = cupy.cuda.Stream(non_blocking=True)
    with Gate(stream.ptr, longest=10) as gate:
        addresses |= {address(size) for size in range(68, 129, 3)}
        assert gate.holds()
    assert len(addresses) == 1


@pytest.mark.parametrize("direction", ["set", "get"])
def test_cupy_keeps_a_block_until_its_copy_has_finished(cupy, shared, direction):
    import cupyx

    on_device = cupy.full(MiB, 7, "uint8")
    cupy.cuda.Device().synchronize()
    spare = [cupyx.empty_pinned(2 * MiB, "uint8") for _ in range(2)]
    del spare
    on_host = cupyx.empty_pinned(2 * MiB, "uint8")
    address, stream = on_host.ctypes.data, cupy.cuda.Stream(non_blocking=True)
    with Gate(stream.ptr):
        if direction == "set":
            on_device.set(on_host[MiB:], stream)
        else:
            on_device.get(stream, out=on_host[MiB:], blocking=False)
        del on_host
        # CuPy's own pool hands the block out again at once.
        assert (cupyx.empty_pinned(2 * MiB, "uint8").ctypes.data != address) == shared
    stream.synchronize()
