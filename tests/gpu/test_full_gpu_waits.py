"""unipool waits for the GPU only when a request cannot be served otherwise, and needs no more room
for it. The frameworks' own allocators are the control.

Streams are held up by a kernel that only the test can end. Work behind it or beside it is queued
through the driver, since the first launch of a framework's kernel would wait for the device.
"""

import contextlib
import ctypes
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import native_rule
import numpy
import pytest
from helpers import GiB, MiB, driver, use_device
from native_rule import WORD, address, copy_first_word, fill_at, first_word, synchronize

import unipool

pytestmark = pytest.mark.usefixtures("gpu")

# A wrong wait must fail a test and not hang it, so `take` gives up after about 8 s, and says so.
KERNELS = """
    extern "C" __global__ void post(volatile int *flags, int turn) { flags[0] = turn; }
    extern "C" __global__ void take(volatile int *flags, int turn) {
      for (long long start = clock64(); flags[0] < turn && !flags[1];)
        if (clock64() - start > 16000000000LL) flags[1] = 1;
    }"""


class Turnstile:
    """Kernels that wait for their turn, as a collective waits for its peer."""

    def __init__(self, cupy, memory):
        self.cupy, self.memory, self.turn = cupy, numpy.uint64(memory), 0
        self.flags = (ctypes.c_int * 2).from_address(memory)
        self.flags[:] = 0, 0
        module = cupy.module.RawModule(code=KERNELS)
        self.kernels = {name: module.get_function(name) for name in ("post", "take")}
        for name in self.kernels:
            self.launch(name, 0)  # loads it
        synchronize(0)

    def launch(self, name, stream):
        with self.cupy.on(stream):
            self.kernels[name]((1,), (1,), (self.memory, numpy.int32(self.turn)))

    def close(self, *streams):
        self.turn += 1
        for stream in streams:
            self.launch("take", stream)

    def open(self):
        self.flags[0] = self.turn

    def is_open(self):
        return self.flags[0] == self.turn

    def gave_up(self):
        return bool(self.flags[1])

    @contextlib.contextmanager
    def holding(self, *streams):
        self.close(*streams)
        try:
            yield
        finally:
            self.open()
            synchronize(*streams)


@pytest.fixture
def tensors(request):
    return native_rule.framework(request, "torch")


@pytest.fixture
def gate(request):
    cupy, memory = native_rule.framework(request, "cupy"), ctypes.c_void_p()
    driver("cuMemHostAlloc", ctypes.byref(memory), ctypes.c_size_t(2 * WORD), 0)
    made = Turnstile(cupy, memory.value)
    yield made
    made.open()
    driver("cuCtxSynchronize")
    driver("cuMemFreeHost", memory)


def weights_that_leave(tensors, room):
    tensors.trim()
    free = tensors.module.cuda.mem_get_info()[0]
    if free <= room:
        pytest.skip("the GPU is too small")
    return tensors.new(free - room)


def touched(arrays, size, stream=0, value=1):
    array = arrays.new(size, stream)
    fill_at(address(array), WORD, value, stream)
    return array


def test_a_kernel_may_wait_for_a_later_launch_while_dropped_arrays_are_reclaimed(gate):
    """A thread of unipool's that synchronized between the two launches would stop the second."""
    numba = pytest.importorskip("numba.cuda")
    receiver, sender = gate.cupy.stream(), gate.cupy.stream()
    for _ in range(4):
        numba.device_array(MiB, "uint8")
        end = time.monotonic() + 0.4  # long enough for idle memory to be released
        while time.monotonic() < end:
            gate.close(receiver)
            time.sleep(0.0001)
            gate.launch("post", sender)
            synchronize(receiver, sender)
            time.sleep(0.0001)
        assert not gate.gave_up()


