"""Programs that are right on PyTorch's and CuPy's own allocators, which are the control."""

import ctypes
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

import native_rule
import pytest
from helpers import MiB, driver, use_device
from native_rule import (
    GLOBAL,
    RELAXED,
    THREAD_LOCAL,
    WORD,
    Gate,
    Graph,
    begin_capture,
    copy_first_word,
    fill,
    first_word,
    foreign_stream,
    synchronize,
    wait,
)

RIGHT, WRONG = 1, 666
sizes = pytest.mark.parametrize("size", [4096, 3 * MiB, 96 * MiB])


@pytest.fixture(params=["torch", "cupy"])
def arrays(request):
    made = native_rule.framework(request, request.param)
    yield made
    driver("cuCtxSynchronize")
    made.trim()


only_torch = pytest.mark.parametrize("arrays", ["torch"], indirect=True)


def scribble(arrays, size, stream):
    """Writes over whatever the stream can get of about this size."""
    taken = [arrays.new(size - 512 * index, stream) for index in range(4)]
    for array in taken:
        fill(array, WRONG, stream)
    synchronize(stream)
    return taken


class SlowRead:
    """An array that a stream has yet to read. The allocator is not told of that stream."""

    def __init__(self, arrays, size, own, reader):
        self.seen, self.array = arrays.new(WORD, reader), arrays.new(size, own)
        self.reader = reader
        fill(self.array, RIGHT, own)
        synchronize(own)
        self.gate = Gate(reader)
        copy_first_word(self.seen, self.array, reader)

    def result(self):
        self.gate.open()
        synchronize(self.reader)
        return first_word(self.seen)


@sizes
@pytest.mark.parametrize("current", ["own", "reader", "third", "default"])
def test_a_block_that_is_still_read_goes_to_no_other_stream(arrays, size, current):
    streams = {name: arrays.stream() for name in ("own", "reader", "third")} | {"default": 0}
    own, reader, third, _ = streams.values()
    for _ in range(2):  # the second time, each stream has a cache
        read = SlowRead(arrays, size, own, reader)
        with arrays.on(streams[current]):
            del read.array
        scribble(arrays, size, third)
        wait(own, reader)
        fill(arrays.new(size, own), WRONG, own)
        assert read.result() == RIGHT


@sizes
def test_a_block_that_is_still_read_outlasts_a_trim(arrays, size):
    own, reader, third = (arrays.stream() for _ in range(3))
    read = SlowRead(arrays, size, own, reader)
    del read.array
    read.gate.open(after=0.1)
    arrays.trim()
    scribble(arrays, size, third)
    assert read.result() == RIGHT


@sizes
def test_a_block_that_is_still_read_is_not_the_drivers_to_reuse(arrays, size):
    own, reader = arrays.stream(), arrays.stream()
    read = SlowRead(arrays, size, own, reader)
    del read.array
    theirs = c_uint64()
    driver("cuMemAllocAsync", byref(theirs), c_size_t(size), c_void_p(own))
    native_rule.fill_at(theirs.value, size, WRONG, own)
    driver("cuMemFreeAsync", theirs, c_void_p(own))
    synchronize(own)
    assert read.result() == RIGHT


@sizes
def test_a_block_that_is_still_read_is_not_another_frameworks_on_that_stream(request, size):
    both = [native_rule.framework(request, name) for name in ("torch", "cupy")]
    own, reader = both[0].stream(), both[0].stream()
    for maker, other in itertools.permutations(both):
        read = SlowRead(maker, size, own, reader)
        del read.array
        scribble(other, size, own)
        assert read.result() == RIGHT


@only_torch
@sizes
def test_recording_one_reader_does_not_free_a_block_from_another(arrays, size):
    own, reader, recorded = (arrays.stream() for _ in range(3))
    read = SlowRead(arrays, size, own, reader)
    arrays.record(read.array, recorded)
    del read.array
    synchronize(recorded)
    scribble(arrays, size, recorded)
    assert read.result() == RIGHT


@sizes
@pytest.mark.parametrize("which", ["default", "created"])
def test_a_green_contexts_work_keeps_its_block(arrays, size, which):
    other, seen = arrays.stream(), arrays.new(WORD)
    arrays.trim()
    with native_rule.green_context() as green:
        stream = foreign_stream() if which == "created" else 0
        array = arrays.new(size, stream)
        driver("cuCtxSetCurrent", green)  # a framework may have gone back to the primary one
        fill(array, RIGHT, stream)
        synchronize(stream)
        gate = Gate(stream)
        copy_first_word(seen, array, stream)
        del array
    with gate:
        scribble(arrays, size, other)
    driver("cuCtxPushCurrent_v2", green)
    synchronize(stream)
    driver("cuCtxPopCurrent_v2", byref(c_void_p()))
    assert first_word(seen) == RIGHT


