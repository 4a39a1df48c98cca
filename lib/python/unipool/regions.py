"""unipool.region, sleep and wake: memory that can leave the device, and return to its addresses."""

import ctypes
import functools
import sys
from typing import Any

from . import _core, _frames, _imports
from .profiler.tags import tag


class region(tag):
    """Puts the device memory that is allocated inside a `with` block, or a decorated function, in
    a region that can sleep. It is a tag as well. The innermost counts, and None is no region."""

    def __init__(self, name: str | None) -> None:
        self.name, self._encoded = name or "", _encode(name) or b""

    def _label(self, outer: _frames.Label | None) -> _frames.Label:
        number = ctypes.c_int()
        if self._encoded:
            _core.check(
                _core.library.unipool_adapter_get_region(ctypes.byref(number), self._encoded)
            )
            _keep_plans_outside()
        return _frames.label(self._encoded, outer, number.value)


def _encode(name: str | None) -> bytes | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f'a region needs a name, as in region("weights"), not {name!r}')
    if not name or "\0" in name:
        raise ValueError(f"a region's name cannot be empty or contain a NUL character: {name!r}")
    return name.encode(errors="backslashreplace")


class _MadeOutside(type):
    """Stands in for a compiled class, and makes its instances outside any region."""

    original: type

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        with region(None):
            return cls.original(*arguments, **keywords)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)


@functools.cache
def _keep_plans_outside() -> None:
    """CuPy caches each cuFFT plan with its workspace, for any later transform of that shape."""

    def stand_in() -> None:
        cufft = sys.modules["cupy.cuda.cufft"]
        for name in ("Plan1d", "PlanNd"):
            setattr(cufft, name, _MadeOutside(name, (), {"original": getattr(cufft, name)}))

    _imports.when_imported("cupy.cuda.cufft", stand_in)


def _is_capturing() -> bool:
    """The core knows only of captures that it has allocated for."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    has_context = cupy and _core.library.unipool_adapter_context_exists()
    return bool(cupy and has_context and cupy.cuda.get_current_stream().is_capturing())


def _change(function: Any, name: str | None, *arguments: bool) -> int:
    moved = ctypes.c_uint64()
    _core.check_allocation(function(_encode(name), *arguments, ctypes.byref(moved)))
    return moved.value


def sleep(name: str | None = None, *, keep: bool = True) -> int:
    """Waits for the GPU, and gives the memory of a region, or of all, back to the device.

    With `keep` the contents go to pinned host memory, and otherwise they are lost. Returns the
    bytes that have left the device. Nothing may touch the region's arrays until wake().
    """
    if _is_capturing():
        raise _core.Error("a region cannot sleep while a graph is being captured")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.ipc_collect()  # a sent tensor that both sides have dropped is live until then
    return _change(_core.library.unipool_sleep, name, bool(keep))


def wake(name: str | None = None) -> int:
    """Brings a region, or all, back at the same addresses, and returns the bytes that this took.

    A region that does not fit raises MemoryError, and stays asleep.
    """
    return _change(_core.library.unipool_wake, name)