def test_a_kernel_may_wait_for_a_thread_that_allocates(tensors, gate):
    """The device is idle between the kernels, which must not tempt an allocation to synchronize."""
    stream, done = gate.cupy.stream(), threading.Event()

    def communicate():
        while not done.is_set():
            gate.close(stream)
            synchronize(stream)
            time.sleep(random.random() / 2000)

    with ThreadPoolExecutor(1, initializer=use_device) as thread:
        peer = thread.submit(communicate)
        try:
            for step in range(500):
                tensors.new(40 * MiB + step * MiB // 4)
                gate.open()
                time.sleep(0.0005)
        finally:
            done.set()
            while not peer.done():
                gate.open()
                time.sleep(0.001)
        peer.result()
    assert gate.turn > 1 and not gate.gave_up()


@pytest.mark.parametrize("room", ["roomy", "tight"])
def test_decoding_with_a_growing_cache_does_not_wait_for_a_busy_stream(tensors, gate, room):
    def decode(tokens):
        caches = [touched(tensors, 16 * MiB, value=layer) for layer in range(24)]
        for _ in range(tokens):
            for layer, cache in enumerate(caches):
                caches[layer] = tensors.new(len(cache) + MiB // 16)
                copy_first_word(caches[layer], cache, 0)
            synchronize(0)
        return [first_word(cache) for cache in caches]

    side = tensors.stream()
    decode(1)
    _weights = weights_that_leave(tensors, 6 * GiB if room == "tight" else tensors.share(0.85))
    with gate.holding(side):
        assert decode(150) == list(range(24))
    assert not gate.gave_up()


def train(tensors, streams, steps):
    """The activations of all streams add up to 8% of the GPU, which is more than is cached."""
    for stream in streams * steps:
        layers = [touched(tensors, tensors.share(0.02), stream) for _ in range(4 // len(streams))]
        del layers


@pytest.mark.parametrize("count", [1, 2], ids=["one stream", "two streams"])
@pytest.mark.parametrize("room", [0.85, 0.1], ids=["roomy", "98% full"])
def test_the_host_runs_ahead_of_the_device(tensors, gate, count, room):
    streams = [tensors.stream() for _ in range(count)]
    _weights = weights_that_leave(tensors, tensors.share(room))
    train(tensors, streams, 2)
    synchronize(*streams)
    with gate.holding(*streams):
        train(tensors, streams, 10)
    assert not gate.gave_up()


def test_the_host_runs_ahead_beside_a_library_that_could_allocate(tensors, gate, load_stranger):
    train(tensors, [0], 2)
    with gate.holding(0):
        load_stranger()
        train(tensors, [0], 10)
    assert not gate.gave_up()


def test_growing_does_not_wait_for_a_busy_stream(tensors, gate):
    """PyTorch keeps the interpreter lock in resize_, so a wait there would stop every thread."""
    side, storage = tensors.stream(), tensors.new(0).untyped_storage()
    for grow in (tensors.new, storage.resize_):
        tensors.trim()
        outgrown = [tensors.new(size) for size in [512] * 600 + [tensors.share(0.002)]]
        del outgrown
        with gate.holding(side):
            grow(tensors.share(0.004))
        assert not gate.gave_up()


def test_freeing_does_not_wait_for_a_busy_stream(tensors, gate):
    side, most = tensors.stream(), tensors.new(tensors.share(0.6))
    with gate.holding(side):
        del most
    assert not gate.gave_up()

    shard = tensors.new(tensors.share(0.05))
    _weights = weights_that_leave(tensors, tensors.share(0.02))
    with gate.holding(side):
        shard.untyped_storage().resize_(0)
    assert not gate.gave_up()


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_stream_for_each_task_does_not_pile_memory_up(request, name):
    arrays = native_rule.framework(request, name)
    size, start, most, handles = arrays.share(0.005), arrays.reserved(), 0, set()
    for _ in range(40):
        handles.add(stream := arrays.stream())
        touched(arrays, size, stream)
        synchronize(stream)
        del arrays.streams[stream]
        most = max(most, arrays.reserved() - start)
    # A framework's own allocator keeps a block for each handle.
    assert most <= (6 if arrays.shared else len(handles) + 1) * size


@pytest.fixture(params=["torch", "torch storage", "cupy"])
def shortage(request, gate):
    """Gives a request that fits only once the gate has opened."""
    arrays = native_rule.framework(request, request.param.split()[0])
    side, size = arrays.stream(), arrays.share(0.6)
    ask = arrays.new
    if request.param == "torch storage":
        if not arrays.shared:
            pytest.skip("the native allocator waits in resize_ with the interpreter lock")
        ask = arrays.new(0).untyped_storage().resize_
    earlier = arrays.new(size, side)
    with gate.holding(side):
        del earlier
        yield lambda: ask(size)
    if request.param == "torch storage":
        ask(0)  # pytest keeps a fixture's value until after the GPU has been emptied


@contextlib.contextmanager
def meanwhile(action):
    """Another Python thread acts, by when the caller should be in its wait."""
    timer = threading.Timer(0.3, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def test_another_thread_runs_while_a_shortage_waits(gate, shortage):
    with meanwhile(gate.open):
        shortage()
        assert gate.is_open(), "the request was served from memory that was still in use"
    assert not gate.gave_up()


def test_ctrl_c_ends_the_wait_of_a_shortage(shared, gate, shortage):
    if not shared:
        pytest.skip("a native allocator goes on waiting")
    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            pytest.raises(KeyboardInterrupt),
            meanwhile(lambda: os.kill(os.getpid(), signal.SIGINT)),
        ):
            shortage()
    finally:
        signal.signal(signal.SIGINT, before)
    assert not gate.gave_up()
    gate.open()
    assert len(shortage()) == gate.cupy.share(0.6)


def test_a_request_that_cannot_fit_does_not_map_the_gpu(tensors):
    cuda, _weights = tensors.module.cuda, tensors.new(tensors.share(0.1))
    (unipool.reset_peaks if tensors.shared else cuda.reset_peak_memory_stats)()
    with pytest.raises(tensors.module.OutOfMemoryError):
        tensors.new(tensors.share(0.95))
    peak = unipool.stats().reserved_peak if tensors.shared else cuda.max_memory_reserved()
    assert peak < tensors.share(0.15)


def test_a_graph_goes_on_reading_an_input_that_was_dropped_after_its_capture(torch):
    main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    data = torch.ones(16 * MiB, device="cuda")
    side.wait_stream(main)
    with torch.cuda.stream(side):
        table = torch.full_like(data, 2)
        data * table  # loads the kernel
    main.wait_stream(side)
    with torch.cuda.graph(graph):
        result = data * table
    del table
    batches = []
    for _ in range(6):
        batches.append(torch.full_like(data, 666))
        graph.replay()
        assert result.max().item() == 2
        # Other idle memory goes to every stream after either of these.
        time.sleep(0.15)
        torch.cuda.synchronize()


def test_medium_survivors_do_not_strand_the_gpu(tensors):
    count = tensors.share(0.8) // (60 * MiB)
    pairs = [(tensors.new(48 * MiB), tensors.new(12 * MiB)) for _ in range(count)]
    _survivors = [survivor for _, survivor in pairs]
    del pairs
    tensors.trim()
    assert len(tensors.new(tensors.share(0.6))) == tensors.share(0.6)


def test_blocks_of_random_sizes_and_lifetimes_fill_three_quarters_of_their_room(tensors):
    torch, room = tensors.module, 16 * GiB

    def fits(seed):
        tensors.trim()
        choose, live, held = random.Random(seed).randrange, [], 0
        for _ in range(1000):
            size = choose(16 * MiB, 512 * MiB)
            while held + size > room * 3 // 4:
                held -= len(live.pop(choose(len(live))))
            try:
                live.append(tensors.new(size))
            except torch.OutOfMemoryError:
                return False
            held += size
        return True

    _weights = weights_that_leave(tensors, room)
    assert sum(map(fits, range(20))) >= 18  # the native allocator fits 19


def test_survivors_of_three_full_gpus_leave_the_pool_addresses_for_the_rest(tensors):
    kept, eighth = [], tensors.share(1 / 8)
    for size, one_in in (48 * MiB, 12), (640 * MiB, 6), (tensors.share(1 / 40), 5):
        count = (tensors.share(0.93) - tensors.used()) // size
        kept += [tensors.new(size) for _ in range(count)][::one_in]
    while tensors.used() + eighth < tensors.share(0.85):
        kept.append(tensors.new(eighth))
    assert tensors.used() > tensors.share(0.7)