@sizes
@pytest.mark.parametrize("mode", [GLOBAL, RELAXED])
@pytest.mark.parametrize("whose", ["own", "foreign"])
def test_another_librarys_graph_keeps_what_it_uses(arrays, size, mode, whose):
    stream = arrays.stream() if whose == "own" else foreign_stream()
    result, older = arrays.new(WORD, stream), arrays.new(size, stream)
    fill(older, RIGHT, stream)
    arrays.new(size, stream)  # a native allocator must not have to grow in the capture
    synchronize(stream)
    with arrays.on(stream):
        begin_capture(stream, mode)
        temporary = arrays.new(size, stream)
        copy_first_word(temporary, older, stream)
        copy_first_word(result, temporary, stream)
        del older, temporary
        graph = Graph(stream)
    later = scribble(arrays, size, 0) + scribble(arrays, size, arrays.stream())
    graph.run()
    graph.destroy()
    assert first_word(result) == RIGHT
    assert {first_word(array) for array in later} == {WRONG}


def chores(arrays, stream):
    """What a second thread does, by name. Each takes a size."""

    def stream_per_task(size):
        handle = foreign_stream()
        arrays.new(size, handle)
        driver("cuStreamDestroy_v2", c_void_p(handle))

    def trim(size):
        arrays.new(size, stream)
        arrays.trim()

    return {
        "grow": lambda size: arrays.new(size, stream),
        "default stream": arrays.new,
        "stream per task": stream_per_task,
        "trim": trim,
    }


def capture_beside(chore, begin, body, end):
    """The chore runs within each capture, and also races with its beginning and its end."""
    size = itertools.count(20 * MiB, MiB + 512)
    with ThreadPoolExecutor(1, initializer=use_device) as neighbour:
        for _ in range(15):
            racing = [neighbour.submit(chore, next(size))]
            begin()
            try:
                neighbour.submit(chore, next(size)).result()
                racing.append(neighbour.submit(chore, next(size)))
                output = body()
            finally:
                run = end()
            for each in racing:
                each.result()
            run()
            assert first_word(output) == RIGHT


