"""PyTorch's private pools: graphs and MemPools. The native allocator is the control.

None needs a kernel, so tests/python/test_torch_allocator.py also runs them on the fake driver.
"""

import contextlib
import ctypes
import gc
import re

import pytest
from helpers import MiB, driver
from native_rule import Gate, foreign_stream
from torch_helpers import block, capped, needs

import unipool
from unipool import _core


def test_a_mem_pools_tensors_are_its_own_and_are_counted(torch):
    needs(torch, "2.8")
    pool, start = torch.cuda.MemPool(), torch.cuda.memory_allocated()
    with torch.cuda.use_mem_pool(pool):
        inside = torch.arange(MiB).cuda()
    outside = inside.clone()
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()]
    assert torch.cuda.memory_allocated() == start + 16 * MiB
    assert outside.cpu().equal(torch.arange(MiB))
    del inside


def test_a_mem_pool_lends_what_it_has_and_no_more(torch):
    needs(torch, "2.8")
    lender = torch.cuda.MemPool(use_on_oom=True)
    torch.cuda.MemPool()  # dies at once
    with torch.cuda.use_mem_pool(lender):
        address = block(torch, 256 * MiB).data_ptr()
    torch.cuda.set_per_process_memory_fraction(128 * MiB / torch.cuda.mem_get_info()[1])
    try:
        lent = block(torch, 256 * MiB)
        assert lent.data_ptr() == address
        with pytest.raises(torch.OutOfMemoryError):
            block(torch, 256 * MiB)
        del lent
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert lender.use_count() == 1


def test_the_limit_binds_beside_a_mem_pool_that_lends(torch, shared):
    needs(torch, "2.8")
    if not shared:
        pytest.skip("the limit is unipool's")
    lender = torch.cuda.MemPool(use_on_oom=True)
    unipool.install(limit="128MiB")
    try:
        with pytest.raises(torch.OutOfMemoryError, match="UNIPOOL_LIMIT"):
            block(torch, 256 * MiB)
    finally:
        unipool.install(limit=0)
    assert lender.snapshot() == []


def test_a_graph_keeps_its_memory_until_it_dies(torch):
    source, graph = torch.arange(8 * MiB).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone().clone()
    bystander = torch.ones(8 * MiB, dtype=torch.int64).cuda()
    source.copy_(torch.zeros(8 * MiB, dtype=torch.int64))
    graph.replay()
    assert not result.cpu().any() and bystander.cpu().all()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    del graph, result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 96 * MiB


