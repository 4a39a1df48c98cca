"""Sends a PyTorch storage in place, or moves it to plain memory if the pool cannot be exported."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing.queues
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _core
from . import sender, torch_receiver

_has_unexportable = _core.library.unipool_adapter_has_unexportable
_has_unexportable.restype = ctypes.c_bool
_PICKLED_BY_NAME = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_NEVER_PICKLED = (types.FrameType, types.TracebackType, types.GeneratorType)


def _has_own(item: object, method: str) -> bool:
    return isinstance(getattr(type(item), method, None), types.FunctionType)


def _pickled_parts(item: Any) -> list[Any]:
    """A tensor that is left out of the pickle must not move, since a move can lose writes."""
    if _has_own(item, "__reduce__") or _has_own(item, "__reduce_ex__"):
        return []
    if not _has_own(item, "__getstate__"):
        return gc.get_referents(item)
    with contextlib.suppress(Exception):  # the queue reports it
        return [item.__getstate__()]
    return []


def _storages_in(message: object) -> Iterator[Any]:
    """Pickling it to find out would run its reducers twice, and some transfer descriptors."""
    seen: dict[int, object] = {}
    waiting: list[Any] = [message]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or issubclass(type(item), _PICKLED_BY_NAME + _NEVER_PICKLED):
            continue
        seen[id(item)] = item
        if type(item) not in (torch.Tensor, torch.nn.Parameter):
            waiting += _pickled_parts(item)
        elif item.is_cuda and item.layout == torch.strided:
            yield item.untyped_storage()


class StorageSender:
    def __init__(self, move_out: Callable[[Any], bool], has_exported: Callable[[bool], None]):
        self._move_out = move_out
        self._has_exported = has_exported
        self._warned = False

    def _export(self, storage: Any) -> tuple[bytes, int] | None:
        """None once the storage is one that the native allocator can send."""
        try:
            return sender.export(storage.data_ptr())
        except sender.NotOurs:
            return None
        except sender.NotExportable as error:
            if self._move_out(storage) and not self._warned:
                self._warned = True
                _core.warn(
                    f"a tensor is moved when it is first sent to another process, because {error}. "
                    "It then takes twice its size. Graphs and other frameworks' views made before "
                    "keep the old memory, and what another thread writes meanwhile is lost."
                )
            return None

    def _wrap_share(self, share: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(share)
        def share_cuda(storage: Any) -> Any:
            if not storage.is_cuda or not (exported := self._export(storage)):
                return share(storage)
            self._has_exported(True)
            try:
                device, _, size, _, *counter_and_event = share(storage)
            finally:
                self._has_exported(False)
            # A receiver takes storages with one handle and offset for the same one.
            handle = torch_receiver.SentHandle(exported[0] + size.to_bytes(8, "little"))
            return device, handle, size, exported[1], *counter_and_event

        return share_cuda

    def _wrap_put(self, put: Callable[..., None]) -> Callable[..., None]:
        """A queue pickles on another thread, where a move would race with the caller's writes."""

        @functools.wraps(put)
        def put_moved(queue: Any, obj: object, *arguments: Any, **keywords: Any) -> None:
            if _has_unexportable():
                for storage in _storages_in(obj):
                    self._export(storage)
            put(queue, obj, *arguments, **keywords)

        return put_moved

    def start(self) -> None:
        torch.UntypedStorage._share_cuda_ = self._wrap_share(torch.UntypedStorage._share_cuda_)
        for kind in (multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue):
            kind.put = self._wrap_put(kind.put)  # type: ignore[method-assign]
        torch_receiver.prepare()
