"""CuPy and Numba arrays in a second process, on the fake driver, whose memory the host can read."""

import ctypes
import os
import pickle
import select
import site
import socket
import subprocess
import sys
import threading
import time

import pytest
from cupy_on_fake_driver import import_cupy
from helpers import FAKE_DRIVER, ROOT, MiB
from versions import on_each

import unipool
from unipool import _core, shareable
from unipool.ipc import protocol, receiver, sender

isolated = pytest.mark.isolated(**FAKE_DRIVER)

# Describes each array that it is sent, and writes to its first byte. An empty line drops it.
RECEIVER = """
import ctypes, pickle, site, sys
from cupy_on_fake_driver import import_cupy
import_cupy() if sys.argv[1] == "cupy" else site.addsitedir(sys.argv[1])
for line in sys.stdin:
    array = pickle.loads(bytes.fromhex(line)) if line.strip() else None
    if array is not None:
        ctypes.memset(array.__cuda_array_interface__["data"][0], 7, 1)
        print(type(array).__name__, array.shape, array.strides, array.dtype, end="")
    print(flush=True)
"""
SENDER = """
import pickle, sys, unipool
from unipool import _core
from unipool.ipc import sender
unipool.install()
print(pickle.dumps(sender.export(_core.allocate(1 << 20, 0, None))).hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _one_device_for_all_processes(monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_CUDA_GPU", str(tmp_path / "device"))


def start(source, *arguments):
    path = f"{ROOT / 'tests'}:{os.environ.get('PYTHONPATH', '')}"
    return subprocess.Popen(
        [sys.executable, "-c", source, *arguments],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def tell(process, pickled=b""):
    print(pickled.hex(), file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def own_handle():
    unipool.install()
    return protocol.Handle.from_buffer_copy(sender.export(_core.allocate(MiB, 0, None))[0])


def connect(handle):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(protocol.socket_address(handle.sender))
    connection.settimeout(30)
    return connection


def is_served(client):
    return client._ask(protocol.Request.POOL, 0) is not None


def check_sending(other, framework, make, described):
    def held():
        return unipool.stats().frameworks[framework]

    for let_go in (tell, subprocess.Popen.kill):
        view = make()[2:, 1:]
        first_byte = ctypes.c_uint8.from_address(view.__cuda_array_interface__["data"][0])
        first_byte.value = 0
        pickled = pickle.dumps(shareable(view))
        del view
        assert tell(other, pickled) == f"{described} (510, 511) (2048, 4) float32"
        assert (first_byte.value, held()) == (7, MiB)
        with pytest.raises(unipool.Error, match="received already"):
            pickle.loads(pickled)
        let_go(other)
        assert eventually(lambda: held() == 0)


@isolated
@pytest.mark.parametrize("pool", ["auto", "mapped"])
def test_a_cupy_view_is_shared_and_lives_until_its_receiver_drops_it_or_dies(pool):
    pytest.importorskip("cupy_backends")
    with start(RECEIVER, "cupy") as other:
        cupy = import_cupy()
        unipool.install(pool=pool)
        check_sending(other, "cupy", lambda: cupy.empty((512, 512), "float32"), "ndarray")
    array = cupy.empty(9, "int8")[::-2]
    here = pickle.loads(pickle.dumps(shareable(array)))
    assert (here.data.ptr, here.strides) == (array.data.ptr, array.strides)


@isolated
def test_an_array_in_a_region_is_shared_after_a_wake_too():
    pytest.importorskip("cupy_backends")
    with start(RECEIVER, "cupy") as other:
        cupy = import_cupy()
        unipool.install()

        @unipool.region("weights")
        def make():
            _core.allocate(52 * MiB, 0, None)  # so that the array lies far into its page
            array = cupy.empty((512, 512), "float32")
            assert unipool.sleep() == unipool.wake() > 0
            return array

        check_sending(other, "cupy", make, "ndarray")


@on_each("numba-*")
def test_a_numba_view_is_shared_and_lives_until_its_receiver_drops_it_or_dies(release):
    with start(RECEIVER, release) as other:
        site.addsitedir(release)
        unipool.install()
        from numba import cuda

        check_sending(
            other, "numba", lambda: cuda.device_array((512, 512), "float32"), "DeviceNDArray"
        )


@on_each("numba-0*", UNIPOOL_POOL="default")
def test_where_the_pool_cannot_be_exported_a_copy_is_sent_with_one_warning(release):
    unipool.install()
    import numpy
    from numba import cuda

    array = cuda.to_device(numpy.arange(5))
    with pytest.warns(unipool.SharingWarning, match="sent as a copy") as caught:
        copies = pickle.loads(pickle.dumps([shareable(array), shareable(array)]))
    assert len(caught) == 1
    assert copies[1].copy_to_host().tolist() == [0, 1, 2, 3, 4]


@isolated
def test_a_receiver_that_cannot_see_the_gpu_is_told(monkeypatch):
    with start(SENDER) as other:
        sent = pickle.loads(bytes.fromhex(other.stdout.readline()))
        monkeypatch.setenv("FAKE_CUDA_FIRST_GPU", "1")
        with pytest.raises(unipool.Error, match="CUDA_VISIBLE_DEVICES"):
            receiver.Mapping(*sent)


@on_each("numba-*", UNIPOOL_POOL="plain")
def test_numba_gives_its_own_handle_for_plain_memory(release):
    site.addsitedir(release)
    unipool.install()
    from numba import cuda

    first, second = cuda.device_array(512, "uint8"), cuda.device_array(512, "uint8")
    handles = [array.get_ipc_handle()._ipc_handle for array in (first, second)]
    addresses = [array.__cuda_array_interface__["data"][0] for array in (first, second)]
    assert handles[1].offset - handles[0].offset == addresses[1] - addresses[0]


@isolated
def test_pages_are_served_while_the_senders_interpreter_is_busy_and_not_after_its_end(monkeypatch):
    monkeypatch.setenv("UNIPOOL_POOL", "mapped")
    holds_the_gil = """sys.stdin.readline()
