"""Programs that fit the GPU on the frameworks' own allocators, where every test passes too."""

import contextlib
import ctypes
import gc
from ctypes import byref, c_void_p
from functools import partial

import native_rule
import numpy
import pytest
from helpers import MiB, driver
from native_rule import RELAXED, WORD, Graph, address, begin_capture, fill_at

import unipool

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def frameworks(request):
    """Gives each by name."""
    return partial(native_rule.framework, request)


def fail_a_foreign_capture(torch):
    cuda, stream = ctypes.CDLL("libcuda.so.1"), torch.stream()
    begin_capture(stream, RELAXED)
    torch.new(WORD, stream)
    assert cuda.cuStreamSynchronize(c_void_p(stream))
    assert cuda.cuStreamEndCapture(c_void_p(stream), byref(c_void_p()))
    return contextlib.nullcontext()


def fail_pytorchs_capture(torch):
    stream = torch.stream()
    with torch.on(stream), pytest.raises(RuntimeError):
        graph = torch.module.cuda.CUDAGraph()
        graph.capture_begin()
        torch.new(WORD, stream)
        ctypes.CDLL("libcuda.so.1").cuStreamSynchronize(c_void_p(stream))
        graph.capture_end()
    return contextlib.nullcontext()


def use_a_mem_pool(torch):
    return torch.module.cuda.use_mem_pool(torch.module.cuda.MemPool())


@pytest.mark.parametrize(
    "situation",
    [
        use_a_mem_pool,
        fail_a_foreign_capture,
        pytest.param(fail_pytorchs_capture, marks=pytest.mark.isolated),
    ],
)
def test_arrays_with_no_lasting_stream_keep_coming_back(frameworks, situation):
    torch, cupy = frameworks("torch"), frameworks("cupy")
    numba = pytest.importorskip("numba.cuda")
    size = torch.share(0.03)
    with situation(torch):
        for _ in range(50):
            assert numba.device_array(size, "uint8").nbytes == size
        numba.current_context().memory_manager.deallocations.clear()
        for _ in range(50):
            stream = native_rule.foreign_stream()
            assert len(cupy.new(size, stream)) == size
            driver("cuStreamDestroy_v2", c_void_p(stream))


@pytest.mark.parametrize("made_on", ["default", "captured"])
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_graph_does_not_hold_an_unrelated_array_dropped_in_its_capture(frameworks, name, made_on):
    arrays = frameworks(name)
    stream = arrays.stream()
    output = arrays.new(WORD, stream)
    cycle = [arrays.new(arrays.share(0.5), stream if made_on == "captured" else 0)]
    cycle.append(cycle)
    with arrays.on(stream):
        begin_capture(stream, RELAXED)
        native_rule.fill(output, 7, stream)
        del cycle
        gc.collect()
        graph = Graph(stream)
    larger = arrays.new(arrays.share(0.6))
    graph.run()
    graph.destroy()
    assert native_rule.first_word(output) == 7
    del larger


def test_pytorchs_graph_does_not_hold_what_is_dropped_or_recorded_in_its_capture(frameworks):
    torch = frameworks("torch")
    cuda, stream = torch.module.cuda, torch.stream()
    dropped, recorded = (torch.new(torch.share(0.4)) for _ in range(2))
    graph = cuda.CUDAGraph()
    with cuda.graph(graph, stream=torch.streams[stream]):
        output = torch.new(WORD, stream)
        native_rule.fill(output, 7, stream)
        torch.record(recorded, stream)
        del dropped, recorded
    torch.trim()
    larger = torch.new(torch.share(0.7))
    graph.replay()
    assert native_rule.first_word(output) == 7
    del larger


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_dead_graphs_temporaries_come_back(frameworks, name):
    arrays = frameworks(name)
    stream, size = arrays.stream(), arrays.share(0.6)
    begin_capture(stream, RELAXED)
    fill_at(address(arrays.new(size, stream)), WORD, 7, stream)
    graph = Graph(stream)
    graph.run()
    graph.destroy()
    assert len(arrays.new(size + MiB)) == size + MiB


@pytest.mark.parametrize(("large", "small"), [(24 * MiB, 4096), (50 * MiB, 600_000)])
@pytest.mark.parametrize("trims", [False, True])
def test_small_survivors_do_not_strand_the_gpu(frameworks, large, small, trims):
    torch = frameworks("torch")
    pairs = [(torch.new(large), torch.new(small)) for _ in range(torch.share(0.7) // large)]
    survivors = [survivor for _, survivor in pairs]
    del pairs
    if trims:
        torch.trim()
        assert torch.reserved() < torch.share(0.05)
    assert len(torch.new(torch.share(0.6))) == torch.share(0.6)
    del survivors


@contextlib.contextmanager
def limited(torch, fraction):
    def limit(to):
        if torch.shared:
            unipool.install(limit=f"{to:.0%}" if to < 1 else "off")
        else:
            torch.module.cuda.set_per_process_memory_fraction(to)

    limit(fraction)
    try:
        yield
    finally:
        limit(1.0)


@pytest.mark.parametrize("streams", [1, 2])
def test_changing_sizes_stay_within_a_limit(frameworks, streams):
    torch = frameworks("torch")
    most, kept = torch.share(0.05), []
    turns = [torch.stream() for _ in range(streams)]
    torch.trim()
    with limited(torch, 0.05):
        for turn, size in enumerate([22 * MiB, 46 * MiB, 90 * MiB, most * 3 // 4]):
            stream, batch = turns[turn % streams], []
            while (len(batch) + 1) * size <= most * 0.85:
                batch.append(torch.new(size, stream))
                kept.append(torch.new(2048, stream))
            assert torch.reserved() <= most * 1.1


def test_cupy_and_torch_take_each_others_pinned_memory(torch, cupy, shared):
    """It needs the GPU to itself: other processes can make a marker late, and the pool grow."""
    import cupyx

    unipool.trim()
    before = unipool.stats("host").reserved
    size = 256 * MiB
    torch.empty(size, dtype=torch.uint8, pin_memory=True)
    array = cupyx.empty_pinned(size, "uint8")
    assert unipool.stats("host").frameworks.get("cupy", 0) >= size * shared
    array[-1] = 7
    assert cupy.asarray(array)[-1] == 7
    cupy.cuda.Device().synchronize()
    del array
    cupy.asarray(numpy.ones(10))  # lets go of the staging buffers
    cupy.cuda.Device().synchronize()  # the pool would grow rather than wait for that copy
    torch.empty(size, dtype=torch.uint8, pin_memory=True)
    assert unipool.stats("host").reserved - before <= size + 96 * MiB