@pytest.mark.parametrize("mode", [THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("name", ["grow", "default stream", "stream per task", "trim"])
def test_another_thread_does_not_break_a_capture(arrays, mode, name):
    if name == "trim" and not arrays.shared:
        pytest.skip("a native trim can break a capture")
    stream, source = arrays.stream(), arrays.new(WORD)
    fill(source, RIGHT, 0)
    synchronize(0)

    def body():
        output = arrays.new(4096, stream)
        copy_first_word(output, source, stream)
        return output

    def end():
        graph = Graph(stream)
        return lambda: (graph.run(), graph.destroy())

    warm = [arrays.new(4096, stream) for _ in range(2)]  # natively, growth breaks the capture
    del warm
    chore = chores(arrays, arrays.stream())[name]
    capture_beside(chore, lambda: begin_capture(stream, mode), body, end)


@only_torch
@pytest.mark.parametrize("recorded", [None, "default", "captured"])
def test_another_thread_does_not_break_pytorchs_capture(arrays, recorded):
    if recorded == "captured" and not arrays.shared:
        pytest.skip("the native allocator can put its event in the other thread's capture")
    stream, side, source = arrays.stream(), arrays.stream(), arrays.new(WORD)
    graphs = []
    fill(source, RIGHT, 0)
    synchronize(0)

    def chore(size):
        batch = arrays.new(size, side)
        if recorded:
            arrays.record(batch, stream if recorded == "captured" else 0)

    def begin():
        graphs[:] = [arrays.module.cuda.CUDAGraph()]
        graphs[0].capture_begin(capture_error_mode="thread_local")

    def body():
        output = arrays.new(4096, stream)
        copy_first_word(output, source, stream)
        return output

    def end():
        graphs[0].capture_end()
        return lambda: (graphs[0].replay(), synchronize(stream))

    with arrays.on(stream):
        capture_beside(chore, begin, body, end)


@pytest.mark.parametrize("after_a_capture", [False, True])
@pytest.mark.parametrize("whose", ["own", "another"])
def test_an_array_dropped_in_a_callback_comes_back(arrays, after_a_capture, whose):
    stream = arrays.stream()
    calling = stream if whose == "own" else arrays.stream()
    arrays.new(4096, stream)
    if after_a_capture:
        begin_capture(stream, RELAXED)
        output = arrays.new(4096, stream)
        fill(output, RIGHT, stream)
        graph = Graph(stream)
    used, reserved, holder = arrays.used(), arrays.reserved(), []
    let_go = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: holder.clear())
    for size in (4096, 3 * MiB, 200 * MiB, 200 * MiB + 512):
        holder.append(arrays.new(size, stream))
        driver("cuLaunchHostFunc", c_void_p(calling), let_go, None)
        synchronize(calling)
    assert arrays.used() == used
    arrays.trim()
    assert arrays.reserved() < reserved + 100 * MiB
    if after_a_capture:
        graph.destroy()


@only_torch
@pytest.mark.parametrize("stuck_size", [4096, 64 * MiB])
def test_a_stuck_stream_holds_up_only_the_blocks_that_it_uses(arrays, stuck_size):
    stuck, loader, worker = (arrays.stream() for _ in range(3))
    waiting, size = arrays.new(stuck_size, loader), 64 * MiB
    reserved = arrays.reserved()
    with Gate(stuck, longest=15) as gate:
        arrays.record(waiting, stuck)
        del waiting
        for _ in range(30):
            batch = arrays.new(size, loader)
            arrays.record(batch, worker)
            fill(batch, RIGHT, worker)
            del batch
            synchronize(worker)
        assert arrays.reserved() <= reserved + 3 * size
        assert gate.holds()


@pytest.mark.parametrize("busy", ["own", "another"])
def test_with_room_on_the_gpu_no_call_waits_for_a_stuck_stream(arrays, busy):
    own, another = arrays.stream(), arrays.stream()
    for stream in (own, another):
        arrays.new(64 * MiB, stream)
    with Gate(own if busy == "own" else another, longest=15) as gate:
        for step in range(6):
            arrays.new(66 * MiB + 2 * MiB * step, own)
            arrays.new(512 << step, own)
        assert gate.holds()


@sizes
@pytest.mark.parametrize("dropped", ["while current", "later", "on another thread"])
def test_a_wrapped_stream_may_die_with_work_queued(arrays, size, dropped):
    other, stream, used = arrays.stream(), foreign_stream(), arrays.used()
    seen, holder = arrays.new(WORD), [arrays.new(size, stream)]
    fill(holder[0], RIGHT, stream)
    synchronize(stream)
    with ThreadPoolExecutor(1) as thread, Gate(stream):
        copy_first_word(seen, holder[0], stream)
        with arrays.on(stream):
            driver("cuStreamDestroy_v2", c_void_p(stream))
            if dropped == "while current":
                holder.clear()
        if dropped == "on another thread":
            thread.submit(holder.clear).result()
        holder.clear()
        scribble(arrays, size, other)
    driver("cuCtxSynchronize")
    assert first_word(seen) == RIGHT
    del seen
    assert arrays.used() == used


@pytest.mark.parametrize("through", ["the stream", "a list"])
def test_a_stream_in_a_cycle_with_its_arrays_is_collected(arrays, through):
    used = arrays.used()
    for _ in range(5):
        handle = arrays.stream()
        workspace = arrays.new(20 * MiB, handle)
        stream = arrays.streams.pop(handle)
        stream.workspace = workspace if through == "the stream" else [workspace, stream]
    del stream, workspace
    gc.collect()
    assert arrays.used() == used


@pytest.mark.parametrize("arrays", ["cupy"], indirect=True)
def test_a_stream_per_task_beside_a_stuck_stream_reuses_its_memory(arrays):
    size, reserved, handles = 64 * MiB, arrays.reserved(), set()
    with Gate(arrays.stream(), longest=15) as gate:
        for _ in range(30):
            handles.add(stream := arrays.stream())
            fill(arrays.new(size, stream), RIGHT, stream)
            synchronize(stream)
            del arrays.streams[stream]
        # CuPy's pool keeps a block for each handle, and the driver may give out many in turn.
        assert arrays.reserved() <= reserved + max(len(handles) + 2, 15) * size
        assert gate.holds()
