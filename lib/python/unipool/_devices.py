"""Which device a call means when it names none. Finding out creates no context."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator

from . import _core

_thread = threading.local()


def has_context(device: int) -> bool:
    """Whether any thread has started the device. The driver must be loaded."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    get_state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    return not get_state(device, ctypes.byref(flags), ctypes.byref(active)) and bool(active.value)


def in_use() -> list[int]:
    """Those with a pool come first, since ranks often have a stray context on device 0."""
    devices = filter(has_context, range(_core.describe_driver()[1]))
    return sorted(devices, key=_core.library.unipool_adapter_has_started, reverse=True)


def _chosen_in_a_framework() -> int:
    """Before CUDA 12, choosing a device creates no context. 0 also stands for no choice."""
    torch = sys.modules.get("torch.cuda")
    cupy = sys.modules.get("cupy_backends.cuda.api.runtime")
    # Another thread may still be importing either, and CuPy's runtime may not fit the driver.
    with contextlib.suppress(AttributeError, RuntimeError):
        if torch and torch.is_initialized() and (device := torch.current_device()):
            return int(device)
    with contextlib.suppress(AttributeError, RuntimeError):
        return int(cupy.getDevice()) if cupy else 0
    return 0


def current() -> int:
    """The thread's device, or for a thread that has none, the one that the process uses."""
    if _core.describe_driver()[1] == 1:
        return 0
    if _core.library.unipool_adapter_context_exists():
        with contextlib.suppress(_core.Error):  # the context has been destroyed
            return _core.current_device()
    if (device := getattr(_thread, "device", -1)) >= 0:
        return device
    return _chosen_in_a_framework() or next(iter(in_use()), 0)


@contextlib.contextmanager
def acting_for(device: int) -> Iterator[None]:
    """Makes `device` the default of a thread that has no context. The host's number does not."""
    _thread.device = device
    try:
        yield
    finally:
        del _thread.device


def pool_number(device: int | str | None) -> int:
    number = current() if device is None else _core.pool_number(device)
    starts_host = number == _core.HOST and not _core.library.unipool_adapter_host_in_use()
    # The host pool needs a context, and with none at hand the core would create device 0's.
    if starts_host and not _core.library.unipool_adapter_context_exists() and (near := current()):
        _core.check(_core.library.unipool_adapter_start(near))
    return number
