"""The receiver's side: maps what a handle names. It installs nothing and starts no pool."""

import contextlib
import ctypes
import functools
import os
import select
import socket
import threading
from collections.abc import Callable

from .. import _core
from .drops import after_queued_work
from .protocol import DESCRIPTOR, MESSAGE, YES, Export, Handle, Request, socket_address
from .sender import is_ours

_library = _core.library


class _Pool:
    """A sender's pool, or the channel for its mapped pages, open on one of our devices."""

    def __init__(self, export: Export, descriptor: int, wanted: int) -> None:
        pool, device = ctypes.c_void_p(), ctypes.c_int(wanted)
        self._close = None
        _core.check(
            _library.unipool_adapter_open_pool(
                ctypes.byref(pool), ctypes.byref(device), ctypes.byref(export), descriptor
            )
        )
        self.opened, self.device = pool, device.value
        self._close = _library.unipool_adapter_close_pool

    def __del__(self) -> None:
        if self._close:
            self._close(self.opened)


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
        self._pools: dict[tuple[int, int | None], _Pool] = {}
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

    def pool(self, export: Export, device: int) -> _Pool:
        key = export.device, device if export.pages else None
        request = Request.PAGES if export.pages else Request.POOL
        with self._asking:
            if not (pool := self._pools.get(key)):
                if not (descriptors := self._ask(request, export.device)):
                    raise _core.Error("the sender's pool did not arrive; check `ulimit -n`")
                try:
                    pool = self._pools[key] = _Pool(export, descriptors[0], device)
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
    """Another process's memory. It is unmapped once this has died and the work that was queued by
    then has finished. Then `on_close` is called."""

    def __init__(
        self, sent: bytes, offset: int, array_number: int | None = None, device: int = -1
    ) -> None:
        self.on_drop: Callable[[], object] | None = None
        self.on_close: Callable[[], object] | None = None
        # At exit, a module's names may be gone before the last array is.
        self._pid, self._getpid, self._defer = os.getpid(), os.getpid, after_queued_work
        self._close: Callable[[], int] | None = None
        if not sent.startswith(Handle.MARK):
            raise _core.Error("this GPU memory was sent by another release of unipool")
        handle = Handle.from_buffer_copy(sent)
        try:
            if array_number is not None:
                self._borrow(_sender_of(handle), array_number)
            self.address = self._open(handle, device) + offset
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

    def _open(self, handle: Handle, device: int) -> int:
        # The driver does not let a process import its own pool.
        self.is_own = is_ours(handle)
        if self.is_own:
            self.device = int(handle.export.device)
            self._close = lambda: 0
            return int(handle.export.segment)
        pool = _sender_of(handle).pool(handle.export, device)
        export, segment = ctypes.pointer(handle.export), ctypes.c_void_p()
        _core.check(
            _library.unipool_adapter_open_segment(pool.opened, export, ctypes.byref(segment))
        )
        self.device = pool.device
        self._close = functools.partial(_library.unipool_adapter_close_segment, pool.opened, export)
        return segment.value or 0

    def __del__(self) -> None:
        if self._getpid() != self._pid:
            return
        close, on_close = self._close, self.on_close

        def finish() -> None:
            if not (close and close()) and on_close:
                on_close()

        if not close:
            return finish()
        if self.on_drop:
            self.on_drop()
        self._defer(self.device, finish)
