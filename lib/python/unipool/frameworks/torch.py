"""PyTorch gets our CUDAAllocator subclass, or failing that the plain C hooks."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

import torch

from .. import _core, _options, _torch_build, pinned
from ..ipc import torch_sender
from ._problems import NotShared, started_too_early


class _Subclass:
    """The compiled allocator, and the events that PyTorch does not pass on to an allocator."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(str(_torch_build.find_or_build(_torch_build.Torch.installed())))
        self.library.unipool_torch_last_error.restype = ctypes.c_char_p

    def check(self, status: int) -> None:
        if status:
            kind = torch.OutOfMemoryError if status == _core.OUT_OF_MEMORY else _core.Error
            raise kind(self.library.unipool_torch_last_error().decode(errors="replace"))

    def share_host_memory(self) -> None:
        owner, cpu_tensors = _core.owner("torch"), _options.get("cpu_tensors")
        if not hasattr(self.library, "unipool_torch_install_pinned"):
            if cpu_tensors != "off":
                _core.warn("UNIPOOL_CPU_TENSORS has no effect before PyTorch 2.8.")
            return
        if pinned.is_on():
            self.check(self.library.unipool_torch_install_pinned(owner))
        if cpu_tensors != "off":
            is_pinned = cpu_tensors == "pinned"
            self.check(self.library.unipool_torch_install_cpu_tensors(owner, is_pinned))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.library.unipool_torch_close_failed_capture()
            raise

    @contextlib.contextmanager
    def registering_generators(self) -> Iterator[None]:
        """Their state serves every graph, so it must not sleep with a region."""
        self.library.unipool_torch_python_registers_generators(True)
        try:
            with self.capturing():
                yield
        finally:
            self.library.unipool_torch_python_registers_generators(False)

    @contextlib.contextmanager
    def taking_snapshot(self) -> Iterator[None]:
        self.library.unipool_torch_python_is_looking(True)
        try:
            yield
        finally:
            self.library.unipool_torch_python_is_looking(False)


def _install_subclass() -> None:
    subclass = _Subclass()
    # All are looked up first, so that a PyTorch that lacks one is left as it was.
    wrapped = [
        (owner, name, scope()(getattr(owner, name)))
        for owner, name, scope in [
            (torch.cuda.CUDAGraph, "capture_begin", subclass.registering_generators),
            (torch.cuda.CUDAGraph, "register_generator_state", subclass.registering_generators),
            (torch.cuda.CUDAGraph, "capture_end", subclass.capturing),
            (torch._C, "_cuda_memorySnapshot", subclass.taking_snapshot),
        ]
    ]
    subclass.check(subclass.library.unipool_torch_install(_core.owner("torch")))
    for owner, name, function in wrapped:
        setattr(owner, name, function)
    torch_sender.start(subclass.library.unipool_torch_python_has_exported)
    subclass.share_host_memory()
    _let_interrupts_win()


def _let_interrupts_win() -> None:
    """Ctrl-C makes a waiting request fail as out of memory. Python raises KeyboardInterrupt only
    when it next runs code, so the error gets a constructor in Python."""

    def construct(error: BaseException, *arguments: object) -> None:
        RuntimeError.__init__(error, *arguments)

    torch.OutOfMemoryError.__init__ = construct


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
    if os.environ.get("TMS_INIT_ENABLE", "").lower() in ("1", "true", "yes"):
        raise NotShared(
            "TMS_INIT_ENABLE is set, so torch_memory_saver needs every tensor from cudaMalloc",
            "unset that, and make the tensors to pause inside torch_memory_saver.region()",
        )
    if _options.get("torch") == "hooks":
        return _install_hooks()
    try:
        _install_subclass()
    except (_torch_build.BuildError, OSError) as error:
        _install_hooks()
        _core.warn(
            "PyTorch shares the pool through plain hooks, without memory statistics, snapshots, "
            "cudnn.benchmark, MemPool, torch.compile's CUDA graphs or tensors sent between "
            f"processes, because {error}. Then check with `unipool build`."
        )


def fill(size: int) -> tuple[Any, int]:
    tensor = torch.ones(size // 4, dtype=torch.float32, device="cuda")
    torch.cuda.synchronize()
    return tensor, tensor.data_ptr()
