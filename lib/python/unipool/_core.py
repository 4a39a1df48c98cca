"""The binding to libunipool.so."""

import ctypes
import os
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p

__version__ = "0.2.0"

PACKAGE = os.path.dirname(os.path.abspath(__file__))
HOST = -100
OUT_OF_MEMORY = 1
_INVALID_ARGUMENT = 2
INVALID_POINTER = 3
_INVALID_DEVICE = 4
UNSUPPORTED = 6
# As in the core's parse.c.
ON_WORDS = ("on", "1", "yes", "true")
OFF_WORDS = ("off", "0", "no", "false", "none")


class Error(RuntimeError):
    """A call to the library failed."""


class SharingWarning(UserWarning):
    """A framework is outside the shared pool, or is in it with features missing."""


def _load() -> ctypes.CDLL:
    try:
        # A program that embeds Python may have linked the library already, and a second copy
        # would have its own cache and counters.
        return ctypes.CDLL("libunipool.so", os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(os.path.join(PACKAGE, "libunipool.so"))


library = _load()
library.unipool_version.restype = c_char_p
library.unipool_last_error.restype = c_char_p
library.unipool_adapter_idle_bytes.restype = c_uint64
library.unipool_adapter_driver_present.restype = c_bool
library.unipool_adapter_driver_too_old.restype = c_bool
library.unipool_adapter_context_exists.restype = c_bool
library.unipool_adapter_host_in_use.restype = c_bool
library.unipool_adapter_has_started.restype = c_bool

if (_loaded := library.unipool_version().decode()) != __version__:
    raise ImportError(f"unipool {__version__} cannot use the loaded libunipool.so {_loaded}")


class PoolStats(ctypes.Structure):
    NAMES = (
        "device_total device_free reserved reserved_peak used used_peak allocated allocated_peak "
        "rounding cached pending outside spilled limit release_threshold cache_limit "
        "hits misses retries failures spills available idle"
    )
    _fields_ = (
        ("struct_size", c_size_t),
        *((name, c_uint64) for name in NAMES.split()),
        ("source", c_char_p),
        ("source_reason", c_char_p),
        ("asleep", c_uint64),
    )


class OwnerStats(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("allocated", c_uint64),
        ("allocated_peak", c_uint64),
        ("limit", c_uint64),
        ("spilled", c_uint64),
    )


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("rest", c_void_p * 3))


def last_error() -> str:
    return str(library.unipool_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status:
        kind = ValueError if status in (_INVALID_ARGUMENT, _INVALID_DEVICE) else Error
        raise kind(last_error())


def check_allocation(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError(last_error())
    check(status)


def warn(message: str) -> None:
    import warnings

    warnings.warn(f"unipool: {message}", SharingWarning, stacklevel=2)


def ordinal(device: object) -> int:
    """Checks the range here, because ctypes would wrap a large number round to another device."""
    if not isinstance(device, int) or not 0 <= device < 2**31:
        raise ValueError(f"a device is a number from 0, not {device!r}")
    return device


def pool_number(device: int | str) -> int:
    return HOST if isinstance(device, str) and device.strip().lower() == "host" else ordinal(device)


def address_of(symbol: str) -> int:
    return ctypes.cast(library[symbol], c_void_p).value or 0


def path() -> str:
    info = _SymbolInfo()
    library.dladdr(library.unipool_version, byref(info))
    return os.path.abspath(os.fsdecode(info.file))


def owner(name: str) -> int:
    found = c_int()
    check(library.unipool_get_owner(byref(found), name.encode()))
    return found.value


def pool_handle(device: int) -> int:
    pool = c_void_p()
    check(library.unipool_get_pool(byref(pool), ordinal(device)))
    return pool.value or 0


def pool_of(address: int) -> int:
    """The handle of the pool that `address` is in, or 0."""
    pool = c_void_p()
    check(library.unipool_adapter_pool_of(byref(pool), c_void_p(address)))
    return pool.value or 0


def pool_stats(number: int) -> PoolStats:
    stats = PoolStats(ctypes.sizeof(PoolStats))
    check(library.unipool_get_stats(byref(stats), number))
    return stats


def owner_stats(device: int, index: int) -> OwnerStats:
    stats = OwnerStats(ctypes.sizeof(OwnerStats))
    check(library.unipool_get_owner_stats(byref(stats), device, index))
    return stats


def owners(device: int) -> list[OwnerStats]:
    found: list[OwnerStats] = []
    try:
        while True:
            found.append(owner_stats(device, len(found)))
    except ValueError:  # past the last owner
        return found


def current_device() -> int:
    device = c_int()
    check(library.unipool_adapter_current_device(byref(device)))
    return device.value


def describe_driver() -> tuple[int, int]:
    """The driver's CUDA version and its count of devices."""
    version, devices = c_int(), c_int()
    check(library.unipool_adapter_describe_driver(byref(version), byref(devices)))
    return version.value, devices.value


def describe_device(device: int) -> tuple[str, int, bool]:
    """Its name, its bytes, and whether it has pools. Creates no context."""
    name, total, pools = ctypes.create_string_buffer(256), c_uint64(), c_int()
    check(library.unipool_adapter_describe_device(device, name, 256, byref(total), byref(pools)))
    return name.value.decode(), total.value, bool(pools.value)


def allocate(size: int, owner: int, stream: int | None) -> int:
    """Allocates on the current device. With no stream, the memory is ready on every one."""
    ptr = c_void_p()
    handle = c_void_p(-1 if stream is None else stream)
    check_allocation(
        library.unipool_alloc_as(byref(ptr), c_size_t(size), current_device(), handle, owner)
    )
    return ptr.value or 0


def free(address: int, stream: int | None) -> None:
    check(library.unipool_free(c_void_p(address), c_void_p(-1 if stream is None else stream)))
