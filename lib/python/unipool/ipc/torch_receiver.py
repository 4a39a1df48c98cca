"""Lets PyTorch open the storages that a process with unipool sends, whatever its own allocator."""

import functools
from typing import Any

import torch

from .. import _core
from . import receiver
from .protocol import Handle

_received: set[int] = set()


class SentHandle(bytes):
    """Takes the place of PyTorch's CUDA IPC handle. Unpickling one prepares the receiver for it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (bytes(self),)


def _arrive(sent: bytes) -> SentHandle:
    prepare()
    return SentHandle(sent)


class _Bytes:
    """Presents a mapping as an array. PyTorch keeps it for as long as the storage lives."""

    def __init__(self, mapping: receiver.Mapping, size: int) -> None:
        self._mapping = mapping
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (mapping.address, False),
            "version": 2,
        }


def _open(
    _senders_device: int,
    handle: bytes,
    size: int,
    offset: int,
    counter_file: bytes,
    counter_index: int,
    event: bytes,
    has_event: bool,
) -> Any:
    torch.cuda.init()
    mapping = receiver.Mapping(handle, offset)
    device = torch.device("cuda", mapping.device)
    with torch.cuda.device(device):
        if has_event and mapping.is_own:
            torch.cuda.synchronize()  # a process cannot open its own event
        elif has_event:
            torch.cuda.Event.from_ipc_handle(device, event).wait()
        storage = torch.as_tensor(_Bytes(mapping, size), device=device).untyped_storage()
    if storage.data_ptr() != mapping.address:
        raise _core.Error(f"torch {torch.__version__} copied the memory that it was sent")
    identity, received = storage._cdata, _received
    count_down = torch.UntypedStorage._release_ipc_counter_cuda

    def tell_sender() -> None:
        received.discard(identity)
        count_down(counter_file, counter_index)

    received.add(identity)
    mapping.on_close = tell_sender
    return storage


@functools.cache
def prepare() -> None:
    storages = torch.UntypedStorage
    open_natively, share = storages._new_shared_cuda, storages._share_cuda_

    @functools.wraps(open_natively)
    def new_shared_cuda(*sent: Any) -> Any:
        ours = len(sent) == 8 and isinstance(sent[1], bytes) and sent[1].startswith(Handle.MARK)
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
