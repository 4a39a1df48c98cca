"""The receiver's side: maps what a handle names. It installs nothing and starts no pool."""

import contextlib
import ctypes
import os
import select
import socket
import threading
from collections.abc import Callable

from .. import _core
from .protocol import DESCRIPTOR, MESSAGE, YES, Export, Handle, Request, socket_address
from .sender import is_ours

_library = _core.library


class _Pool:
    """A sender's pool, open here. Its memory stays on the device for as long as this lives."""

    def __init__(self, export: Export, descriptor: int) -> None:
        pool, device = ctypes.c_void_p(), ctypes.c_int()
        self._close = None
        _core.check(
            _library.unipool_adapter_open_pool(
                ctypes.byref(pool), ctypes.byref(device), ctypes.byref(export), descriptor
            )
        )
        self.cuda_pool, self.device = pool, device.value
        self._close = _library.unipool_adapter_close_pool

    def __del__(self) -> None:
        if self._close:
            self._close(self.cuda_pool)


def _connect(handle: Handle) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    try:
        connection.connect(socket_address(handle.sender))
        connection.sendall(bytes(handle.secret), socket.MSG_NOSIGNAL)
    except OSError:
        connection.close()
        raise
    return connection


class _Sender:
    """The connection to one sender, which lasts until either process ends."""

    def __init__(self, handle: Handle) -> None:
        self._pools: dict[int, _Pool] = {}
        self._asking = threading.RLock()
        try:
            self.socket = _connect(handle)
        except BrokenPipeError:  # this thread stalled before it gave the secret, and was dropped
            self.socket = _connect(handle)

    def tell(self, request: Request, number: int) -> None:
        self.socket.sendall(MESSAGE.pack(request, number), socket.MSG_NOSIGNAL)

    def _ask(self, request: Request, number: int) -> list[int] | None:
        """The descriptors in the answer, or None for a refusal."""
        with self._asking:
            self.tell(request, number)
            # socket.recv_fds() would drop the flag, and a child could inherit the pool.
            answer, rights, _, _ = self.socket.recvmsg(
                1, socket.CMSG_LEN(DESCRIPTOR.size), socket.MSG_CMSG_CLOEXEC
            )
        if not answer:
            raise ConnectionResetError
        descriptors = [DESCRIPTOR.unpack(packed)[0] for _, _, packed in rights if packed]
        return descriptors if answer == YES else None

    def pool(self, export: Export) -> _Pool:
        with self._asking:
            if not (pool := self._pools.get(export.device)):
                if not (descriptors := self._ask(Request.POOL, export.device)):
                    raise _core.Error("the sender's pool did not arrive; check `ulimit -n`")
                try:
                    pool = self._pools[export.device] = _Pool(export, descriptors[0])
                finally:
                    os.close(descriptors[0])
            return pool

    def borrow(self, array_number: int) -> None:
        if self._ask(Request.BORROW, array_number) is None:
            raise _core.Error("this array has been received already; pickle it for each receiver")

    def await_end(self, name: bytes) -> None:
        poll = select.poll()
        poll.register(self.socket, select.POLLRDHUP)
        poll.poll()
        _senders.pop(name, None)
        with self._asking:
            self._pools.clear()
            self.socket.close()


_senders: dict[bytes, _Sender] = {}
_connecting = threading.Lock()


def _close_in_child() -> None:
    """A sender learns of our end from the socket, so a child must not keep it open."""
    while _senders:
        _senders.popitem()[1].socket.close()


os.register_at_fork(after_in_child=_close_in_child)


def _sender_of(handle: Handle) -> _Sender:
    with _connecting:
        if not (sender := _senders.get(handle.sender)):
            sender = _senders[handle.sender] = _Sender(handle)
            threading.Thread(
                target=sender.await_end, args=(handle.sender,), name="unipool", daemon=True
            ).start()
        return sender


class Mapping:
    """Another process's memory, which stays mapped until this dies. Then `on_close` is called."""

    def __init__(self, sent: bytes, offset: int, array_number: int | None = None) -> None:
        self.on_close: Callable[[], object] | None = None
        # At exit, a module's names may be gone before the last array is.
        self._pid, self._getpid = os.getpid(), os.getpid
        self._close: Callable[[], int] | None = None
        handle = Handle.from_buffer_copy(sent)
        try:
            if array_number is not None:
                self._borrow(_sender_of(handle), array_number)
            self.address = self._open(handle) + offset
        except OSError as error:
            raise _core.Error(
                "the process that sent this GPU memory cannot be reached; it must outlive the "
                "receiving, and share the receiver's network namespace"
            ) from error

    def _borrow(self, sender: _Sender, array_number: int) -> None:
        sender.borrow(array_number)
        sender_may_be_gone, message = contextlib.suppress(OSError), (Request.RELEASE, array_number)

        def release() -> None:
            with sender_may_be_gone:
                sender.tell(*message)

        self.on_close = release

    def _open(self, handle: Handle) -> int:
        # The driver does not let a process import its own memory.
        self.is_own = is_ours(handle)
        if self.is_own:
            device = self.device = handle.export.device
            await_device = _library.unipool_adapter_await_device
            self._close = lambda: await_device(device)
            return int(handle.export.segment)
        pool = _sender_of(handle).pool(handle.export)
        export, segment = ctypes.pointer(handle.export), ctypes.c_void_p()
        _core.check(
            _library.unipool_adapter_open_segment(pool.cuda_pool, export, ctypes.byref(segment))
        )
        close_segment = _library.unipool_adapter_close_segment
        self._close = lambda: close_segment(pool.cuda_pool, export)
        self.device = pool.device
        return segment.value or 0

    def __del__(self) -> None:
        # If closing fails, GPU work may still use the memory, so the sender is not told.
        if self._getpid() != self._pid or (self._close and self._close()):
            return
        if self.on_close:
            self.on_close()
