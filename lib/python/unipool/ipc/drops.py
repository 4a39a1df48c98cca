"""Finishes with received memory behind the work that may still use it, so that no drop waits."""

import collections
import ctypes
import os
import sys
import threading
from collections.abc import Callable

from .. import _core


class _Drops:
    """It holds all that it needs, since at exit a module's names may be gone."""

    def __init__(self) -> None:
        self._is_idle = _core.library.unipool_adapter_is_idle
        self._is_idle.restype = ctypes.c_bool
        self._await_device = _core.library.unipool_adapter_await_device
        self._is_finalizing = sys.is_finalizing
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._waiting: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        # Nobody waits for it, since the garbage collector can drop an array under any lock.
        self._draining = threading.Lock()

    def add(self, device: int, finish: Callable[[], None]) -> None:
        if not self._draining.locked() and self._is_idle(device):
            return finish()
        self._waiting.append((device, finish))
        if not self._draining.acquire(blocking=False):
            return
        if self._is_finalizing() or not self._start_thread():
            self._drain()

    def catch_up(self, *_: object) -> None:
        """After a synchronization, the program expects the sender to know of its earlier drops."""
        # The collector may have brought the draining thread itself here.
        if self._draining.acquire(timeout=1):
            self._drain()

    def _start_thread(self) -> bool:
        """It is no daemon, so that a receiver that ends still tells the sender."""
        try:
            threading.Thread(target=self._drain, name="unipool", daemon=False).start()
        except RuntimeError:  # some Pythons start none at exit
            return False
        return True

    def _drain(self) -> None:
        while True:
            try:
                batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
                devices = {device for device, _ in batch}
                # After a failed wait, work may still use the memory, so the sender is not told.
                finished = {device for device in devices if not self._await_device(device)}
                for device, finish in batch:
                    if device in finished:
                        finish()
            finally:
                self._draining.release()
            if not (self._waiting and self._draining.acquire(blocking=False)):
                return


_drops = _Drops()
after_queued_work, catch_up = _drops.add, _drops.catch_up
