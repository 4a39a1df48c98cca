"""The callbacks of unipool.on_shortage(). The _frames extension calls them."""

import inspect
from collections.abc import Callable

from . import _devices, _frames

_registered: list[Callable[[int, int], object]] = []


class Registration:
    """Lasts until remove(), or to the end of a `with` block."""

    def __init__(self, callback: Callable[[int, int], object]) -> None:
        if not callable(callback):
            raise TypeError(f"on_shortage needs a function of (device, size), not {callback!r}")
        if inspect.iscoroutinefunction(callback):
            raise TypeError(f"on_shortage cannot await {callback!r}; give it a plain function")
        self._callback = callback
        _registered.append(self)
        _frames.watch_shortages(_registered)

    def remove(self) -> None:
        if self in _registered:
            _registered.remove(self)
            _frames.watch_shortages(_registered)

    def __call__(self, device: int, size: int) -> None:
        if self in _registered:  # an earlier callback may have just removed it
            with _devices.acting_for(device):
                self._callback(device, size)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<unipool.on_shortage({self._callback!r})>"
