"""One CUDA memory pool per device, shared by every framework in the process."""

from __future__ import annotations

import os

from . import _core
from ._core import Error, SharingWarning, __version__

TYPE_CHECKING = False  # importing typing would double the time that this package takes to load
if TYPE_CHECKING:
    from ._stats import Stats

__all__ = [
    "Error",
    "SharingWarning",
    "Stats",
    "__version__",
    "install",
    "library_path",
    "onnxruntime_options",
    "pool_handle",
    "reset_peaks",
    "stats",
    "trim",
]


def install(**options: str | float | bool | os.PathLike[str] | list[str] | None) -> None:
    """Puts each framework on the shared pool, now or when it is imported.

    Each keyword overrides the UNIPOOL_* variable of the same name; None leaves it alone. A bad
    option raises ValueError and changes nothing. Imports no framework, does not start CUDA, and
    may be called again.
    """
    from . import _options, frameworks

    _options.apply(options)
    frameworks.attach_all()


def stats(device: int = 0) -> Stats:
    """The pool's totals on `device`, and the bytes that each framework holds."""
    from . import _stats

    return _stats.read(device)


def reset_peaks(device: int = 0) -> None:
    """Sets the peaks in stats() to their current values, except JAX's and TensorFlow's own."""
    _core.check(_core.library.unipool_reset_peaks(_core.ordinal(device)))


def trim(device: int | None = None) -> None:
    """Gives idle memory back to `device`, or to every device in use."""
    _core.check(_core.library.unipool_trim(-1 if device is None else _core.ordinal(device)))


def pool_handle(device: int = 0) -> int:
    """The shared pool's cudaMemPool_t."""
    return _core.pool_handle(device)


def library_path() -> str:
    """The libunipool.so that this process uses, for libraries that load allocator hooks by path."""
    return _core.path()


def onnxruntime_options() -> dict[str, str]:
    """Provider options that put ONNX Runtime's CUDAExecutionProvider on the shared pool."""
    return {
        "gpu_external_alloc": str(_core.address_of("unipool_onnxruntime_alloc")),
        "gpu_external_free": str(_core.address_of("unipool_onnxruntime_free")),
        "gpu_external_empty_cache": str(_core.address_of("unipool_empty_cache")),
    }


def __getattr__(name: str) -> object:
    if name == "Stats":
        from ._stats import Stats

        return Stats
    raise AttributeError(f"module 'unipool' has no attribute {name!r}")