@pytest.mark.isolated
def test_memory_is_reclaimed_after_a_failed_capture(torch, shared):
    if not shared:
        needs(torch, "2.16")  # older ones never empty their cache again
    source, dead = block(torch, 64 * MiB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(dead):
        source.clone()
    failing = torch.cuda.graph(torch.cuda.CUDAGraph())
    with pytest.raises(RuntimeError), torch.cuda.stream(torch.cuda.Stream()), failing:
        source[0].item()
    with contextlib.suppress(RuntimeError):
        source.add_(1)  # takes the error that the capture left
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    del source, dead
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 96 * MiB


def captured(torch, size, **options):
    """A graph, and the tensor of `size` bytes that was allocated in it."""
    source, graph = block(torch, 512), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        tensor = block(torch, size)
        tensor[:512].copy_(source)
    graph.source = source
    return graph, tensor


def torchs_bytes():
    gc.collect()
    return unipool.stats().frameworks["torch"]


def empty_cache(torch):
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def ours(shared):
    if not shared:
        pytest.skip("only unipool does this")


def test_a_graphs_tensor_has_an_ordinary_ipc_handle(torch):
    """An inference server's own all-reduce asks for one after each capture."""
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    _graph, tensor = captured(torch, 64 * MiB)
    handle = ctypes.create_string_buffer(64)
    assert runtime.cudaIpcGetMemHandle(handle, ctypes.c_void_p(tensor.data_ptr())) == 0


@pytest.mark.parametrize("last", ["graph", "tensor"])
def test_a_graphs_memory_is_counted_until_it_and_its_tensors_have_died(torch, ours, last):
    block(torch, 1)
    parts = dict(zip(["graph", "tensor"], captured(torch, 128 * MiB), strict=True))
    segments = torch.cuda.memory_snapshot()
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    empty_cache(torch)
    held, reserved = torchs_bytes(), unipool.stats().reserved
    parts = parts[last]
    empty_cache(torch)
    assert torchs_bytes() > held - MiB > 127 * MiB
    del parts
    empty_cache(torch)
    assert torchs_bytes() <= held - 128 * MiB
    assert unipool.stats().reserved <= reserved - 128 * MiB


def test_a_dead_graphs_memory_makes_room_for_another_owner(torch, ours):
    graph, tensor = captured(torch, 256 * MiB)
    empty_cache(torch)
    held = torchs_bytes()
    unipool.install(limit=unipool.stats().reserved + 32 * MiB)
    try:
        with pytest.raises(MemoryError, match="UNIPOOL_LIMIT"):
            _core.allocate(256 * MiB, 0, None)
        del graph, tensor
        _core.free(_core.allocate(256 * MiB, 0, None), None)
    finally:
        unipool.install(limit=0)
    assert torchs_bytes() <= held - 256 * MiB


def test_graphs_share_a_pool_until_the_last_has_died(torch):
    handle = torch.cuda.graph_pool_handle()
    first, tensor = captured(torch, 64 * MiB, pool=handle)
    address = tensor.data_ptr()
    del tensor
    second, tensor = captured(torch, 64 * MiB, pool=handle)
    assert tensor.data_ptr() == address
    del first, tensor
    bystanders = [torch.ones(64 * MiB, dtype=torch.uint8).cuda() for _ in range(2)]
    second.replay()
    assert all(each.cpu().all() for each in bystanders)


def test_a_graph_may_die_while_another_is_captured(torch, shared):
    dying, graph, source = captured(torch, 64 * MiB), torch.cuda.CUDAGraph(), torch.arange(9).cuda()
    held = shared and torchs_bytes()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        result = source.clone()
        del dying
    graph.replay()
    assert result.cpu().equal(torch.arange(9))
    del graph, result
    empty_cache(torch)
    assert not shared or torchs_bytes() <= held - 60 * MiB


def unowned(torch, tensor):
    """A tensor of the same bytes that does not keep them, as torch.compile makes its outputs."""
    where = tensor.data_ptr(), tensor.device, tensor.nbytes
    return block(torch, 0).set_(torch._C._construct_storage_from_data_pointer(*where))


def bystanders_of(torch, size):
    """They are full of ones, and take whatever memory has just been given up."""
    torch.cuda.synchronize()
    return [torch.ones(size, dtype=torch.uint8).cuda() for _ in range(3)]


def test_an_output_of_a_compiled_function_outlives_its_graphs(torch, shared):
    graph, tensor = captured(torch, 32 * MiB)
    torch._C._cuda_getCheckpointState(0, graph.pool())
    unrelated = captured(torch, 512)
    output = unowned(torch, tensor).copy_(torch.zeros(32 * MiB, dtype=torch.uint8))
    del tensor, graph, unrelated
    others = bystanders_of(torch, 32 * MiB)
    assert not output.cpu().any() and others[0].cpu().all()
    held = shared and torchs_bytes()
    torch.cuda.empty_cache()
    assert not shared or torchs_bytes() <= held - 32 * MiB


def test_a_graph_goes_on_using_the_workspace_of_an_earlier_one_that_has_died(torch):
    earlier, workspace = captured(torch, 32 * MiB)
    later, zeros = torch.cuda.CUDAGraph(), torch.zeros(32 * MiB, dtype=torch.uint8).cuda()
    with torch.cuda.graph(later):
        workspace.copy_(zeros)
    del earlier, workspace
    others = bystanders_of(torch, 32 * MiB)
    later.replay()
    assert all(each.cpu().all() for each in others)


def test_a_checkpoint_of_a_graphs_pool_is_restored(torch):
    graph, tensor = captured(torch, 4 * MiB)
    state, address = torch._C._cuda_getCheckpointState(0, graph.pool()), tensor.data_ptr()
    del tensor
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())
    storage = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cuda", 0), 4 * MiB
    )
    torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {address})
    assert torch._C._has_Standard_Deleter(storage._cdata)
    del storage
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())


@contextlib.contextmanager
def in_a_graph(torch):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        block(torch, 8).copy_(block(torch, 8))
        yield


def in_a_mem_pool(torch):
    return torch.cuda.use_mem_pool(torch.cuda.MemPool())


@pytest.mark.parametrize("scope", [contextlib.nullcontext, in_a_mem_pool])
def test_a_dead_graphs_memory_makes_room_within_the_fraction(torch, shared, scope):
    if scope is in_a_mem_pool:
        needs(torch, "2.8" if shared else "2.16")  # older ones free nothing inside a MemPool
    with capped(torch, 192 * MiB):
        captured(torch, 128 * MiB)
        with scope(torch):
            assert block(torch, 128 * MiB).data_ptr()


