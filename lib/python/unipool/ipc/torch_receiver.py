"""Lets PyTorch open the storages that a process with unipool sends, whatever its own allocator."""

import ctypes
import functools
import sys
from typing import Any

import torch

from .. import _patch
from . import drops, receiver
from .protocol import Handle

_received: set[int] = set()
_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLPackPlace(ctypes.Structure):
    """How a DLTensor starts."""

    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("device", ctypes.c_int32))


def _storage_of(mapping: receiver.Mapping, size: int) -> Any:
    """A storage that keeps the mapping alive. Only DLPack lets us say which device it is on, so
    this relabels a CPU tensor that nobody reads."""
    span: Any = (ctypes.c_char * size).from_address(mapping.address)
    span.mapping = mapping
    capsule = torch._C._to_dlpack(torch.frombuffer(span, dtype=torch.uint8))
    place = _DLPackPlace.from_address(_capsule_pointer(capsule, b"dltensor"))
    place.kind, place.device = _DLPACK_CUDA, mapping.device
    return torch._C._from_dlpack(capsule).untyped_storage()


@functools.cache
def _watch_synchronizations() -> None:
    _patch.after(torch._C, "_cuda_synchronize", drops.catch_up)


def _open(
    device_wanted: int,
    handle: bytes,
    size: int,
    offset: int,
    counter_file: bytes,
    counter_index: int,
    event: bytes,
    has_event: bool,
) -> Any:
    torch.cuda.init()
    _watch_synchronizations()
    mapping = receiver.Mapping(handle, offset, device=device_wanted)
    device = torch.device("cuda", mapping.device)
    with torch.cuda.device(device):
        if has_event and mapping.is_own:
            torch.cuda.synchronize()  # a process cannot open its own event
        elif has_event:
            torch.cuda.Event.from_ipc_handle(device, event).wait()
        storage = _storage_of(mapping, size)
    identity, received, is_finalizing = storage._cdata, _received, sys.is_finalizing
    count_down = torch.UntypedStorage._release_ipc_counter_cuda

    def await_current_stream() -> None:
        """As PyTorch does, so the sender sees those writes as soon as it hears of the drop."""
        received.discard(identity)
        if not is_finalizing() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()

    received.add(identity)
    mapping.on_drop = await_current_stream
    mapping.on_close = functools.partial(count_down, counter_file, counter_index)
    return storage


@functools.cache
def prepare() -> None:
    storages = torch.UntypedStorage
    open_natively, share = storages._new_shared_cuda, storages._share_cuda_

    @functools.wraps(open_natively)
    def new_shared_cuda(*sent: Any) -> Any:
        ours = len(sent) == 8 and isinstance(sent[1], bytes) and sent[1].startswith(Handle.NAME)
        return _open(*sent) if ours else open_natively(*sent)

    @functools.wraps(share)
    def share_cuda(storage: Any) -> Any:
        if storage._cdata in _received:
            raise RuntimeError(
                "Attempted to send CUDA tensor received from another process; PyTorch does not "
                "support that. Send a clone() of it."
            )
        return share(storage)

    storages._new_shared_cuda = staticmethod(new_shared_cuda)
    storages._share_cuda_ = share_cuda
