"""Numba gets an external memory manager. Its allocations name no stream.

Its pinned arrays stay its own: it sizes them exactly and unpins them, and cuda.close() would
destroy the host pool's memory.
"""

import ctypes
import functools
import sys
import weakref
from typing import Any

from numba import config, cuda
from numba.cuda.cudadrv import driver

from .. import _core
from ._problems import NotShared, started_too_early

# numba-cuda speaks to the driver through NVIDIA's bindings, and Numba alone through ctypes.
_binding = getattr(driver, "binding", None) if getattr(driver, "USE_NV_BINDING", True) else None
_pointer = _binding.CUdeviceptr if _binding else ctypes.c_size_t
_OUT_OF_MEMORY = _binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY if _binding else 2

# The simulator, which uses no GPU, has no memory managers.
_Base: Any = object if config.ENABLE_CUDASIM else cuda.HostOnlyCUDAMemoryManager


class Manager(_Base):
    interface_version = 1

    def initialize(self) -> None:
        # The base class batches its frees of host memory by this figure.
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = _core.describe_device(_core.current_device())[1]

    def memalloc(self, size: int) -> Any:
        try:
            address = _core.allocate(size, _core.owner("numba"), None)
        except MemoryError as error:
            raise driver.CudaAPIError(_OUT_OF_MEMORY, str(error)) from None
        free = functools.partial(_core.free, address, None)
        memory = cuda.MemoryPointer(
            weakref.proxy(self.context), _pointer(address), size, finalizer=free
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
            "memory in the shared pool has no IPC handle; send unipool.shareable(array), "
            "or set UNIPOOL_EXCLUDE=numba to keep Numba's own allocator"
        )


def attach() -> None:
    if config.ENABLE_CUDASIM:
        return
    if driver._memory_manager is driver.NumbaCUDAMemoryManager:
        raise started_too_early("Numba")
    rmm_manager = getattr(sys.modules.get("rmm.allocators.numba"), "RMMNumbaManager", None)
    if rmm_manager and driver._memory_manager is rmm_manager:
        return  # cuDF chooses it, and then Numba is wherever RMM is
    if driver._memory_manager or driver.config.CUDA_MEMORY_MANAGER != "default":
        raise NotShared("the program has chosen a memory manager of its own", "remove that choice")
    cuda.set_memory_manager(Manager)


def fill(size: int) -> tuple[Any, int]:
    array = cuda.device_array(size, "uint8")
    return array, array.__cuda_array_interface__["data"][0]