@pytest.mark.parametrize("scope", [in_a_graph, in_a_mem_pool])
def test_private_pools_count_in_the_fraction(torch, shared, scope):
    if scope is in_a_graph and not shared:
        pytest.skip("the native allocator asks for the free memory, which can break the capture")
    with capped(torch, 160 * MiB):
        ordinary, failures = block(torch, 128 * MiB), torch.cuda.memory_stats()["num_ooms"]
        with scope(torch):
            for size in (ordinary.numel(), torch.cuda.memory_reserved() + 256 * MiB):
                with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
                    block(torch, size)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 2


@pytest.mark.parametrize("scope", [in_a_graph, in_a_mem_pool])
def test_private_pools_count_in_the_limit_and_take_the_caches_place(torch, ours, scope):
    empty_cache(torch)
    unipool.install(limit=unipool.stats().reserved + 256 * MiB)
    try:
        with scope(torch):
            _core.free(_core.allocate(192 * MiB, 0, None), None)
            inside = block(torch, 192 * MiB)
            with pytest.raises(torch.OutOfMemoryError, match="UNIPOOL_LIMIT"):
                block(torch, 128 * MiB)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            block(torch, 128 * MiB)
        assert float(re.search(r"torch ([\d.]+) MiB", str(caught.value))[1]) >= 192
        del inside, caught
    finally:
        unipool.install(limit=0)


def test_a_mem_pool_stays_plain_memory_and_is_counted_once(torch, ours):
    block(torch, 1)
    torch.cuda.empty_cache()
    start, pool = torchs_bytes(), torch.cuda.MemPool()
    allocated = unipool.stats().allocated
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(torch, size) for size in (64 * MiB, 512, 512)]
    assert not _core.pool_of(tensors[0].data_ptr())
    assert torchs_bytes() - start == unipool.stats().allocated - allocated == 66 * MiB
    del tensors, pool
    assert torchs_bytes() == start


def test_a_mem_pools_own_allocator_serves_it_and_is_counted(torch, shared):
    needs(torch, "2.8")
    pointer, size, taken = ctypes.c_void_p, ctypes.c_size_t, []

    @ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
    def allocate(bytes_wanted, *_):
        address = pointer()
        driver("cuMemAlloc_v2", ctypes.byref(address), size(bytes_wanted))
        taken.append(address.value)
        return address.value

    @ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)
    def free(address, *_):
        driver("cuMemFree_v2", pointer(address))
        taken.remove(address)

    block(torch, 1)
    torch.cuda.empty_cache()
    start = shared and torchs_bytes()
    hooks = torch._C._cuda_customAllocator(
        *(ctypes.cast(f, pointer).value for f in (allocate, free))
    )
    pool = torch.cuda.MemPool(hooks)
    with torch.cuda.use_mem_pool(pool):
        tensor = block(torch, 64 * MiB)
    assert taken == [tensor.data_ptr()]
    assert not shared or torchs_bytes() == start + 64 * MiB
    del tensor, pool
    assert not taken and (not shared or torchs_bytes() == start)


def test_a_mem_pools_allocator_may_take_from_the_shared_pool(torch, shared):
    needs(torch, "2.8")
    hooks = torch.cuda.memory.CUDAPluggableAllocator(
        unipool.library_path(), "unipool_torch_alloc", "unipool_torch_free"
    )
    block(torch, 1)
    torch.cuda.empty_cache()
    start, pool = unipool.stats().allocated, torch.cuda.MemPool(hooks.allocator())
    with torch.cuda.use_mem_pool(pool):
        first, second = block(torch, 1024), block(torch, 1024)
    assert unipool.stats().allocated == start + 2 * MiB
    del first
    assert unipool.stats().allocated == start + 2 * MiB
    del second, pool
    assert unipool.stats().allocated == start


def test_a_graph_keeps_an_input_that_is_dropped_in_a_capture_on_a_wrapped_stream(torch):
    torch.cuda.synchronize()  # the driver needs a current context to create the stream
    stream, graph = torch.cuda.ExternalStream(foreign_stream()), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        source = torch.zeros(64 * MiB, dtype=torch.uint8).cuda()
    with torch.cuda.graph(graph, stream=stream):
        result = source.clone()
        del source
    others = bystanders_of(torch, 64 * MiB)
    graph.replay()
    assert not result.cpu().any() and others[0].cpu().all()


@pytest.mark.parametrize("recorded", [False, True])
def test_a_graph_dies_without_waiting_for_a_stream(torch, shared, recorded):
    graph, tensor = captured(torch, 64 * MiB)
    slow, held = torch.cuda.Stream(), shared and torchs_bytes()
    with Gate(slow.cuda_stream, longest=10) as gate:
        if recorded:
            tensor.record_stream(slow)
        del graph, tensor
        assert gate.holds()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert not shared or torchs_bytes() <= held - 64 * MiB
