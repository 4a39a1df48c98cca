"""Sleep and wake, against a plain pinned copy and against doing it by hand. Times are per GiB."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

import unipool

from .. import gpu
from ..worker import Figures, Sample
from . import models, torch_steps
from .timing import nanoseconds

GiB = 1 << 30
SHARE_OF_GPU = 0.4
# A layer of a language model with seven billion parameters, in 16 bits.
LAYER = [*[32 << 20] * 4, *[86 << 20] * 3, *[8 << 10] * 2]


def _weights() -> list[Any]:
    sizes = LAYER * int(SHARE_OF_GPU * unipool.stats().device_total / sum(LAYER))
    return [torch.ones(each, dtype=torch.uint8, device="cuda") for each in sizes]


def _timer(weights: list[Any]) -> Callable[[Callable[[], object]], float]:
    size = sum(map(len, weights))
    return lambda work: nanoseconds(work, torch.cuda.synchronize) * GiB / size


def dropped() -> Sample:
    """With keep=False."""
    with unipool.region("dropped"):
        weights = _weights()

    def sample() -> Figures:
        per_gib, before = _timer(weights), gpu.free_bytes()
        sleep = per_gib(lambda: unipool.sleep("dropped", keep=False))
        returned, size = gpu.free_bytes() - before, sum(map(len, weights))
        return {
            "sleep_time": sleep,
            ("sleep_time", "allowance"): 5e6,
            "wake_time": per_gib(lambda: unipool.wake("dropped")),
            ("wake_time", "allowance"): 5e6,
            "room": size,
            ("room", "returned"): returned,
        }

    return sample


def kept() -> Sample:
    """Only the first sample has to pin. It also moves ten layers by hand, at a second a GiB."""
    with unipool.region("kept"):
        weights = _weights()
    per_gib, samples = _timer(weights), itertools.count()
    there = torch.empty(GiB, dtype=torch.uint8, device="cuda")
    here = torch.empty(GiB, dtype=torch.uint8, pin_memory=True)

    def first() -> Figures:
        copies: list[Any] = []
        figures: Figures = {"first": per_gib(lambda: unipool.sleep("kept"))}
        unipool.wake("kept")
        few = weights[: 10 * len(LAYER)]
        by_hand = _timer(few)(lambda: copies.extend(each.cpu() for each in few))
        figures["first", "by_hand"] = figures["sleep_time", "by_hand"] = by_hand
        figures["wake_time", "by_hand"] = _timer(few)(lambda: [each.cuda() for each in copies])
        return figures

    def sample() -> Figures:
        return (first() if next(samples) == 0 else {}) | {
            "sleep_time": per_gib(lambda: unipool.sleep("kept")),
            ("sleep_time", "pinned_copy"): nanoseconds(
                lambda: here.copy_(there), torch.cuda.synchronize
            ),
            "wake_time": per_gib(lambda: unipool.wake("kept")),
            ("wake_time", "pinned_copy"): nanoseconds(
                lambda: there.copy_(here), torch.cuda.synchronize
            ),
        }

    return sample


def graphs() -> Sample:
    """A model's graphs for 16 batch sizes sleep and wake, or are captured again. Not per GiB."""
    model = torch.nn.Sequential(*(models.mlp(1024) for _ in range(24))).cuda().requires_grad_(False)
    batch = torch.ones(16 * 256, 1024, device="cuda")

    def capture() -> list[Any]:
        pool = torch.cuda.graph_pool_handle()
        captured = [torch.cuda.CUDAGraph() for _ in range(16)]
        for index, graph in enumerate(captured):
            with torch.cuda.graph(graph, pool):
                model(batch[index * 256 :])
        return captured

    model(batch)
    with unipool.region("graphs"):
        captured = capture()

    def there_and_back() -> None:
        unipool.sleep("graphs", keep=False)
        unipool.wake("graphs")

    def sample() -> Figures:
        again: list[Any] = []  # so that destroying them is not timed
        figures: Figures = {
            "time": nanoseconds(there_and_back, torch.cuda.synchronize),
            ("time", "capturing_again"): nanoseconds(
                lambda: again.extend(capture()), torch.cuda.synchronize
            ),
        }
        captured[0].replay()
        return figures

    return sample


def step() -> Sample:
    """A launch-bound step, which shows the allocator's time most."""
    with unipool.region("step"):
        sample = torch_steps.launch_bound_step()
    return unipool.region("step")(sample)
