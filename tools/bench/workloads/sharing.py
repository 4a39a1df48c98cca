"""Several frameworks in one process."""

import time
from collections.abc import Callable
from typing import Any

import cupy
import jax
import torch

from .. import gpu
from ..worker import Figures, Sample
from . import models
from .torch_memory import Meter


def _features(rows: int) -> Any:
    signals = cupy.random.rand(rows * 3, 1024, dtype="float32")
    return cupy.log1p(cupy.abs(signals - signals.mean(0)))[:rows].copy()


def graph_and_cupy() -> Sample:
    """A captured inference and CuPy's preprocessing, of about the same size, take turns."""
    rows = torch.cuda.mem_get_info()[1] // 200 // 4096
    model = torch.nn.Sequential(*(models.mlp(1024) for _ in range(4)))
    model.to("cuda", torch.bfloat16).requires_grad_(False)

    def sample() -> Figures:
        meter, graph = Meter(), torch.cuda.CUDAGraph()
        batch = torch.zeros(2 * rows, 1024, dtype=torch.bfloat16, device="cuda")
        with torch.cuda.graph(graph):
            result = model(batch)
        meter.look()
        inference = meter.peak
        for _ in range(3):
            graph.replay()
            result.sum().item()
            _features(rows)
            cupy.cuda.Device().synchronize()
            meter.look()
        return {"held": meter.peak, "larger_part_held": max(inference, meter.peak - inference)}

    # What the libraries load is not the allocator's.
    model(torch.zeros(2 * rows, 1024, dtype=torch.bfloat16, device="cuda")).sum().item()
    _features(256)
    return sample


def pipeline() -> Sample:
    """CuPy prepares a batch, torch trains on it and JAX scores it."""
    rows = torch.cuda.mem_get_info()[1] // 60 // 4096
    layers = [torch.nn.Linear(1024, 1024), torch.nn.GELU()]
    model = torch.nn.Sequential(*layers * 8).cuda()
    train = models.trainer(model, lambda batch: model(batch).float().square().mean())
    score = jax.jit(lambda x: jax.numpy.stack([jax.numpy.tanh(x * k) for k in range(8)]))

    def lap(count: int, look: Callable[[], None], synced: bool = False) -> None:
        features = _features(count)
        if synced:
            torch.cuda.synchronize()
        look()
        train(torch.from_dlpack(features))
        torch.cuda.synchronize()
        look()
        score(jax.numpy.from_dlpack(features)).block_until_ready()
        look()

    def sample() -> Figures:
        meter = gpu.Meter()
        figures: Figures = {}
        # Unless the program waits, torch allocates while CuPy's kernels still use what CuPy freed.
        for name, synced in (("synced_held", True), ("held", False)):
            for share in (1.0, 0.7, 1.0, 0.7, 1.0):
                lap(int(rows * share), meter.look, synced)
            figures[name] = meter.peak
        return figures

    lap(256, lambda: None)
    return sample


def lap() -> Sample:
    """torch, CuPy and JAX each allocate, fill and free 65% of the GPU."""
    size = int(0.65 * torch.cuda.mem_get_info()[1]) // 4096
    makers: list[Callable[[], Any]] = [
        lambda: torch.empty(size, 1024, device="cuda"),
        lambda: cupy.empty((size, 1024), "float32"),
    ]
    fills: list[Callable[[Any], object]] = [
        lambda x: x.fill_(1),
        lambda x: x.data.memset_async(1, x.nbytes),
    ]
    refill = jax.jit(lambda x: jax.numpy.ones_like(x), donate_argnums=0, keep_unused=True)

    def run(fresh: bool) -> float:
        spent = 0.0
        for make, fill in zip(makers, fills, strict=True):
            array = None if fresh else make()
            start = time.perf_counter()
            fill(make() if fresh else array)
            torch.cuda.synchronize()
            spent += time.perf_counter() - start
            del array
        array = None if fresh else jax.numpy.ones((size, 1024)).block_until_ready()
        start = time.perf_counter()
        (jax.numpy.ones((size, 1024)) if fresh else refill(array)).block_until_ready()
        return (spent + time.perf_counter() - start) * 1e9

    def sample() -> Figures:
        return {"time": run(fresh=True), ("time", "fills_alone"): run(fresh=False)}

    sample()
    return sample
