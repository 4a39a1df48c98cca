"""The real CuPy on the fake driver, which aborts if a destroyed stream is touched."""

import ctypes
import gc
import sys
import threading
import types
import warnings

import pytest
from cupy_on_fake_driver import destroy_stream, import_cupy, new_stream
from helpers import GiB, MiB, driver
from versions import on_each

import unipool
from unipool import frameworks

RELEASES = ("", "cupy-*")


def start():
    """Returns CuPy, its own pool, and ours."""
    cupy = import_cupy()
    native = cupy.get_default_memory_pool()
    unipool.install()
    assert not frameworks.problems
    return cupy, native, cupy.get_default_memory_pool()


@on_each(*RELEASES, FAKE_CUDA_DEVICES="2")
def test_the_pool_and_its_memory_behave_as_cupys_own(release):
    cupy, native, shared = start()
    assert cupy.cuda.get_allocator().__self__ is shared
    for pool in (native, shared):
        cupy.cuda.set_allocator(pool.malloc)
        array = cupy.empty(1000, "uint8")
        memory, address = array.data.mem, array.data.ptr
        assert (memory.ptr, memory.size) == (address, 1024)
        assert (array[8:].data.ptr, pool.used_bytes()) == (address + 8, 1024)
        memory.free()
        assert (memory.ptr, pool.used_bytes()) == (0, 0)
        again = cupy.cuda.alloc(1000)
        memory.free()
        del array, memory
        assert (again.ptr, pool.used_bytes()) == (address, 1024)
        del again
        with cupy.cuda.Stream():
            assert cupy.cuda.alloc(1000).ptr != address
        with cupy.cuda.Device(1):
            other = cupy.empty(1)
            assert (other.data.device_id, pool.used_bytes()) == (1, 512)
        del other
        assert cupy.cuda.alloc(0).ptr == 0
        pool.set_limit(MiB)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.cuda.alloc(2 * MiB)
        pool.set_limit(0)
        with pytest.raises(OverflowError):
            cupy.cuda.alloc(-1)
        assert pool.malloc(1e3).mem.size == 1024
        with pytest.raises(TypeError):
            pool.malloc("1000")
        pool.free_all_blocks()
        assert pool.total_bytes() == 0
    assert shared.malloc(size=1000).mem.pool() is shared
    with pytest.raises(TypeError, match="one argument, size"):
        shared.malloc(bytes=1000)
    assert cupy.cuda.alloc(1).mem.identity == "Memory"
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"total capacity of 2\.00 GiB"):
        cupy.cuda.alloc(4 * GiB)


@on_each(*RELEASES)
def test_memory_hooks_hear_what_they_do_from_cupys_own_pool(release):
    cupy, native, shared = start()

    class Listener(cupy.cuda.MemoryHook):
        name = "listener"

        def __init__(self):
            self.heard, numbers = [], {0: 0}

            def hear(event, arguments):
                for key in sorted(arguments.keys() & {"mem_ptr"}):
                    arguments[key] = numbers.setdefault(arguments[key], len(numbers))
                if memory_id := arguments.pop("pmem_id", None):
                    self.memory_id = memory_id
                self.heard.append((event, arguments, bool(memory_id)))

            for event in filter(lambda name: name.endswith("process"), dir(self)):
                setattr(self, event, lambda event=event, **arguments: hear(event, arguments))

    def listen(pool):
        with Listener() as listener:
            for size in (1000, 1000):
                pointer = pool.malloc(size)
                assert listener.memory_id == id(pointer.mem)
                del pointer
            pool.malloc(0)
            pool.malloc(1000).mem.free()
        pool.malloc(1000)
        return listener.heard

    assert listen(shared) == listen(native)
    with Listener() as listener, pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        shared.malloc(4 * GiB)
    sizes = {"device_id": 0, "size": 4 * GiB, "mem_size": 4 * GiB, "mem_ptr": 0}
    assert listener.heard[-1] == ("malloc_postprocess", sizes, False)

    for event in ("malloc_preprocess", "malloc_postprocess", "free_preprocess", "free_postprocess"):
        with Listener() as listener, pytest.raises(ZeroDivisionError):
            setattr(listener, event, lambda **_: 1 / 0)
            shared.malloc(1000).mem.free()
        assert shared.used_bytes() == 0


@on_each(*RELEASES)
def test_an_array_neither_needs_its_stream_nor_keeps_it(release):
    cupy, _, pool = start()
    warnings.simplefilter("ignore", DeprecationWarning)
    wrappers = [cupy.cuda.ExternalStream]
    if hasattr(cupy.cuda.Stream, "from_external"):
        wrappers.append(
            lambda handle: cupy.cuda.Stream.from_external(
                types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            )
        )
    for wrap in wrappers:
        with wrap(handle := new_stream()):
            arrays = [cupy.empty(size, "uint8") for size in (1, 64 * MiB) * 2]
            destroy_stream(handle)
            del arrays[:2]  # while the dead stream is still the current one
        arrays.clear()
        assert pool.used_bytes() == 0

    with cupy.cuda.Stream() as stream:
        stream.workspace = cupy.empty(MiB, "uint8")
    del stream
    gc.collect()
    assert pool.used_bytes() == 0


@on_each(*RELEASES)
def test_an_array_dropped_in_a_capture_stays_with_the_graph(release):
    cupy, _, _ = start()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        handle, graph = ctypes.c_void_p(stream.ptr), ctypes.c_void_p()
        array = cupy.empty(1000, "uint8")
        address = array.data.ptr
        driver("cuStreamBeginCapture_v2", handle, 2)
        driver("cuMemsetD32Async", ctypes.c_uint64(address), 7, ctypes.c_size_t(1), handle)
        del array
        driver("cuStreamEndCapture", handle, ctypes.byref(graph))
        assert cupy.empty(1000, "uint8").data.ptr != address


