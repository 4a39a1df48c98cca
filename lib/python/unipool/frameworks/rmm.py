"""RMM, and so cuDF and cuML, get a view of the pool as each device's memory resource.

The view's calls are routed. Making it would start CUDA, so a callback resource holds its place
until the first allocation.
"""

import functools
import glob
from typing import Any

import rmm

from .. import _core
from ..intercept import routing
from ..interop import borrows
from ._problems import NotShared, Reporting

# Asking the driver would start CUDA too. Under WSL there are no such files.
DEVICES = range(len(glob.glob("/dev/nvidia[0-9]*")) or 16)

_ours: dict[int, Any] = {}


def _place(device: int, resource: Any) -> None:
    _ours[device] = resource
    rmm.mr.set_per_device_resource(device, resource)


def _is_ours(device: int) -> bool:
    return rmm.mr.get_per_device_resource(device) is _ours.get(device)


def _handle(stream: Any) -> int | None:
    """Before 25.12 a stream does not tell its handle, so its block must do for any stream."""
    return int(stream.__cuda_stream__()[1]) if hasattr(stream, "__cuda_stream__") else None


def _allocate(size: int, stream: Any) -> int:
    device = _core.current_device()
    if rmm.mr.get_per_device_resource(device) is _placeholder and _core.describe_device(device)[2]:
        with Reporting("rmm"):
            from cuda.bindings import runtime

            pool = runtime.cudaMemPool_t(_core.pool_handle(device))
            _place(device, rmm.mr.CudaAsyncViewMemoryResource(pool))
            if not routing.confirm("rmm"):
                _core.library.unipool_adapter_name_unrouted(b"rmm")
        if _ours[device] is _placeholder:
            rmm.mr.set_per_device_resource(device, rmm.mr.CudaMemoryResource())
    address = _core.allocate(size, _core.owner("rmm"), _handle(stream))
    borrows.lend(address, borrows.ITS_OWNER)  # as routing does for the later ones
    return address


def _free(address: int, size: int, stream: Any) -> None:
    _core.free(address, _handle(stream))


_placeholder = rmm.mr.CallbackMemoryResource(_allocate, _free)


def attach() -> None:
    if not hasattr(rmm.mr, "CudaAsyncViewMemoryResource"):
        raise NotShared(
            f"RMM {rmm.__version__} cannot use a pool that it did not make",
            "upgrade it to 25.04 or later",
        )
    chosen = {type(rmm.mr.get_per_device_resource(device)) for device in DEVICES}
    if others := chosen - {rmm.mr.CudaMemoryResource}:
        raise NotShared(
            f"the program has chosen a {others.pop().__name__}",
            "remove the call to rmm.reinitialize or set_current_device_resource",
        )
    # Several of its libraries have a CUDA runtime of their own.
    routing.route("rmm", ["librmm", *routing.files_of("rmm")], routing.LENDING_FRAMEWORK)
    for device in DEVICES:
        _place(device, _placeholder)


def give_way(module: Any, accelerator: str, remedy: str) -> None:
    """An accelerator's install() turns managed memory on only if it finds RMM's default."""
    install = module.install

    @functools.wraps(install)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        default = rmm.mr.CudaMemoryResource()
        devices = list(filter(_is_ours, DEVICES))
        for device in devices:
            rmm.mr.set_per_device_resource(device, default)
        try:
            return install(*arguments, **keywords)
        finally:
            for device in devices:
                if rmm.mr.get_per_device_resource(device) is default:
                    _place(device, _ours[device])
            with Reporting("rmm"):
                if not all(map(_is_ours, devices)):
                    raise NotShared(f"{accelerator} has chosen its own memory resource", remedy)

    module.install = wrapper


def fill(size: int) -> tuple[Any, int]:
    buffer = rmm.DeviceBuffer(size=size)
    return buffer, buffer.ptr
