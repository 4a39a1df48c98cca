"""Pinned host memory, in PyTorch and CuPy."""

import collections
import mmap
import multiprocessing
import random
import time
from pathlib import Path
from typing import Any

import cupy
import cupyx
import torch

from ..worker import Figures, Sample
from . import models
from .timing import timed

MiB, GiB = 1 << 20, 1 << 30


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _new(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def _empty() -> None:
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def _warm() -> None:
    _new(MiB).fill_(1).cuda()
    cupy.asarray(cupyx.zeros_pinned(MiB, "uint8"))
    _empty()


def in_turn() -> Sample:
    """Just over 1 GiB in torch, freed, then in CuPy, and then in torch again."""

    def sample() -> Figures:
        before, start = _resident(), time.perf_counter_ns()
        tensor = _new(GiB + 1)
        spent = time.perf_counter_ns() - start
        tensor.fill_(1)
        del tensor
        cupyx.zeros_pinned(GiB + 1, "uint8")
        _new(GiB + 1).fill_(1)
        held = _resident() - before
        _empty()
        return {"first": spent, "held": held}

    _warm()
    return sample


def ragged() -> Sample:
    """Batches of 50 to 250 MiB are filled and copied, four ahead of their use."""

    def sample() -> Figures:
        sizes, ahead = random.Random(0), collections.deque[Any]()
        before, held, start = _resident(), 0, time.perf_counter_ns()
        for _ in range(40):
            ahead.append(_new(sizes.randint(50 * MiB, 250 * MiB)).fill_(1))
            held = max(held, _resident() - before)
            if len(ahead) > 4:
                ahead.popleft().cuda(non_blocking=True)[0].item()
        spent = time.perf_counter_ns() - start
        ahead.clear()
        _empty()
        return {"time": spent, "held": held}

    _warm()
    return sample


def checkpoint() -> Sample:
    """2 GiB go to new pinned tensors, and again after a pause. Times how long the host blocks."""
    weights = torch.ones(256 * MiB, dtype=torch.uint8, device="cuda")

    def save() -> int:
        start = time.perf_counter_ns()
        state = [weights.to("cpu", non_blocking=True) for _ in range(8)]
        blocked = time.perf_counter_ns() - start
        del state
        torch.cuda.synchronize()
        return blocked

    def sample() -> Figures:
        before, first = _resident(), save()
        time.sleep(1)  # the monitor releases idle memory well within this
        figures: Figures = {"first": first, "again": save(), "held": _resident() - before}
        _empty()
        return figures

    _warm()
    return sample


def copies() -> Sample:
    """64 MiB go to a new pinned tensor and back."""
    batch = torch.ones(64 * MiB, dtype=torch.uint8, device="cuda")

    def there_and_back() -> None:
        batch.copy_(batch.to("cpu", non_blocking=True), non_blocking=True)
        torch.cuda.synchronize()

    return timed(there_and_back, 4, torch.cuda.synchronize)


def reuse() -> Sample:
    return timed(lambda: _new(48 * MiB), 1000, torch.cuda.synchronize)


def torch_pair() -> Sample:
    return timed(lambda: _new(4096), 1000, torch.cuda.synchronize)


def cupy_pair() -> Sample:
    return timed(lambda: cupy.cuda.alloc_pinned_memory(4096), 1000, torch.cuda.synchronize)


def data_loader() -> Sample:
    multiprocessing.current_process().daemon = False  # or it could have no workers
    train = models.trainer(model := models.mlp(1024).cuda(), lambda x: model(x).square().mean())
    loader = torch.utils.data.DataLoader(
        torch.zeros(1, 2048, 1024).expand(100_000, -1, -1),
        None,
        num_workers=4,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    batches = iter(loader)
    return timed(lambda: train(next(batches).cuda(non_blocking=True)), 24, torch.cuda.synchronize)


def offloading() -> Sample:
    """Each saved activation goes to a new pinned tensor."""
    model = torch.nn.Sequential(*(models.mlp(1024) for _ in range(4))).cuda()
    batch = torch.randn(2048, 1024, device="cuda")

    def loss_of() -> Any:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return model(batch).square().mean()

    return timed(models.trainer(model, loss_of), 2, torch.cuda.synchronize)
