"""RMM, and so cuDF and cuML, get a view of the pool as each device's memory resource.

Making the view would start CUDA, so a callback resource holds its place until the first allocation.
"""

import glob
from typing import Any

import rmm
from cuda.bindings import runtime

from .. import _core
from . import NotShared

# Asking the driver would start CUDA too. Under WSL there are no such files.
DEVICES = range(len(glob.glob("/dev/nvidia[0-9]*")) or 16)


def _handle(stream: Any) -> int:
    return int(stream.__cuda_stream__()[1])


def _allocate(size: int, stream: Any) -> int:
    device = _core.current_device()
    if rmm.mr.get_per_device_resource(device) is _placeholder and _core.describe_device(device)[2]:
        pool = runtime.cudaMemPool_t(_core.pool_handle(device))
        rmm.mr.set_per_device_resource(device, rmm.mr.CudaAsyncViewMemoryResource(pool))
        _core.library.unipool_adapter_name_outsider(b"rmm")
    return _core.allocate(size, _core.owner("rmm"), _handle(stream))


def _free(address: int, size: int, stream: Any) -> None:
    _core.free(address, _handle(stream))


_placeholder = rmm.mr.CallbackMemoryResource(_allocate, _free)


def attach() -> None:
    chosen = {type(rmm.mr.get_per_device_resource(device)) for device in DEVICES}
    if others := chosen - {rmm.mr.CudaMemoryResource}:
        raise NotShared(
            f"the program has chosen a {others.pop().__name__}",
            "remove the call to rmm.reinitialize or set_current_device_resource",
        )
    for device in DEVICES:
        rmm.mr.set_per_device_resource(device, _placeholder)


def fill(size: int) -> tuple[Any, int]:
    buffer = rmm.DeviceBuffer(size=size)
    return buffer, buffer.ptr
