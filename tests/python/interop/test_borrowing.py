"""Zero-copy interop between the real frameworks on the fake driver.

A gate holds the borrower's stream, and a read of the array is queued behind it. The fake driver
aborts if the lender's next write is not ordered after that read, or if a dead stream is touched.
"""

import contextlib
import ctypes
import gc
import importlib.util
import inspect
import pickle
import signal
import site
import sys
import time
import types
from ctypes import c_size_t, c_void_p

import pytest
from cupy_on_fake_driver import destroy_stream, import_cupy, new_stream
from helpers import FAKE_DRIVER, ROOT, driver, program, torch_on_fake_driver
from versions import on_each

import unipool
from unipool import _core, frameworks
from unipool.interop import watchers

SIZE = 64 << 10
LIBC = ctypes.CDLL(None)
REUSED, EVENTS, MARKER = "reused at once", "waits for events", "waits for a marker"


def with_releases(torch, *patterns):
    found = [sorted(ROOT.glob(f".cache/versions/{pattern}[0-9]")) for pattern in patterns]
    present = all(found) and (ROOT / ".cache/torch" / torch).exists()
    variables = torch_on_fake_driver(torch)
    variables["PYTHONPATH"] += "".join(f":{folders[-1]}" for folders in found if folders)

    def mark(test):
        test = pytest.mark.skipif(not present, reason="tools/setup --all installs them")(test)
        return pytest.mark.isolated(**variables)(test)

    return mark


@contextlib.contextmanager
def gate(stream):
    semaphore = ctypes.create_string_buffer(32)
    LIBC.sem_init(semaphore, 0, 0)
    driver("cuLaunchHostFunc", c_void_p(stream), LIBC.sem_wait, semaphore)
    try:
        yield
    finally:
        LIBC.sem_post(semaphore)
        driver("cuCtxSynchronize")


def touch(stream, *, write=0, read=0):
    driver("fake_cuda_kernel", c_void_p(write), c_void_p(read), c_size_t(256), c_void_p(stream))


def stream_of(address):
    info = (c_size_t * 4)()
    assert _core.library.unipool_adapter_find(c_void_p(address), info) & 1
    return info[3]


def events_recorded():
    return ctypes.CDLL("libcuda.so.1").fake_cuda_calls(b"cuEventRecord")


class Lender:
    """`make` gives an array of SIZE bytes and its address, on any stream but the legacy one."""

    def __init__(self, make):
        self.make = make

    def outcome(self, borrow, stream):
        """What becomes of an array that is dropped while `stream()` has yet to read it.

        Without `borrow` it is the control, in which nothing is lent and nothing reads.
        """
        array, address = self.make()
        driver("cuCtxSynchronize")
        borrowed = borrow and borrow(array)
        handle = stream()
        with gate(handle):
            touch(handle, read=address if borrow else 0)
            live, events = unipool.stats().allocated, events_recorded()
            del array, borrowed
            deadline = time.monotonic() + 10
            while unipool.stats().allocated > live - SIZE:
                gc.collect(0)  # JAX lets go of what it has lent at a collection
                assert time.monotonic() < deadline, "the array was never freed"
            waits_for = EVENTS if events_recorded() > events else MARKER
            _next, next_address = self.make()
        return REUSED if next_address == address else waits_for


