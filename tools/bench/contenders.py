"""How each contender is switched on, in a process of its own."""

import os
from typing import Any

import unipool

TORCH = [
    "native",
    "unipool",
    "expandable_segments",
    "cudaMallocAsync",
    "rmm_pool",
    "rmm_async",
    "native_again",
]
CUPY = [
    "cupy_pool",
    "unipool",
    "MemoryAsyncPool",
    "rmm_pool",
    "rmm_async",
    "through_torch",
    "cupy_pool_again",
]
_TORCH_SETTINGS = {
    "expandable_segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


def _use_rmm(name: str, framework: str) -> None:
    import rmm

    pooled = name == "rmm_pool"
    resource = (
        rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 1 << 30)
        if pooled
        else rmm.mr.CudaAsyncMemoryResource()
    )
    rmm.mr.set_current_device_resource(resource)
    if framework == "torch":
        import torch
        from rmm.allocators.torch import rmm_torch_allocator

        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    else:
        import cupy
        from rmm.allocators.cupy import rmm_cupy_allocator

        cupy.cuda.set_allocator(rmm_cupy_allocator)


def _cupy_through_torch() -> None:
    import cupy
    import torch

    def allocate(size: int) -> Any:
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, 0), 0
        )

    cupy.cuda.set_allocator(allocate)


def switch_on(name: str, framework: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if name.startswith("unipool"):
        unipool.install(cache="off" if name == "unipool_no_cache" else None)
    elif name in _TORCH_SETTINGS:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = _TORCH_SETTINGS[name]
    elif name.startswith("rmm"):
        _use_rmm(name, framework)
    elif name == "MemoryAsyncPool":
        import cupy

        cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
    elif name == "through_torch":
        _cupy_through_torch()
