"""How each contender is switched on, in a process of its own."""

import importlib
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import unipool

BEST_TORCH = ("native", "expandable_segments", "cudaMallocAsync")
MAPPED = "unipool_mapped"
RMM = ("rmm_pool", "rmm_async")
# An optimizer's first use imports torch._dynamo, which takes seconds.
_IMPORTS = {
    "torch": ["torch._dynamo"],
    "cupy": ["cupy"],
    "jax": ["jax"],
    "torch and cupy": ["torch._dynamo", "cupy"],
    "all": ["torch._dynamo", "cupy", "jax"],
}
# A second process must not hand its memory to the first.
_OPTIONS = {
    "unipool_sites": {"sites": "on", "neighbours": "off"},
    MAPPED: {"pool": "mapped", "neighbours": "off"},
    # A worker is killed in the end, so the page is never written.
    "unipool_report": {
        "report": f"{tempfile.gettempdir()}/unipool-bench.html",
        "neighbours": "off",
    },
}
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


def _choose_allocator(name: str, framework: str) -> None:
    if name.startswith("unipool"):
        unipool.install(**_OPTIONS.get(name, {}))
    elif name in _TORCH_SETTINGS:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = _TORCH_SETTINGS[name]
    elif name.startswith("rmm"):
        _use_rmm(name, framework)
    elif name == "MemoryAsyncPool":
        import cupy

        cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
    elif name == "through_torch":
        _cupy_through_torch()


@dataclass(frozen=True)
class Contender:
    """A name that chooses no allocator, such as native_again, leaves the framework's own."""

    name: str
    framework: str
    job: str = ""  # if the process serves only that one
    variables: tuple[tuple[str, str], ...] = ()  # of its environment

    def switch_on(self) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # Autotuning would grow the allocator beforehand, and give each contender other kernels.
        os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
        _choose_allocator(self.name, self.framework)
        for module in _IMPORTS[self.framework]:
            importlib.import_module(module)
