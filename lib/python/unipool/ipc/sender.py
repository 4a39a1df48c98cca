"""The sender's side: exports memory, and serves descriptors to those with a handle."""

import contextlib
import ctypes
import functools
import itertools
import os
import secrets
import selectors
import socket
import threading
import time
from typing import cast

from .. import _core
from .protocol import (
    DESCRIPTOR,
    MESSAGE,
    NO,
    SECRET_SIZE,
    YES,
    Export,
    Handle,
    Request,
    socket_address,
)

_PAUSE_WHILE_OUT_OF_DESCRIPTORS = 0.1  # seconds; the receiver waits meanwhile
_SECONDS_FOR_THE_SECRET = 3.0
_MOST_SILENT = 64  # so that they cannot use up the program's descriptors


class NotOurs(_core.Error):
    """The memory is not in the pool, or is plain memory."""


class NotExportable(_core.Error):
    """The memory is unipool's, and of a kind that cannot be exported."""


def _give(connection: socket.socket, descriptor: int) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, DESCRIPTOR.pack(descriptor)
    connection.sendmsg([YES], [rights], socket.MSG_NOSIGNAL)


def _serve_pages() -> int | None:
    channel = ctypes.c_int()
    failed = _core.library.unipool_adapter_serve_pages(ctypes.byref(channel))
    return None if failed else channel.value


class _Server:
    def __init__(self) -> None:
        self.name = f"unipool-{secrets.token_hex(16)}".encode()
        self.secret = secrets.token_bytes(SECRET_SIZE)
        self.descriptors: dict[int, int] = {}
        self.unclaimed: dict[int, object] = {}
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)
        listener.bind(socket_address(self.name))
        listener.listen(socket.SOMAXCONN)
        self._sockets = selectors.PollSelector()
        self._sockets.register(listener, selectors.EVENT_READ)
        # The deadline of each connection that has yet to give the secret, oldest first.
        self._silent: dict[socket.socket, float] = {}
        # The arrays that each of the others has borrowed.
        self._borrowed: dict[socket.socket, dict[int, object]] = {}
        os.register_at_fork(after_in_child=self._close_in_child)
        threading.Thread(target=self._serve, args=(listener,), name="unipool", daemon=True).start()

    def _close_in_child(self) -> None:
        """Receivers learn of our end from the sockets, so a child must not keep them open."""
        for key in self._sockets.get_map().values():
            cast(socket.socket, key.fileobj).close()

    def _serve(self, listener: socket.socket) -> None:
        """One thread serves all. Some Pythons start none while they wait for children at exit."""
        while True:
            # Read before the poll, so that a stall of this thread is not held against a client.
            now = time.monotonic()
            deadline = next(iter(self._silent.values()), None)
            for key, _ in self._sockets.select(None if deadline is None else deadline - now):
                ready = cast(socket.socket, key.fileobj)
                if ready is listener:
                    self._accept(listener)
                elif not self._receive(ready):
                    self._drop(ready)
            for connection, deadline in list(self._silent.items()):
                if deadline <= now or len(self._silent) > _MOST_SILENT:
                    self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._sockets.unregister(connection)
        connection.close()
        self._silent.pop(connection, None)
        self._borrowed.pop(connection, None)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:
            return time.sleep(_PAUSE_WHILE_OUT_OF_DESCRIPTORS)
        connection.setblocking(False)  # a client that reads no answers is dropped, not waited for
        self._silent[connection] = time.monotonic() + _SECONDS_FOR_THE_SECRET
        self._sockets.register(connection, selectors.EVENT_READ)

    def _receive(self, connection: socket.socket) -> bool:
        """False once the connection is over. Messages are small, and so arrive whole."""
        with contextlib.suppress(OSError):
            if self._silent.pop(connection, None) is not None:
                self._borrowed[connection] = {}
                return secrets.compare_digest(connection.recv(SECRET_SIZE), self.secret)
            if len(message := connection.recv(MESSAGE.size)) == MESSAGE.size:
                self._answer(connection, *MESSAGE.unpack(message))
                return True
        return False

    def _answer(self, connection: socket.socket, request: int, number: int) -> None:
        borrowed = self._borrowed[connection]
        if request == Request.RELEASE:
            borrowed.pop(number, None)
        elif request == Request.POOL and number in self.descriptors:
            _give(connection, self.descriptors[number])
        elif request == Request.PAGES and (channel := _serve_pages()) is not None:
            try:
                _give(connection, channel)
            finally:
                os.close(channel)
        elif request == Request.BORROW and number in self.unclaimed:
            borrowed[number] = self.unclaimed.pop(number)
            connection.send(YES, socket.MSG_NOSIGNAL)
        else:
            connection.send(NO, socket.MSG_NOSIGNAL)


_start_server = functools.cache(_Server)
_starting = threading.Lock()
_array_numbers = itertools.count()


def _server() -> _Server:
    with _starting:
        return _start_server()


def export(address: int) -> tuple[bytes, int]:
    """A handle for the segment or pages that `address` lies in, and its offset there."""
    exported, descriptor = Export(), ctypes.c_int()
    status = _core.library.unipool_adapter_export(
        ctypes.c_void_p(address), ctypes.byref(exported), ctypes.byref(descriptor)
    )
    if status in (_core.INVALID_POINTER, _core.UNSUPPORTED):
        kind = NotOurs if status == _core.INVALID_POINTER else NotExportable
        raise kind(_core.last_error())
    _core.check(status)
    server = _server()
    if not exported.pages:
        server.descriptors[exported.device] = descriptor.value
    handle = Handle(Handle.MARK, server.name, tuple(server.secret), exported)
    return bytes(handle), address - exported.segment


def keep_alive(array: object) -> int:
    """Keeps `array` until a receiver has borrowed it by this number, and released it or ended."""
    number = next(_array_numbers)
    _server().unclaimed[number] = array
    return number


def is_ours(handle: Handle) -> bool:
    return bool(_start_server.cache_info().currsize) and handle.sender == _server().name


def device_of(handle: bytes) -> int:
    return int(Handle.from_buffer_copy(handle).export.device)
