"""CuPy gets the allocator in lib/cupy, behind an object that stands in for its default pool."""

import ctypes
import functools
import gc
from typing import Any

import cupy
from cupy_backends.cuda import stream as backend_stream

from .. import _core, _cupy_allocator
from . import NotShared


class SharedPool(cupy.cuda.MemoryPool):
    """Answers for CuPy's share of the pool on the current device."""

    def __init__(self) -> None:
        super().__init__()
        self._owner = _core.owner("cupy")
        self.malloc = _cupy_allocator.malloc

    def used_bytes(self) -> int:
        return int(_core.owner_stats(cupy.cuda.get_device_id(), self._owner).allocated)

    def free_bytes(self) -> int:
        return int(_core.library.unipool_adapter_idle_bytes(cupy.cuda.get_device_id()))

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """The driver does not count its pieces, so idle memory counts as one."""
        return int(self.free_bytes() > 0)

    def free_all_blocks(self, stream: Any = None) -> None:
        _core.check(_core.library.unipool_trim(cupy.cuda.get_device_id()))

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size, fraction)
        self._prepare(cupy.cuda.get_device_id())

    def _prepare(self, device: int) -> None:
        """The base class, which is otherwise unused, reads and checks limits as CuPy does."""
        limit = ctypes.c_uint64(self.get_limit())
        _core.check(_core.library.unipool_adapter_limit_owner(device, self._owner, limit))

    def _recover(self, size: int, status: int, message: str, attempt: int) -> None:
        if status != _core.OUT_OF_MEMORY:
            raise _core.Error(message)
        if attempt == 0 and gc.collect():
            return
        error = cupy.cuda.memory.OutOfMemoryError(size, self.used_bytes(), self.get_limit())
        error.args = (f"{error} {message}",)
        try:
            raise error
        finally:
            del error  # or its traceback would keep the caller's arrays alive in a cycle


@functools.cache
def shared_pool() -> SharedPool:
    pool = SharedPool()
    _cupy_allocator.connect(
        pool,
        pool._owner,
        cupy.cuda.BaseMemory,
        cupy.cuda.MemoryPointer,
        cupy.cuda.Stream,
        cupy.cuda.get_current_stream,
        cupy.cuda.device.__pyx_capi__["get_device_id"],
        backend_stream.__pyx_capi__["get_stream_ptr"],
    )
    return pool


def attach() -> None:
    old = cupy.get_default_memory_pool()
    if old is shared_pool():
        return
    if cupy.cuda.get_allocator() != old.malloc:
        raise NotShared(
            "the program has set an allocator of its own",
            "remove the call to cupy.cuda.set_allocator",
        )
    cupy.cuda.set_allocator(shared_pool().malloc)
    cupy._default_memory_pool = shared_pool()
    if _core.library.unipool_adapter_context_exists():
        old.free_all_blocks()
        if limit := old.get_limit():
            shared_pool().set_limit(limit)


def fill(size: int) -> tuple[Any, int]:
    array = cupy.empty(size // 4, "float32")
    array.fill(1)
    cupy.cuda.get_current_stream().synchronize()
    return array, array.data.ptr
