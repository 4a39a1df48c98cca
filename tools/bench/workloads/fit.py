"""Plays a recorded job on whichever torch allocator this process has."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import gpu, recorded
from ..worker import Figures, Sample
from .torch_memory import empty_gpu

RATION = 32 << 20
TOUCHED_ABOVE = 1 << 20


def _play(recording: recorded.Recording, give_more: Callable[[], bool]) -> float:
    """The most that the GPU's free memory has fallen by at a step's end, if the job fits."""
    device, stream = torch.device("cuda"), torch.cuda.current_stream()
    blocks: list[Any] = []
    before = least = gpu.free_bytes()

    def allocate(size: int) -> bool:
        try:
            blocks.append(torch.empty((size + 3) // 4, dtype=torch.int32, device=device))
        except RuntimeError as error:  # not every allocator raises OutOfMemoryError
            if "out of memory" not in str(error).lower():
                raise
            return False
        if size > TOUCHED_ABOVE:
            blocks[-1].add_(1)  # keeps the GPU behind the host, as in a real step
        return True

    for kind, number in recording.events:
        if kind == "+":
            while not allocate(number):
                if not give_more():
                    return math.inf
        elif kind == "-":
            blocks[number] = None
        else:
            stream.synchronize()
            least = min(least, gpu.free_bytes())
    return before - least


def _least_room(recording: recorded.Recording) -> float:
    """One pass finds it: the job starts with its live peak, and gets a ration at each failure."""
    count = max(recording.peak // 2 // RATION, 8)
    with gpu.Ballast() as rations:
        for _ in range(count):
            rations.take(RATION)
        with gpu.leaving(recording.peak):
            if _play(recording, rations.give_one) == math.inf:
                return math.inf
        return recording.peak + (count - len(rations.blocks)) * RATION


def measure(path: Path) -> Sample:
    recording = recorded.read(path)

    def sample() -> Figures:
        empty_gpu()
        held = _play(recording, lambda: False)
        empty_gpu()
        return {
            "room": _least_room(recording),
            ("room", "live_bytes"): recording.peak,
            "held": held,
            ("held", "live_bytes"): recording.peak,
        }

    for count in TOUCHED_ABOVE, TOUCHED_ABOVE + 1:  # loading the kernels takes room too
        torch.empty(count, dtype=torch.int32, device="cuda").add_(1)
    empty_gpu()
    return sample
