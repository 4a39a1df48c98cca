"""The binding to the pool of pinned host memory."""

from ctypes import byref, c_size_t, c_void_p

from .. import _core, _options

_REUSE_IN_SIZE_CLASS = 1
_STREAM_MAY_DIE = 0


def is_on() -> bool:
    return _options.is_on("pinned")


def allocate(size: int, owner: int, device: int) -> int:
    ptr = c_void_p()
    _core.check_allocation(
        _core.library.unipool_adapter_host_alloc(
            byref(ptr), c_size_t(size), owner, _REUSE_IN_SIZE_CLASS, device
        )
    )
    return ptr.value or 0


def note_copy(address: int, stream: int, device: int) -> None:
    """Keeps the block at `address`, if it is ours, from reuse until the stream's work has ended."""
    status = _core.library.unipool_adapter_host_record(
        c_void_p(address), c_void_p(stream), device, _STREAM_MAY_DIE
    )
    if status != _core.INVALID_POINTER:
        _core.check(status)
