"""PyTorch gets our CUDAAllocator subclass, or failing that the plain C hooks."""

import ctypes
import functools
import os
from typing import Any

import torch

from .. import _core, _options, _torch_build
from . import NotShared, started_too_early, warn


def _check(message: bytes | None) -> None:
    if message:
        text = message.decode(errors="replace")
        raise (torch.OutOfMemoryError if "out of memory" in text else _core.Error)(text)


def _install_subclass() -> None:
    path = _torch_build.find_or_build(_torch_build.Torch.installed())
    subclass = ctypes.CDLL(str(path))
    subclass.unipool_torch_install.restype = ctypes.c_char_p
    subclass.unipool_torch_make_exportable.restype = ctypes.c_char_p
    _check(subclass.unipool_torch_install(_core.owner("torch")))
    share = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def move_and_share(storage: Any, *arguments: Any, **keywords: Any) -> Any:
        _check(subclass.unipool_torch_make_exportable(ctypes.c_void_p(storage._cdata)))
        return share(storage, *arguments, **keywords)

    torch.UntypedStorage._share_cuda_ = move_and_share


def _install_hooks() -> None:
    if torch.cuda.is_initialized():
        raise started_too_early("PyTorch")
    hooks = torch.cuda.memory.CUDAPluggableAllocator(
        _core.path(), "unipool_torch_alloc", "unipool_torch_free"
    )
    hooks.allocator().set_record_stream_fn(_core.address_of("unipool_torch_record_stream"))
    hooks.allocator().set_reset_fn(_core.address_of("unipool_empty_cache"))
    torch.cuda.memory.change_current_allocator(hooks)


def attach() -> None:
    if not torch.version.cuda or not _core.library.unipool_adapter_driver_present():
        return
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise NotShared(
            f"its allocator has been changed to {backend}",
            "remove the backend from PYTORCH_CUDA_ALLOC_CONF, or the change_current_allocator call",
        )
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        raise NotShared("PYTORCH_NO_CUDA_MEMORY_CACHING is set", "use UNIPOOL_CACHE=off instead")
    if _options.get("torch") == "hooks":
        return _install_hooks()
    try:
        _install_subclass()
    except (_torch_build.BuildError, OSError) as error:
        _install_hooks()
        warn(
            "PyTorch shares the pool through plain hooks, without memory statistics, snapshots, "
            "cudnn.benchmark, MemPool, torch.compile's CUDA graphs or tensors sent between "
            f"processes, because {error}. Then check with `unipool build`."
        )


def fill(size: int) -> tuple[Any, int]:
    tensor = torch.ones(size // 4, dtype=torch.float32, device="cuda")
    torch.cuda.synchronize()
    return tensor, tensor.data_ptr()
