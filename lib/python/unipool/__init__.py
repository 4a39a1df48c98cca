"""One CUDA memory pool per device, shared by every framework in the process."""

from __future__ import annotations

import os

from . import _core
from ._core import Error, SharingWarning, __version__

TYPE_CHECKING = False  # importing typing would double the time that this package takes to load
if TYPE_CHECKING:
    from collections.abc import Callable

    from ._shortage import Registration
    from ._stats import Stats
    from .ipc.arrays import shareable
    from .profiler.holders import Holder, Holders
    from .profiler.tags import tag
    from .regions import region, sleep, wake

_LOADED_ON_USE = {
    "Holder": "profiler.holders",
    "Holders": "profiler.holders",
    "Stats": "_stats",
    "region": "regions",
    "shareable": "ipc.arrays",
    "sleep": "regions",
    "tag": "profiler.tags",
    "wake": "regions",
}

__all__ = [
    "Error",
    "Holder",
    "Holders",
    "SharingWarning",
    "Stats",
    "__version__",
    "holders",
    "install",
    "library_path",
    "on_shortage",
    "onnxruntime_options",
    "pool_handle",
    "region",
    "reset_peaks",
    "shareable",
    "sleep",
    "stats",
    "tag",
    "trim",
    "wake",
]


def install(**options: str | float | bool | os.PathLike[str] | list[str] | None) -> None:
    """Puts each framework on the shared pool, now or when it is imported.

    Each keyword overrides the UNIPOOL_* variable of the same name; None leaves it alone. A bad
    option raises ValueError and changes nothing. Imports no framework, does not start CUDA, and
    may be called again.
    """
    from . import _options, _prompt, frameworks

    _options.apply(options)
    frameworks.attach_all()
    if _options.get("report"):
        from .report import at_exit

        at_exit.start()
    _prompt.when_interactive(_watch_tracebacks)
    if _options.is_on("sites"):
        from .profiler import sites

        sites.start()
    if _options.is_on("profile"):
        from .profiler import profile

        profile.start()


def stats(device: int | str | None = None) -> Stats:
    """The pool's totals on `device`, or on the "host", and the bytes that each framework holds.

    None is the thread's current device, or if it has none, the one that the process uses.
    """
    from . import _devices, _stats

    return _stats.read(_devices.pool_number(device))


def holders(
    device: int | str | None = None, *, at: str = "now", by: str = "line", depth: int = 1
) -> Holders:
    """The live memory on `device`, or the current one, by framework, tag and line, largest first.

    Lines need the option `sites`. With `depth` 2 each line is split by its caller, and so on; with
    0 lines are left out. `holders() - before` is what has changed.

    With the option `profile`, `at` may be "peak", and `by` may be "module" or "kind".
    """
    from .profiler.holders import read
    from .profiler.models import survey_all

    if by != "line":
        survey_all()
    return read(device, at, by, depth)


def on_shortage(callback: Callable[[int, int], object]) -> Registration:
    """Calls `callback(device, size)` before a request spills or fails, and then tries it again.

    It runs on a thread of its own while the request waits. What it raises is printed and ignored.
    """
    from ._shortage import Registration

    return Registration(callback)


def reset_peaks(device: int | str | None = None) -> None:
    """Sets the peaks in stats() to their current values, except a framework's own count."""
    from . import _devices

    _core.check(_core.library.unipool_reset_peaks(_devices.pool_number(device)))


def trim(device: int | str | None = None) -> None:
    """Waits for the GPU, and releases the idle memory of `device`, the "host", or every pool."""
    _core.check(_core.library.unipool_trim(-1 if device is None else _core.pool_number(device)))


def pool_handle(device: int | None = None) -> int:
    """The shared pool's cudaMemPool_t on `device`, or on the current one."""
    from . import _devices

    return _core.pool_handle(_devices.current() if device is None else device)


def library_path() -> str:
    """The libunipool.so that this process uses, for libraries that load allocator hooks by path."""
    return _core.path()


def onnxruntime_options() -> dict[str, str]:
    """Provider options that put ONNX Runtime's CUDAExecutionProvider on the shared pool."""
    from .frameworks import onnxruntime

    return onnxruntime.options()


def _watch_tracebacks() -> None:
    from . import _last_traceback

    _last_traceback.watch()


def __getattr__(name: str) -> object:
    if name in _LOADED_ON_USE:
        import importlib

        found = getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
        return globals().setdefault(name, found)
    raise AttributeError(f"module 'unipool' has no attribute {name!r}")
