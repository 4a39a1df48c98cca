"""Patterns that are hard on an allocator: little room, long-lived crumbs and a busy GPU."""

import time
from typing import Any

import torch

import unipool

from .. import gpu
from ..worker import Figures, Sample
from . import models
from .torch_memory import Meter, empty_gpu

MiB, GiB = 1 << 20, 1 << 30


def _new(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def largest_batch() -> Sample:
    """In sequences of 64 tokens. The GPU is cut down so that the search is quick."""
    room = 12 * GiB

    def trains(batch: int) -> bool:
        """From a new model, and for long enough that the blocks settle where they will stay."""
        empty_gpu()
        step = models.gpt(768)
        try:
            for _ in range(10):
                step(batch, 64)
        except torch.OutOfMemoryError:
            return False
        return True

    def search() -> int:
        fits, fails = 1, 513
        while fails - fits > 1:
            middle = (fits + fails) // 2
            fits, fails = (middle, fails) if trains(middle) else (fits, middle)
        empty_gpu()
        return fits

    def sample() -> Figures:
        with gpu.leaving(room):
            fits = search()
        return {"count": fits, "each_held": room / fits}

    models.gpt(768)(32, 64)  # loading kernels takes room too
    empty_gpu()
    return sample


def survivors() -> Sample:
    """Keeps 4 KiB from beside each of many activations, drops those, and trims."""

    def sample() -> Figures:
        meter = Meter()
        pairs = [(_new(24 * MiB), _new(4096)) for _ in range(512)]
        kept = [small for _, small in pairs]
        del pairs
        empty_gpu()
        meter.look()
        return {"held": meter.held, ("held", "allowance"): len(kept) * 4096 + 128 * MiB}

    _new(1)
    return sample


def limit() -> Sample:
    """Fills most of a limit with ever larger blocks, among small ones that live on."""

    def sample() -> Figures:
        meter, kept = Meter(), []
        unipool.install(limit="4GiB")
        try:
            for size in 24 * MiB, 40 * MiB, 80 * MiB, 3 * GiB:
                pairs = [(_new(size), _new(4096)) for _ in range(7 * GiB // 2 // size)]
                kept += [small for _, small in pairs]
                meter.look()
                del pairs
        finally:
            unipool.install(limit="off")
        return {"held": meter.peak, ("held", "limit"): 4 * GiB}

    _new(1)
    return sample


def busy_allocation() -> Sample:
    """The slowest of ten allocations of new sizes, behind half a second of queued work."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda._sleep(1)

    def sample() -> Figures:
        weights = _new(total // 7)
        _new(total // 50)
        torch.cuda.synchronize()
        start, spent = time.perf_counter_ns(), []
        torch.cuda._sleep(1_000_000_000)
        for index in range(10):
            before = time.perf_counter_ns()
            _new(total // 60 - 4096 * index)
            spent.append(time.perf_counter_ns() - before)
        torch.cuda.synchronize()
        queued = time.perf_counter_ns() - start
        del weights
        return {"time": max(spent), ("time", "queued_work"): queued}

    return sample
