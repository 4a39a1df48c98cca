"""Prepares processes for tensors from one with unipool.

A tensor's pickle names only PyTorch's functions, so it cannot do that itself.
"""

import os

from .. import _imports


def _prepare() -> None:
    from . import torch_receiver

    torch_receiver.prepare()


def start() -> None:
    _imports.when_imported("torch.multiprocessing", _prepare)


def start_in_descendants() -> None:
    """They inherit the variable, for which unipool-ipc.pth calls start()."""
    os.environ["_UNIPOOL_RECEIVES"] = "1"
