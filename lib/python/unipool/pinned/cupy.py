"""CuPy's pinned arrays and staging buffers come from the host pool."""

import functools
from typing import Any

import cupy
import numpy
from cupy.cuda import pinned_memory, runtime
from cupy_backends.cuda import stream as backend_stream

from .. import _core, _cupy_pinned, pinned

_OUT_OF_MEMORY = 2


class SharedPinnedPool(cupy.cuda.PinnedMemoryPool):
    """Replaces CuPy's default pool of pinned memory."""

    def __init__(self) -> None:
        super().__init__()
        self._owner = _core.owner("cupy")
        self.malloc = _cupy_pinned.connect(
            self, self._owner, cupy.cuda.PinnedMemoryPointer, self._take
        )

    def _take(self, size: int) -> int:
        try:
            return pinned.allocate(size, self._owner, runtime.getDevice())
        except MemoryError as cause:
            error = runtime.CUDARuntimeError(_OUT_OF_MEMORY)
            error.args = (f"{error}. {cause}",)
        try:
            raise error
        finally:
            del error  # or its traceback would keep the caller's arrays alive in a cycle

    def n_free_blocks(self) -> int:
        """Blocks merge, so idle memory counts as one."""
        return int(_core.library.unipool_adapter_idle_bytes(_core.HOST) > 0)

    def free_all_blocks(self) -> None:
        super().free_all_blocks()  # frees finished staging buffers
        _core.check(_core.library.unipool_trim(_core.HOST))


def _note_copy(array: Any, on_host: Any, stream: Any) -> None:
    owner = on_host.base if isinstance(on_host.base, numpy.ndarray) else on_host
    if owner.base is None or not _core.library.unipool_adapter_host_in_use():
        return
    with array.device:
        handle = (cupy.cuda.get_current_stream() if stream is None else stream).ptr
    address = on_host.__array_interface__["data"][0]
    pinned.note_copy(address, handle or backend_stream.get_default_stream_ptr(), array.device.id)


def _watch_copies() -> None:
    """CuPy keeps a staging buffer until its copy has ended, but not the arrays of these two."""
    plain_set, plain_get = cupy.ndarray.set, cupy.ndarray.get

    @functools.wraps(plain_set)
    def set_(self: Any, arr: Any, stream: Any = None) -> None:
        plain_set(self, arr, stream)
        _note_copy(self, arr, stream)

    @functools.wraps(plain_get)
    def get(
        self: Any, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> Any:
        result = plain_get(self, stream, order, out, blocking)
        if not blocking:
            _note_copy(self, result, stream)
        return result

    cupy.ndarray.set, cupy.ndarray.get = set_, get


def attach() -> None:
    """A program that has chosen an allocator of its own keeps it."""
    old = cupy.get_default_pinned_memory_pool()
    current = getattr(pinned_memory, "get_pinned_memory_allocator", lambda: old.malloc)()
    if isinstance(old, SharedPinnedPool) or current != old.malloc or not pinned.is_on():
        return
    cupy._default_pinned_memory_pool = pool = SharedPinnedPool()
    cupy.cuda.set_pinned_memory_allocator(pool.malloc)
    _watch_copies()
    old.free_all_blocks()
