"""Empties and reads PyTorch's allocator, whichever it is."""

import gc

import torch

from .. import gpu


def empty_gpu() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def live(moment: str) -> int:
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{moment}"])


class Meter(gpu.Meter):
    """Starts from an empty allocator, whose own peak covers what happens between two looks."""

    def __init__(self) -> None:
        empty_gpu()
        torch.cuda.reset_peak_memory_stats()
        self._reserved = torch.cuda.memory_reserved()
        super().__init__()

    def look(self) -> None:
        super().look()
        self.peak = max(self.peak, torch.cuda.max_memory_reserved() - self._reserved)