@on_each(*RELEASES)
def test_an_input_of_a_capture_that_allocates_nothing_keeps_to_its_stream(release):
    cupy, _, _ = start()

    def another_stream_gets_it(*, captured):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.empty(64 * MiB, "uint8")
            address = array.data.ptr
            if captured:
                stream.begin_capture()
                _graph = stream.end_capture()
            del array
        driver("cuCtxSynchronize")
        with cupy.cuda.Stream(non_blocking=True):
            return cupy.empty(64 * MiB, "uint8").data.ptr == address

    assert another_stream_gets_it(captured=False)
    assert not another_stream_gets_it(captured=True)


@on_each(*RELEASES, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
def test_stream_0_is_each_threads_own_when_cupy_says_so(release):
    cupy, _, _ = start()
    addresses = []

    def allocate():
        with cupy.cuda.Stream.null:
            pointer = cupy.cuda.alloc(1000)
            driver("cuMemsetD8Async", ctypes.c_void_p(pointer.ptr), 0, 8, ctypes.c_void_p(2))
            addresses.append(pointer.ptr)

    allocate()
    (other := threading.Thread(target=allocate)).start()
    other.join()
    allocate()
    assert addresses[0] == addresses[2] != addresses[1]


def copy_between_gpus_in_every_way():
    cupy, _, _ = start()

    def read(array):
        words = (ctypes.c_uint32 * array.size)()
        driver("cuMemcpyDtoH_v2", words, ctypes.c_void_p(array.data.ptr), ctypes.sizeof(words))
        return list(words)

    source = cupy.empty(2, "uint32")
    driver("cuMemcpyHtoD_v2", ctypes.c_void_p(source.data.ptr), (ctypes.c_uint32 * 2)(7, 8), 8)
    for device in (0, 1):
        with cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True) as stream:
            whole = cupy.empty(6, "uint32")
            whole[:2].data.copy_from_device(source.data, 8)
            driver("cuCtxSynchronize")
            whole[2:4].data.copy_from_device_async(source.data, 8)
            whole[4:].data.copy_from_async(source.data, 8)
            stream.synchronize()
            assert read(whole) == [7, 8] * 3
    with cupy.cuda.Device(1):
        assert read(source.copy()) == read(cupy.asarray(source)) == [7, 8]
    calls = ctypes.CDLL("libcuda.so.1").fake_cuda_calls
    return calls(b"cuMemcpyPeerAsync")


@on_each(*RELEASES, FAKE_CUDA_DEVICES="2", FAKE_CUDA_PEERS="0")
def test_copies_work_without_peer_access(release):
    assert copy_between_gpus_in_every_way() == 5


@on_each("", FAKE_CUDA_DEVICES="2", FAKE_CUDA_PEERS="0", UNIPOOL_POOL="mapped")
def test_copies_of_mapped_pages_work_without_peer_access(release):
    assert copy_between_gpus_in_every_way() == 5


@on_each("", FAKE_CUDA_DEVICES="2")
def test_copies_stay_cupys_own_with_peer_access(release):
    assert copy_between_gpus_in_every_way() == 0


@on_each("", FAKE_CUDA_DEVICES="2", FAKE_CUDA_PEER_WRITES="0")
def test_a_driver_that_loses_writes_gets_no_array_on_a_second_gpu(release):
    cupy, _, _ = start()
    cupy.empty(1)
    with cupy.cuda.Device(1), pytest.raises(unipool.Error, match="UNIPOOL_POOL=mapped"):
        cupy.empty(1)


@on_each("")
def test_the_pool_stops_answering_once_cudf_has_moved_cupy_to_rmm(release):
    cupy, native, pool = start()
    kept = cupy.empty(1024, "uint8")
    assert pool.total_bytes() > kept.nbytes
    sys.modules["rmm.allocators.cupy"] = types.SimpleNamespace(rmm_cupy_allocator=native.malloc)
    cupy.cuda.set_allocator(sys.modules["rmm.allocators.cupy"].rmm_cupy_allocator)
    assert (pool.total_bytes(), pool.free_bytes(), pool.n_free_blocks()) == (kept.nbytes, 0, 0)
    cupy._default_memory_pool = cupy.cuda.MemoryPool()  # as if install() came after cuDF
    frameworks.adapter("cupy").attach()
    assert cupy.cuda.get_allocator() == native.malloc


@on_each("")
def test_a_cupy_that_does_not_fit_keeps_its_own_pool(release):
    cupy = import_cupy()
    exports = cupy.cuda.stream.__pyx_capi__
    exports["get_current_stream"] = exports["get_current_stream_ptr"]
    with pytest.warns(unipool.SharingWarning, match="cupy is not in the shared pool") as caught:
        unipool.install()
        unipool.install()
    assert len(caught) == 1
    assert cupy.empty(1).data.mem.size == cupy.get_default_memory_pool().used_bytes() == 512


@on_each("thinc-*")
def test_thincs_switch_to_pytorch_leaves_cupy_on_the_pool(release):
    cupy, _, pool = start()
    cupy.cublas = sys.modules["cupy.cublas"] = types.ModuleType("cublas")  # it needs cuBLAS
    from thinc import backends

    assert not frameworks.problems
    backends.assert_pytorch_installed = lambda: None
    backends.get_torch_default_device = lambda: types.SimpleNamespace(type="cuda")
    backends.set_gpu_allocator("pytorch")
    assert cupy.cuda.get_allocator().__self__ is pool
