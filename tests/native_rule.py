"""For tests that hold on unipool and on a native allocator alike: one interface to PyTorch and
CuPy, and work queued through the driver itself, which loads no kernel and so never waits."""

import contextlib
import ctypes
import types
from ctypes import byref, c_int, c_long, c_size_t, c_uint, c_uint64, c_void_p

from helpers import driver

import unipool

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
WORD = 4


class Framework:
    """A stream is named by its handle, and 0 is the default one."""

    def __init__(self, module, shared):
        self.module, self.shared, self.streams = module, shared, {}

    def share(self, fraction):
        total = c_size_t()
        driver("cuDeviceTotalMem_v2", byref(total), 0)
        return int(total.value * fraction) // 512 * 512

    def on(self, stream):
        return self._on(self.streams.get(stream) or self._wrap(stream))

    def new(self, size, stream=0):
        with self.on(stream):
            return self._new(size)

    def reserved(self):
        return unipool.stats().reserved if self.shared else self._reserved()


class Torch(Framework):
    def stream(self):
        made = self.module.cuda.Stream()
        self.streams[made.cuda_stream] = made
        return made.cuda_stream

    def record(self, tensor, stream):
        tensor.record_stream(self.streams.get(stream) or self._wrap(stream))

    def used(self):
        return self.module.cuda.memory_allocated()

    def trim(self):
        self.module.cuda.empty_cache()

    def _wrap(self, stream):
        cuda = self.module.cuda
        return cuda.ExternalStream(stream) if stream else cuda.default_stream()

    def _on(self, stream):
        return self.module.cuda.stream(stream)

    def _new(self, size):
        return self.module.empty(size, dtype=self.module.uint8, device="cuda")

    def _reserved(self):
        return self.module.cuda.memory_reserved()


class CuPy(Framework):
    def stream(self):
        made = self.module.cuda.Stream(non_blocking=True)
        self.streams[made.ptr] = made
        return made.ptr

    def used(self):
        return self.module.get_default_memory_pool().used_bytes()

    def trim(self):
        self.module.get_default_memory_pool().free_all_blocks()

    def _wrap(self, stream):
        kind = self.module.cuda.Stream
        foreign = types.SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        return kind.from_external(foreign) if stream else kind.null

    def _on(self, stream):
        return stream

    def _new(self, size):
        return self.module.empty(size, "uint8")

    def _reserved(self):
        return self.module.get_default_memory_pool().total_bytes()


def framework(request, name):
    module = request.getfixturevalue(name)
    made = {"torch": Torch, "cupy": CuPy}[name](module, request.getfixturevalue("shared"))
    made.new(WORD)  # which gives this thread its context
    return made


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr


def fill_at(start, size, value, stream):
    driver("cuMemsetD32Async", c_uint64(start), value, c_size_t(size // WORD), c_void_p(stream))


def fill(array, value, stream):
    fill_at(address(array), len(array), value, stream)


def copy_first_word(to, source, stream):
    ends = c_uint64(address(to)), c_uint64(address(source))
    driver("cuMemcpyDtoDAsync_v2", *ends, c_size_t(WORD), c_void_p(stream))


def first_word(array):
    value = c_uint()
    driver("cuMemcpyDtoHAsync_v2", byref(value), c_uint64(address(array)), c_size_t(WORD), None)
    synchronize(0)
    return value.value


def synchronize(*streams):
    for stream in streams:
        driver("cuStreamSynchronize", c_void_p(stream))


def wait(later, earlier):
    event = c_void_p()
    driver("cuEventCreate", byref(event), 2)
    driver("cuEventRecord", event, c_void_p(earlier))
    driver("cuStreamWaitEvent", c_void_p(later), event, 0)
    driver("cuEventDestroy_v2", event)


def foreign_stream():
    stream = c_void_p()
    driver("cuStreamCreate", byref(stream), 1)
    return stream.value


def begin_capture(stream, mode):
    driver("cuStreamBeginCapture_v2", c_void_p(stream), mode)


class Graph:
    """Ends a capture that no framework knows of."""

    def __init__(self, stream):
        graph, self.ready, self.stream = c_void_p(), c_void_p(), stream
        driver("cuStreamEndCapture", c_void_p(stream), byref(graph))
        driver("cuGraphInstantiateWithFlags", byref(self.ready), graph, c_uint64(0))
        driver("cuGraphDestroy", graph)

    def run(self):
        driver("cuGraphLaunch", self.ready, c_void_p(self.stream))
        synchronize(self.stream)

    def destroy(self):
        driver("cuGraphExecDestroy", self.ready)


@contextlib.contextmanager
def green_context():
    """Makes one current. It is never destroyed, since a framework may remember its streams."""
    whole, part = (c_uint64 * 128)(), (c_uint64 * 128)()
    description, green, context, before = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    driver("cuDeviceGetDevResource", 0, whole, 1)
    driver("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, 16)
    driver("cuDevResourceGenerateDesc", byref(description), part, 1)
    driver("cuGreenCtxCreate", byref(green), description, 0, 1)
    driver("cuCtxFromGreenCtx", byref(context), green)
    driver("cuCtxGetCurrent", byref(before))
    driver("cuCtxSetCurrent", context)
    try:
        yield context
    finally:
        driver("cuCtxSetCurrent", before)


class _Alarm(ctypes.Structure):
    """A sigevent that calls a function on a thread of its own."""

    _fields_ = (
        ("argument", c_void_p),
        ("signal", c_int),
        ("how", c_int),
        ("function", c_void_p),
        ("rest", c_void_p * 5),
    )


class Gate:
    """Holds a stream up until it is opened. So that a wrong wait fails the test and does not hang
    it, a timer that needs no GIL opens the gate after `longest` seconds."""

    _libc = ctypes.CDLL("librt.so.1")
    _semaphores = []  # noqa: RUF012 - the driver's thread and the timer may outlive a gate

    def __init__(self, stream, longest=2):
        self._stream, self._timer, semaphore = stream, c_void_p(), (c_long * 8)()
        self._semaphores.append(semaphore)
        self._libc.sem_init(semaphore, 0, 0)
        post = ctypes.cast(self._libc.sem_post, c_void_p)
        alarm = _Alarm(argument=ctypes.addressof(semaphore), how=2, function=post)
        assert not self._libc.timer_create(1, byref(alarm), byref(self._timer))
        self.open(after=longest)
        driver("cuLaunchHostFunc", c_void_p(stream), self._libc.sem_wait, semaphore)

    def open(self, after=1e-6):
        when = (c_long * 4)(0, 0, *divmod(round(after * 1e9), 10**9))
        assert not self._libc.timer_settime(self._timer, 0, when, None)

    def holds(self):
        return ctypes.CDLL("libcuda.so.1").cuStreamQuery(c_void_p(self._stream)) == 600

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