def torch_lender(torch):
    stream = torch.cuda.Stream()

    def make():
        with torch.cuda.stream(stream):
            tensor = torch.empty(SIZE // 4, device="cuda")
        return tensor, tensor.data_ptr()

    return Lender(make)


def cupy_lender(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)

    def make():
        with stream:
            array = cupy.empty(SIZE // 4, "float32")
        return array, array.data.ptr

    return Lender(make)


def torch_streams(torch):
    """Each makes a stream current in one of PyTorch's ways, and gives its handle."""

    def entered(scope):
        with scope:
            return torch.cuda.current_stream().cuda_stream

    def through_accelerator():
        torch.accelerator.set_stream(torch.Stream(device="cuda"))
        handle = torch.cuda.current_stream().cuda_stream
        torch.cuda.set_stream(torch.cuda.default_stream())
        return handle

    yield lambda: entered(torch.cuda.stream(torch.cuda.Stream()))
    yield through_accelerator
    yield lambda: entered(torch.cuda.stream(torch.cuda.ExternalStream(new_stream())))
    if hasattr(torch.Stream, "__enter__"):
        yield lambda: entered(torch.Stream(device="cuda"))


def check_torch_cupy_and_numba(torch, cupy, cuda):
    from_torch, from_cupy = torch_lender(torch), cupy_lender(cupy)
    side, numbas = cupy.cuda.Stream(non_blocking=True), cuda.stream()
    numbas_handle = watchers._handle_of(numbas)
    torch.cuda.ExternalStream(side.ptr)  # a stream's first new user costs a marker
    for lender in (from_torch, from_cupy):
        assert lender.outcome(None, lambda: 0) == REUSED

    for borrow in [
        cupy.from_dlpack,
        cupy.asarray,
        lambda tensor: cupy.from_dlpack(tensor[1000::2]),
        lambda tensor: cupy.asarray(tensor[1000::2]),
        lambda tensor: cupy.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
        lambda tensor: tensor.__dlpack__(stream=side.ptr),
    ]:
        assert from_torch.outcome(borrow, lambda: side.ptr) == EVENTS

    def made_later(make):
        return lambda: kept.append(make()) or kept[-1].ptr

    for make, outcome in [
        (cupy.cuda.Stream, EVENTS),
        (lambda: cupy.cuda.Stream(non_blocking=True), MARKER),
        (lambda: cupy.cuda.ExternalStream(new_stream()), MARKER),
    ]:
        kept = []
        assert from_torch.outcome(cupy.asarray, made_later(make)) == outcome
    kept.clear()

    for borrow in [
        torch.from_dlpack,
        lambda array: torch.from_dlpack(array[1000:]),
        lambda array: torch.as_tensor(array[1000:], device="cuda"),
        lambda array: torch.from_dlpack(array.toDlpack()),
    ]:
        assert from_cupy.outcome(borrow, lambda: 0) == EVENTS
    for stream in torch_streams(torch):
        assert from_cupy.outcome(torch.from_dlpack, stream) == MARKER
    torchs = next(torch_streams(torch))()
    assert from_cupy.outcome(torch.from_dlpack, lambda: torchs) == EVENTS
    unseen = torch.cuda.Stream()  # never current, as one that only an extension uses

    def recorded(array):
        (tensor := torch.from_dlpack(array)).record_stream(unseen)
        return tensor

    for start in (0, 1000):
        array, address = from_cupy.make()
        tensor = recorded(array[start:])
        with gate(unseen.cuda_stream):
            del array, tensor
            kept = [from_cupy.make() for _ in range(100)]
            assert address not in [each for _, each in kept]
    kept.clear()
    lent_back = from_torch.outcome(lambda x: torch.from_dlpack(cupy.asarray(x)), lambda: torchs)
    assert lent_back == EVENTS

    strangers = new_stream()
    for lender in (from_torch, from_cupy):
        for borrow in (cuda.as_cuda_array, lambda x: cuda.args.wrap_arg(x).to_device([], numbas)):
            assert lender.outcome(borrow, lambda: numbas_handle) != REUSED
            assert lender.outcome(borrow, lambda: numbas_handle) == EVENTS
        assert lender.outcome(lambda x: x.__dlpack__(stream=strangers), lambda: strangers) == MARKER
    from_numba = Lender(lambda: frameworks.adapter("numba").fill(SIZE))
    assert from_numba.outcome(cupy.asarray, lambda: side.ptr) == MARKER

    borrowed = cupy.asarray(from_torch.make()[0])
    side = None
    destroy_stream(strangers)
    del borrowed
    return from_torch, from_cupy


def check_that_torch_looks_the_same(torch):
    on_host = torch.ones(4)
    assert not hasattr(on_host, "__cuda_array_interface__")
    assert torch.from_dlpack(torch.to_dlpack(on_host)).data_ptr() == on_host.data_ptr()
    assert pickle.loads(pickle.dumps(torch.to_dlpack)) is torch.utils.dlpack.to_dlpack
    assert "DLPack capsule" in torch.to_dlpack.__doc__
    assert "stream_ptr" in inspect.signature(torch.cuda.ExternalStream.__new__).parameters
    with pytest.raises(RuntimeError, match="requires grad"):
        _ = torch.empty(1, device="cuda", requires_grad=True).__cuda_array_interface__
    with pytest.raises(Exception, match="Tensor"):
        torch.to_dlpack(3)


@with_releases("2.6.0", "cupy-cuda12x-13.*", "numba-0.*")
def test_the_oldest_releases_imported_before_install():
    cupy = import_cupy()
    import torch
    from numba import cuda

    # The fake driver does not answer that question, and has one address for each byte anyway.
    cuda.cudadrv.driver.get_devptr_for_active_ctx = c_size_t
    early = sys.modules["early"] = types.ModuleType("early")
    early.alias = torch.utils.dlpack.to_dlpack
    older = cupy.cuda.Stream(non_blocking=True)
    unipool.install()
    from_torch, _ = check_torch_cupy_and_numba(torch, cupy, cuda)
    assert from_torch.outcome(lambda tensor: early.alias(tensor), lambda: older.ptr) == EVENTS
    check_that_torch_looks_the_same(torch)
    assert not frameworks.problems


@with_releases("2.16.0", "numba-cuda-*")
def test_the_newest_releases():
    site.addsitedir(sorted(ROOT.glob(".cache/versions/numba-cuda-*[0-9]"))[-1])
    unipool.install()
    cupy = import_cupy()
    import torch
    from numba import cuda

    from_torch, _ = check_torch_cupy_and_numba(torch, cupy, cuda)
    check_that_torch_looks_the_same(torch)
    from cuda.core import Stream

    foreign = Stream.from_handle(new_stream())

    def launch(tensor):
        return cuda.args.wrap_arg(view := cuda.as_cuda_array(tensor)).to_device([], foreign), view

    assert from_torch.outcome(launch, lambda: int(foreign.handle)) == MARKER
    read_only = torch.utils.dlpack.ReadOnlyTensorWrapper
    assert from_torch.outcome(lambda tensor: read_only(tensor).__dlpack__(), lambda: 0) == EVENTS
    assert not frameworks.problems


# JAX does not start beside the fake libraries that PyTorch needs.
@on_each("jax-*", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_lends_and_borrows(release):
    unipool.install()
    cupy = import_cupy()
    import jax
    import numpy
    from jax._src import hardware_utils
    from jax._src.numpy import array_constructors

    def make():
        array = jax.device_put(numpy.ones(SIZE, "uint8"), jax.devices("gpu")[0])
        return array, array.block_until_ready().unsafe_buffer_pointer()

    hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks in /dev
    _held, address = make()
    jaxs, from_jax, from_cupy = stream_of(address), Lender(make), cupy_lender(cupy)
    side = cupy.cuda.Stream(non_blocking=True)
    assert from_jax.outcome(None, lambda: side.ptr) == REUSED
    for borrow in (cupy.from_dlpack, cupy.asarray):
        assert from_jax.outcome(borrow, lambda: side.ptr) == EVENTS

    # It would ask the CUDA runtime, which does not start here.
    array_constructors.cuda_plugin_extension = types.SimpleNamespace(get_device_ordinal=lambda _: 0)
    for borrow in (jax.dlpack.from_dlpack, jax.numpy.asarray):
        assert from_cupy.outcome(borrow, lambda: jaxs) == EVENTS
    jax.numpy.asarray(from_cupy.make()[0])
    assert unipool.stats().frameworks["cupy"] == 0
    wide = jax.make_jaxpr(lambda: jax.numpy.asarray(cupy.empty(4, "int64"), "float32"))()
    assert "i32" not in str(wide)
    del wide
    jax.clear_caches()
    view = jax.numpy.asarray(from_cupy.make()[0])
    view = jax.device_put(view, view.device)  # another object, with the same buffer
    gc.collect()
    assert unipool.stats().frameworks["cupy"] == SIZE
    del view
    gc.collect()
    assert unipool.stats().frameworks["cupy"] == 0

    outlives_jax = from_cupy.make()[0]
    jax.dlpack.from_dlpack(outlives_jax)
    del _held
    jax._src.api.clear_backends()
    gc.collect()
    events = events_recorded()
    del outlives_jax
    assert events_recorded() == events
    assert not frameworks.problems


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is absent")
@pytest.mark.isolated(**FAKE_DRIVER)
def test_tensorflow_lends_and_borrows():
    unipool.install()
    cupy = import_cupy()
    import numpy
    import tensorflow as tf

    def make():
        with tf.device("GPU:0"), pytest.MonkeyPatch.context() as patch:
            tensor = tf.identity(numpy.ones(SIZE // 4, "float32"))
            patch.setattr(watchers, "lend", lambda *_: None)
            return tensor, frameworks.adapter("tensorflow").address(tensor)

    _held, address = make()
    tensorflows, from_tensorflow = stream_of(address), Lender(make)
    side, legacy = cupy.cuda.Stream(non_blocking=True), tf.experimental.dlpack
    assert from_tensorflow.outcome(None, lambda: side.ptr) == REUSED
    for borrow in (lambda x: cupy.from_dlpack(legacy.to_dlpack(x)), lambda x: x.__dlpack__()):
        assert from_tensorflow.outcome(borrow, lambda: side.ptr) == EVENTS
    from_cupy = cupy_lender(cupy)
    outcome = from_cupy.outcome(lambda x: legacy.from_dlpack(x.__dlpack__()), lambda: tensorflows)
    assert outcome == EVENTS


@pytest.mark.isolated(**FAKE_DRIVER, UNIPOOL_EXCLUDE="jax")
def test_reuse_waits_for_a_marker_while_a_framework_that_is_left_alone_could_borrow():
    unipool.install()
    lender, stream = cupy_lender(import_cupy()), new_stream()
    assert lender.outcome(lambda array: array.__dlpack__(), lambda: 0) == EVENTS
    sys.modules["jax"] = types.ModuleType("jax")
    assert lender.outcome(lambda array: array.__dlpack__(), lambda: stream) == MARKER


HOOKLESS = """
import sys
sys.path[:0] = ["tests", "tests/python/interop"]
import unipool
from unipool.interop import watchers
from test_borrowing import cupy_lender, import_cupy, stream_of, touch
if {hookless}:
    watchers.watch = lambda name: None
unipool.install()
lender = cupy_lender(import_cupy())
array, address = lender.make()
touch(0, read=array.__cuda_array_interface__["data"][0])
del array
array, address = lender.make()
touch(stream_of(address), write=address)
"""


def test_the_fake_driver_sees_the_fault_without_the_hooks():
    pytest.importorskip("cupy_backends")
    assert program(HOOKLESS.format(hookless=False), cwd=ROOT, **FAKE_DRIVER).returncode == 0
    result = program(HOOKLESS.format(hookless=True), cwd=ROOT, **FAKE_DRIVER)
    assert result.returncode == -signal.SIGABRT and " driver: " in result.stderr


RESET_AT_THE_END = """
import sys
sys.path.insert(0, "tests")
import unipool, cupy_on_fake_driver, helpers
unipool.install()
cupy = cupy_on_fake_driver.import_cupy()
with (stream := cupy.cuda.Stream()):
    cupy.empty(1)
helpers.driver("cuDevicePrimaryCtxReset_v2", 0)
"""


def test_a_stream_that_a_reset_has_destroyed_is_not_touched_at_exit():
    pytest.importorskip("cupy_backends")
    assert program(RESET_AT_THE_END, cwd=ROOT, **FAKE_DRIVER).returncode == 0
