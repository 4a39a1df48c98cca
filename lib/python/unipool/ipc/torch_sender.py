"""Sends a PyTorch storage where it lies."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from . import receiving, sender


def start(has_exported: Callable[[bool], None]) -> None:
    """`has_exported` tells our allocator to give PyTorch no handle of its own."""
    share = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_cuda(storage: Any) -> Any:
        if not storage.is_cuda:
            return share(storage)
        try:
            handle, offset = sender.export(storage.data_ptr())
        except sender.NotOurs:
            return share(storage)
        except sender.NotExportable as error:
            raise _core.Error(f"this tensor cannot be sent to another process: {error}") from None
        has_exported(True)
        try:
            device, _, size, _, *counter_and_event = share(storage)
        finally:
            has_exported(False)
        # A receiver takes storages with one handle and offset for the same one.
        return device, handle + size.to_bytes(8, "little"), size, offset, *counter_and_event

    torch.UntypedStorage._share_cuda_ = share_cuda
    receiving.start_in_descendants()
