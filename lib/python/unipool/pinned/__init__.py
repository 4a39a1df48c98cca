"""The binding to the pool of pinned host memory."""

from ctypes import CFUNCTYPE, byref, c_bool, c_size_t, c_void_p

from .. import _core, _options

# The values of unipool_host_reuse.
IN_SIZE_CLASS = 1
AFTER_ALL_WORK = 2

_STREAM_MAY_DIE = 0

survives_reset = CFUNCTYPE(c_bool)(("unipool_adapter_host_survives_reset", _core.library))


def is_on() -> bool:
    return _options.is_on("pinned")


def allocate(size: int, owner: int, reuse: int, device: int) -> int:
    ptr = c_void_p()
    _core.check_allocation(
        _core.library.unipool_adapter_host_alloc(byref(ptr), c_size_t(size), owner, reuse, device)
    )
    return ptr.value or 0


def free(address: int) -> None:
    _core.library.unipool_adapter_host_drop(c_void_p(address))


def note_copy(address: int, stream: int, device: int) -> None:
    """Keeps the block at `address`, if it is ours, from reuse until the stream's work has ended."""
    status = _core.library.unipool_adapter_host_record(
        c_void_p(address), c_void_p(stream), device, _STREAM_MAY_DIE
    )
    if status != _core.INVALID_POINTER:
        _core.check(status)