import ctypes, os
if not os.fork():  # a child that outlives the sender
    sys.stdin.read()
    os._exit(0)
print(flush=True)
ctypes.PyDLL(None).sleep(60)"""
    with start(SENDER.replace("sys.stdin.read()", holds_the_gil)) as other:
        sent = pickle.loads(bytes.fromhex(other.stdout.readline()))
        handle = protocol.Handle.from_buffer_copy(sent[0])
        pages = receiver._sender_of(handle).pool(handle.export, -1)
        tell(other)
        time.sleep(0.1)
        assert receiver.Mapping(*sent).address and other.poll() is None
        other.kill()
        other.wait()
        opened = ctypes.byref(handle.export), ctypes.byref(ctypes.c_void_p())
        with pytest.raises(unipool.Error, match="has ended"):
            _core.check(_core.library.unipool_adapter_open_segment(pages.opened, *opened))


def test_a_handle_of_another_release_is_refused_by_name():
    with pytest.raises(unipool.Error, match="another release"):
        receiver.Mapping(b"unipool1" + bytes(176), 0)


def test_anything_else_is_refused_by_name():
    with pytest.raises(TypeError, match=r"not builtins\.list"):
        shareable([1])


@isolated
def test_the_descriptor_goes_only_to_whoever_has_the_secret_even_at_exit(monkeypatch):
    handle = own_handle()
    monkeypatch.delattr(threading.Thread, "start")  # which fails at exit in Python 3.12.2

    def descriptors_for(secret):
        with connect(handle) as connection:
            connection.sendall(secret + protocol.MESSAGE.pack(protocol.Request.POOL, 0))
            try:
                return len(socket.recv_fds(connection, 1, 1)[1])
            except ConnectionResetError:
                return 0

    assert descriptors_for(bytes(protocol.SECRET_SIZE)) == 0
    assert descriptors_for(bytes(handle.secret)) == 1
    (received,) = receiver._Sender(handle)._ask(protocol.Request.POOL, 0)
    assert not os.get_inheritable(received)


@isolated
def test_a_silent_client_is_dropped_and_holds_nobody_up_but_an_idle_receiver_stays():
    handle = own_handle()
    idle, silent = receiver._Sender(handle), connect(handle)
    assert is_served(receiver._Sender(handle))
    assert not select.select([silent], [], [], 0)[0]
    assert silent.recv(1) == b""
    assert is_served(idle)


@isolated
def test_many_silent_clients_do_not_use_up_the_senders_descriptors(monkeypatch):
    monkeypatch.setattr(sender, "_SECONDS_FOR_THE_SECRET", 600)
    handle = own_handle()
    silent = [connect(handle) for _ in range(sender._MOST_SILENT + 20)]
    assert is_served(receiver._Sender(handle))
    assert {client.recv(1) for client in silent[:20]} == {b""}


@isolated
def test_a_client_that_reads_no_answers_holds_nobody_up():
    handle = own_handle()
    deaf = connect(handle)
    with pytest.raises(ConnectionError):
        deaf.sendall(bytes(handle.secret))
        while True:
            deaf.sendall(protocol.MESSAGE.pack(protocol.Request.BORROW, 9))
    assert is_served(receiver._Sender(handle))


@isolated
def test_a_receiver_that_stalls_before_its_secret_connects_again(monkeypatch):
    monkeypatch.setattr(sender, "_SECONDS_FOR_THE_SECRET", 1)
    handle = own_handle()

    def stall_once(connection, *arguments):
        monkeypatch.delattr(socket.socket, "sendall")
        assert connection.recv(1) == b""
        connection.sendall(*arguments)

    monkeypatch.setattr(socket.socket, "sendall", stall_once)
    assert is_served(receiver._Sender(handle))


@isolated
def test_a_dead_senders_pool_is_closed_with_its_last_mapping():
    calls = ctypes.CDLL("libcuda.so.1").fake_cuda_calls
    with start(SENDER) as other:
        sent = pickle.loads(bytes.fromhex(other.stdout.readline()))
        first, second = receiver.Mapping(*sent), receiver.Mapping(*sent)
        assert first.address == second.address
        del first
    assert eventually(lambda: not receiver._senders)
    ctypes.memset(second.address, 1, MiB)
    assert calls(b"cuMemPoolDestroy") == 0
    del second
    assert eventually(lambda: calls(b"cuMemPoolDestroy") == 1)
    assert calls(b"cuMemPoolCreate") == 0
    with pytest.raises(unipool.Error, match="cannot be reached"):
        receiver.Mapping(*sent)
