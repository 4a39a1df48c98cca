"""A rank on GPU 3 reads its own figures, and starts no other device."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from cupy_on_fake_driver import import_cupy
from helpers import FAKE_DRIVER, GiB, MiB, driver, use_device

import unipool
from unipool import _core, _devices

pytestmark = pytest.mark.isolated(**FAKE_DRIVER, FAKE_CUDA_DEVICES="4", UNIPOOL_RESERVE="64MiB")


@pytest.fixture
def contexts(monkeypatch):
    """The devices that have a context. The fake driver would say that all have."""
    devices = set()
    monkeypatch.setattr(_devices, "has_context", devices.__contains__)
    return devices


def pools():
    """The reserve shows which have started."""
    return [device for device in range(4) if _core.library.unipool_adapter_idle_bytes(device)]


def retains():
    return ctypes.CDLL("libcuda.so.1").fake_cuda_calls(b"cuDevicePrimaryCtxRetain")


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def check_defaults(device):
    _core.free(_core.allocate(4 * MiB, _core.owner("solver"), None), None)
    _core.allocate(MiB, _core.owner("solver"), None)
    before = retains()

    def read():
        unipool.reset_peaks()
        stats = unipool.stats()
        assert (stats.device, stats.framework_peaks["solver"]) == (device, MiB)
        assert [holder.size for holder in unipool.holders()] == [MiB]
        assert unipool.pool_handle() == unipool.pool_handle(device)
        assert unipool.stats("host").device == _core.HOST
        unipool.trim()

    in_a_thread(read)
    read()
    assert (pools(), retains()) == ([device], before)


@pytest.mark.parametrize("stray", [[], [0]])
def test_each_thread_of_a_rank_reads_the_ranks_device(contexts, stray):
    unipool.install()
    for device in [*stray, 3]:
        use_device(device)
        contexts.add(device)
    check_defaults(3)


def test_a_helper_thread_finds_a_rank_that_has_not_allocated_yet(contexts):
    use_device(3)
    contexts.add(3)
    in_a_thread(lambda: unipool.stats("host"))
    assert in_a_thread(unipool.stats).device == 3
    assert (pools(), retains()) == ([3], 2)  # the program's and ours


def test_a_helper_thread_finds_a_pool_with_no_idle_memory(contexts):
    unipool.install(reserve=0)
    use_device(3)
    contexts.update([0, 3])
    _core.allocate(64 * MiB, 0, None)
    assert pools() == []
    assert in_a_thread(unipool.stats).device == 3


def test_the_default_follows_the_thread_and_outlasts_a_reset():
    assert unipool.stats().device == 0
    for device in (2, 1):
        use_device(device)
        assert (unipool.stats().device, unipool.stats(0).device) == (device, 0)
    driver("cuDevicePrimaryCtxReset_v2", 1)
    assert unipool.stats().device in (0, 1, 2)
    assert _devices.has_context(2)


@pytest.mark.isolated(UNIPOOL_LIMIT="256MiB")
def test_a_callback_reads_the_device_that_ran_out():
    unipool.stats(1)
    use_device(3)
    _core.allocate(150 * MiB, 0, None)
    seen = []
    unipool.on_shortage(lambda *_: seen.append(unipool.stats().device))
    with pytest.raises(MemoryError, match="GPU 3"):
        _core.allocate(200 * MiB, 0, None)
    assert (set(seen), pools()) == ({3}, [1, 3])


def test_cupys_choice_counts_before_it_has_a_context_and_its_pool_starts_none(contexts):
    cupy = import_cupy()
    unipool.install()
    driver("cuCtxSetCurrent", None)
    # As after Device(3).use() on CUDA 11.
    cupy.cuda.get_device_id = lambda: 3
    pytest.importorskip("cupy_backends.cuda.api.runtime").getDevice = lambda: 3
    pool = cupy.get_default_memory_pool()
    pool.set_limit(GiB)
    pool.free_all_blocks()
    assert (pool.used_bytes(), pool.total_bytes(), pools()) == (0, 0, [])
    assert (unipool.stats().device, pools()) == (3, [3])


def test_a_cupy_limit_that_was_set_before_the_context_holds(contexts):
    cupy = import_cupy()
    unipool.install()
    driver("cuCtxSetCurrent", None)
    cupy.get_default_memory_pool().set_limit(MiB)
    use_device(0)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2 * MiB, "uint8")
