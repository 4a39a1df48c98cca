"""CuPy gets the _cupy_allocator extension, behind an object that replaces its default pool."""

import ctypes
import functools
import gc
import sys
import warnings
import weakref
from typing import Any

import cupy
from cupy.cuda import memory_hook
from cupy_backends.cuda import stream as backend_stream
from cupy_backends.cuda.api import runtime

from .. import _core, _cupy_allocator, _cupy_copies, _devices
from .._patch import before
from ..pinned import cupy as pinned_cupy
from ._problems import NotShared

_HOOK_ARGUMENTS = {
    "malloc_preprocess": ("size",),
    "malloc_postprocess": ("size", "mem_ptr", "pmem_id"),
    "alloc_preprocess": (),
    "alloc_postprocess": ("mem_ptr",),
    "free_preprocess": ("mem_ptr", "pmem_id"),
    "free_postprocess": ("mem_ptr", "pmem_id"),
}


def _watch_for_hooks() -> None:
    """The allocator looks for hooks only in a program that has set one."""
    if memory_hook._has_memory_hooks():
        _cupy_allocator.expect_hooks()
    before(memory_hook.MemoryHook, "__enter__", lambda _: _cupy_allocator.expect_hooks())
    before(memory_hook, "get_memory_hooks", _cupy_allocator.expect_hooks)


def _started_device() -> int | None:
    """The current device, unless it has no context: CuPy's own pool would not create one."""
    device: int = cupy.cuda.get_device_id()
    started = _core.library.unipool_adapter_context_exists() or _devices.has_context(device)
    return device if started else None


def _lack_access(one: int, other: int) -> bool:
    return one != other and not runtime.deviceCanAccessPeer(one, other)


def _copy(to: int, source: int, size: int, *stream: int) -> None:
    """Without peer access, only a copy that names both devices takes pool memory or pages."""
    ends = runtime.pointerGetAttributes(to), runtime.pointerGetAttributes(source)
    on_devices = ends[0].type == ends[1].type == runtime.memoryTypeDevice
    if on_devices and _lack_access(ends[0].device, ends[1].device):
        between = runtime.memcpyPeerAsync if stream else runtime.memcpyPeer
        between(to, ends[0].device, source, ends[1].device, size, *stream)
    else:
        usual = runtime.memcpyAsync if stream else runtime.memcpy
        usual(to, source, size, runtime.memcpyDefault, *stream)


def _prepare_copies(device: int) -> None:
    if not any(_lack_access(device, other) for other in range(runtime.getDeviceCount())):
        return
    exports = runtime.__pyx_capi__
    try:
        _cupy_copies.take_over(
            cupy.cuda.MemoryPointer, exports.get("memcpy"), exports.get("memcpyAsync"), _copy
        )
    except ValueError as error:
        warnings.warn(
            f"this CuPy cannot copy between GPUs that lack peer access ({error}); "
            "set UNIPOOL_POOL=plain if the program does that",
            _core.SharingWarning,
            stacklevel=3,
        )


class SharedPool(cupy.cuda.MemoryPool):
    """Reports CuPy's share of the pool on the current device."""

    def __init__(self) -> None:
        super().__init__()
        self._owner = _core.owner("cupy")
        per_thread = cupy.cuda.Stream.ptds.ptr
        self.malloc, memory_type = _cupy_allocator.connect(
            self,
            self._owner,
            cupy.cuda.BaseMemory,
            cupy.cuda.MemoryPointer,
            cupy.cuda.Stream.null,
            per_thread if backend_stream.get_default_stream_ptr() == per_thread else 0,
            "_foreign_stream_ref" if hasattr(cupy.cuda.Stream, "from_external") else None,
            cupy.cuda.device.__pyx_capi__
            | cupy.cuda.stream.__pyx_capi__
            | memory_hook.__pyx_capi__,
        )
        memory_type.identity = "Memory"  # CuPy asks this of pooled memory: it is on the device
        memory_type.pool = weakref.ref(self)
        _watch_for_hooks()

    def used_bytes(self) -> int:
        device = _started_device()
        return 0 if device is None else int(_core.owner_stats(device, self._owner).allocated)

    def free_bytes(self) -> int:
        if cupy.cuda.get_allocator() is not self.malloc:  # as after importing cuDF or cuML
            return 0
        return int(_core.library.unipool_adapter_idle_bytes(cupy.cuda.get_device_id()))

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """The driver does not count its pieces, so idle memory counts as one."""
        return int(self.free_bytes() > 0)

    def free_all_blocks(self, stream: Any = None) -> None:
        if (device := _started_device()) is not None:
            _core.check(_core.library.unipool_trim(device))

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size, fraction)
        if (device := _started_device()) is not None:  # or else its first allocation does this
            self._prepare(device)

    def _prepare(self, device: int) -> None:
        """The base class, which is otherwise unused, reads and checks limits as CuPy does."""
        limit = ctypes.c_uint64(self.get_limit())
        _core.check(_core.library.unipool_adapter_limit_owner(device, self._owner, limit))
        _prepare_copies(device)

    def _call_hooks(
        self, event: str, device: int, asked: int, size: int, ptr: int, memory_id: int
    ) -> None:
        known = {"size": asked, "mem_ptr": ptr, "pmem_id": memory_id if ptr or not size else 0}
        arguments = {name: known[name] for name in _HOOK_ARGUMENTS[event]}
        for hook in memory_hook.get_memory_hooks().values():
            getattr(hook, event)(device_id=device, mem_size=size, **arguments)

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


shared_pool = functools.cache(SharedPool)


def _note_capture(_stream: Any) -> None:
    """By itself, the core sees only the captures that allocate or free."""
    _core.library.unipool_adapter_note_capture(cupy.cuda.get_device_id())


def attach() -> None:
    pinned_cupy.attach()
    old = cupy.get_default_memory_pool()
    if old is shared_pool():
        return
    allocator = cupy.cuda.get_allocator()
    if allocator is getattr(sys.modules.get("rmm.allocators.cupy"), "rmm_cupy_allocator", None):
        return  # cuDF and cuML choose it, and then CuPy is wherever RMM is
    if allocator != old.malloc:
        raise NotShared(
            "the program has set an allocator of its own",
            "remove the call to cupy.cuda.set_allocator",
        )
    cupy.cuda.set_allocator(shared_pool().malloc)
    cupy._default_memory_pool = shared_pool()
    before(cupy.cuda.stream._BaseStream, "end_capture", _note_capture)
    if _core.library.unipool_adapter_context_exists():
        old.free_all_blocks()
        if limit := old.get_limit():
            shared_pool().set_limit(limit)


def fill(size: int) -> tuple[Any, int]:
    array = cupy.empty(size // 4, "float32")
    array.fill(1)
    cupy.cuda.get_current_stream().synchronize()
    return array, array.data.ptr
