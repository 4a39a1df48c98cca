"""Real steps, in which the host runs ahead of the GPU or waits for it each time."""

import collections
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import gpu
from ..jobs import Job
from ..worker import Figures, Sample
from . import models, ragged
from .torch_memory import Meter, empty_gpu, live

TIMED_STEPS = 5
# Seconds. The steps that follow it take longer, so a host that runs ahead hides all of it.
PREPARATION = 0.015
BUSY_KERNEL_CYCLES = 20_000_000  # about 10 ms


def _time(step: Callable[[], object], count: int = TIMED_STEPS) -> tuple[float, float]:
    """Nanoseconds a step, by the GPU's clock and for the host to launch it.

    Events let the timing start behind work that is still queued. Nothing here synchronizes the
    device, since that would tell an allocator what a training loop does not.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    begun = time.perf_counter_ns()
    for _ in range(count):
        step()
    launching = time.perf_counter_ns() - begun
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e6 / count, launching / count


def _after_preparation(step: Callable[[], object]) -> Callable[[], None]:
    def both() -> None:
        time.sleep(PREPARATION)
        step()

    return both


def series(job: Job, batch: float) -> Sample:
    """The first turn goes through the shapes from an empty allocator, and the others go on."""
    shapes = job.shapes(batch)
    ragged.rehearse(job, shapes)

    def turns() -> Iterator[Figures]:
        meter, stream = Meter(), torch.cuda.current_stream()
        model_step, coming = ragged.build(job), itertools.cycle(shapes)

        def step() -> None:
            model_step(*next(coming))

        def step_and_wait() -> None:
            step()
            stream.synchronize()

        cold, _ = _time(step, len(shapes))
        meter.look()
        yield {"cold": cold, "held": meter.peak, ("held", "live_bytes"): live("peak")}
        while True:
            step()  # the others have had the GPU and the processor's caches since the last turn
            ahead, launching = _time(step)
            yield {"ahead": ahead, "launching": launching, "synced": _time(step_and_wait)[0]}

    return turns().__next__


def prepared() -> Sample:
    """The host prepares each batch, of a new size, while the GPU should be working on the last."""
    width, sizes = 2048, random.Random(0).sample(range(64, 97), 7)
    with torch.device(models.DEVICE):
        model = torch.nn.Sequential(*(models.mlp(width) for _ in range(4)))
    train = models.trainer(
        model, lambda size: model(torch.randn(size, 256, width, device="cuda")).square().mean()
    )
    coming = itertools.cycle(sizes)
    step = _after_preparation(lambda: train(next(coming)))

    def sample() -> float:
        step()
        return _time(step)[0]

    _time(step, len(sizes))
    return sample


def full_gpu() -> Sample:
    """A step of fixed shapes, beside weights that leave a fiftieth of the GPU free.

    The allocator holds the weights, so each turn needs the GPU to itself and starts anew.
    """

    def new(size: int) -> Any:
        return torch.empty(max(size, 0), dtype=torch.uint8, device="cuda")

    def measure() -> Figures:
        # Most of them come first, or the step would be placed as on an empty GPU.
        weights = [new(gpu.free_bytes() - (30 << 30))]
        gpt = models.gpt(768, layers=12)

        def step() -> None:
            gpt(16, 1024)

        _time(step, 3)
        free, total = torch.cuda.mem_get_info()
        weights.append(new(free - total // 50))
        step()
        step()
        ahead, _ = _time(step)
        step()
        return {"ahead": ahead, "prepared": _time(_after_preparation(step))[0]}

    def sample() -> Figures:
        figures = measure()
        empty_gpu()
        return figures

    models.gpt(768)(1, 1024)
    empty_gpu()
    return sample


def busy_decoding() -> Sample:
    """Tokens are read one by one and the caches grow, while a second stream never falls idle."""
    decoder, side, tokens = models.Decoder(1024, 12), torch.cuda.Stream(), 32
    queued = collections.deque[Any]()

    def token() -> None:
        while queued and queued[0].query():
            queued.popleft()
        for _ in range(2 - len(queued)):
            with torch.cuda.stream(side):
                torch.cuda._sleep(BUSY_KERNEL_CYCLES)
            queued.append(side.record_event())
        decoder.advance()
        decoder.tokens[0, 0].item()

    def turns() -> Iterator[float]:
        while True:
            decoder.start(32, 256)
            for _ in range(8):  # the native allocator's memory grows with each
                token()
                spent, _ = _time(token, tokens)
                side.synchronize()
                yield spent

    sample = turns().__next__
    sample()
    return sample
