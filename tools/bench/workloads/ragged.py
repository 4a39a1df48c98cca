"""Runs a ragged job on whichever torch allocator this process has."""

import math
import time
from collections.abc import Iterator

import torch

from .. import gpu
from ..jobs import SIDE_STREAM_STEPS_A_TURN, SIDE_STREAMS, Job, Shape
from ..worker import Figures, Sample
from . import models, side_streams
from .torch_memory import Meter, empty_gpu, live


def build(job: Job) -> models.Step:
    source = side_streams if job in SIDE_STREAMS else models
    step: models.Step = getattr(source, job.kind)(job.width)
    return step


def rehearse(job: Job, shapes: list[Shape]) -> int:
    """Loads these shapes' kernels and plans, and gives the most bytes that were live."""
    torch.cuda.reset_peak_memory_stats()
    step = build(job)
    for shape in shapes:
        step(*shape)
    del step
    empty_gpu()
    return live("peak")


def fit_batch(job: Job, peak: float) -> float:
    """The batch at which about `peak` bytes are live in the series' largest step.

    Part of a step's memory does not grow with the batch, so each guess falls short of the answer.
    """
    per_million, length = max(job.shapes(1e6), key=math.prod)
    step, count = build(job), 4.0
    step(1, length)  # makes the optimizer's state
    for _ in range(5):
        count = max(round(count), 1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step(count, length)
        growth = (peak - live("current")) / (live("peak") - live("current"))
        count *= growth
        if abs(growth - 1) < 0.25:
            break
    del step
    empty_gpu()
    return count * 1e6 / per_million


def _two_passes(job: Job, shapes: list[Shape], steps_a_turn: int) -> Iterator[Figures]:
    """Goes through the series twice from an empty allocator, and gives the time of a mean step."""
    meter = Meter()
    spent: list[int] = []
    step = build(job)
    for first in [*range(0, len(shapes), steps_a_turn)] * 2:
        if spent:
            yield {}
            meter.resume()
        torch.cuda.synchronize()
        start = time.perf_counter_ns()
        for shape in shapes[first : first + steps_a_turn]:
            step(*shape)
        torch.cuda.synchronize()
        spent.append(time.perf_counter_ns() - start)
        meter.look()
    yield {
        "held": meter.peak,
        ("held", "live_bytes"): live("peak"),
        "whole": sum(spent) / (2 * len(shapes)),
        "steady": sum(spent[len(spent) // 2 :]) / len(shapes),
    }


def in_turns(job: Job, batch: float) -> Sample:
    shapes = job.shapes(batch)
    rehearse(job, shapes)
    return _two_passes(job, shapes, SIDE_STREAM_STEPS_A_TURN).__next__


def in_room(job: Job, batch: float, room: float) -> Sample:
    """In one turn, on a GPU that is cut down to `room` bytes."""
    shapes = job.shapes(batch)

    def alone() -> Figures:
        if job.kind == "convolution":  # cuDNN makes a plan for each shape
            rehearse(job, shapes)
        with gpu.leaving(room):
            try:
                *_, figures = _two_passes(job, shapes, len(shapes))
            except torch.OutOfMemoryError:
                figures = {"held": math.inf, "whole": math.inf, "steady": math.inf}
        return figures

    rehearse(job, job.shapes(batch / 8, 3))  # small, since all contenders do this at once
    return alone
