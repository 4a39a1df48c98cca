"""Numba gets an external memory manager. Its allocations name no stream."""

import ctypes
import functools
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from .. import _core
from . import NotShared, started_too_early


class Manager(cuda.HostOnlyCUDAMemoryManager):
    interface_version = 1

    def initialize(self) -> None:
        # The base class batches its frees of host memory by this figure.
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = driver.driver.cuMemGetInfo()[1]

    def memalloc(self, size: int) -> Any:
        try:
            address = _core.allocate(size, _core.owner("numba"), None)
        except MemoryError as error:
            raise driver.CudaAPIError(
                driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, str(error)
            ) from None
        free = functools.partial(_core.free, address, None)
        memory = cuda.MemoryPointer(
            weakref.proxy(self.context), ctypes.c_void_p(address), size, finalizer=free
        )
        memory._finalizer.atexit = False
        return memory

    def get_memory_info(self) -> Any:
        device = _core.current_device()
        stats = _core.pool_stats(device)
        idle = _core.library.unipool_adapter_idle_bytes(device)
        return cuda.MemoryInfo(free=stats.device_free + idle, total=stats.device_total)

    def get_ipc_handle(self, memory: Any) -> Any:
        raise _core.Error(
            "memory in the shared pool cannot be sent to another process; "
            "set UNIPOOL_EXCLUDE=numba to keep Numba's own allocator"
        )


def attach() -> None:
    if driver._memory_manager is driver.NumbaCUDAMemoryManager:
        raise started_too_early("Numba")
    if driver._memory_manager or driver.config.CUDA_MEMORY_MANAGER != "default":
        raise NotShared("the program has chosen a memory manager of its own", "remove that choice")
    cuda.set_memory_manager(Manager)


def fill(size: int) -> tuple[Any, int]:
    array = cuda.device_array(size, "uint8")
    return array, array.__cuda_array_interface__["data"][0]
