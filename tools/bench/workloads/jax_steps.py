"""JAX work. Its own allocator never gives memory back, so each job has a process to itself."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import numpy

from .. import gpu
from ..worker import Figures, Sample

WIDTH, LAYERS = 1024, 30


def _turns(start: Callable[[], Any], step: Callable[[Any], Any], steps: int) -> Sample:
    """The first turn is not timed, since it grows the allocator and may compile."""
    jax.block_until_ready(numpy.ones(1))

    def turns() -> Iterator[Figures]:
        meter, warm = gpu.Meter(), False
        state = jax.block_until_ready(start())
        while True:
            begun = time.perf_counter_ns()
            for _ in range(steps):
                state = step(state)
            meter.look()  # while the steps may still be queued
            jax.block_until_ready(state)
            spent = time.perf_counter_ns() - begun
            meter.look()
            yield {"held": meter.peak, "step": spent / steps} if warm else {}
            warm = True
            meter.resume()

    return turns().__next__


def _loss(layers: Any, x: Any) -> Any:
    for weights, bias in layers:
        x = x + numpy.tanh(x @ weights + bias)
    return numpy.square(x).mean()


def _descend(layers: Any, batch: Any) -> Any:
    slopes = jax.grad(_loss)(layers, batch)
    return jax.tree.map(lambda value, slope: value - 1e-6 * slope, layers, slopes)


def _training(gpu_bytes: int, share: float, donate: bool, block: bool) -> Sample:
    """About `share` of the GPU is temporaries: two saved arrays a layer."""
    rows = int(share * gpu_bytes) // (LAYERS * 2 * WIDTH * 4)

    def start() -> Any:
        layers = [
            (numpy.full((WIDTH, WIDTH), 1e-4, "float32"), numpy.zeros(WIDTH)) for _ in range(LAYERS)
        ]
        return layers, numpy.ones((rows, WIDTH))

    traced = jax.jit(_descend, donate_argnums=(0,) if donate else ())
    descend = traced.lower(*jax.eval_shape(start)).compile()

    def step(state: Any) -> Any:
        layers = descend(*state)
        return jax.block_until_ready(layers) if block else layers, state[1]

    return _turns(start, step, 3 if block else 6)


donated = functools.partial(_training, share=0.05, donate=True, block=True)
never_blocking = functools.partial(_training, share=0.2, donate=False, block=False)


def eager(gpu_bytes: int) -> Sample:
    """Operations outside jit, on arrays from 4 KiB to a two-hundredth of the GPU."""
    counts = 1, 300, gpu_bytes // 200 // (4 * WIDTH)

    def step(arrays: Any) -> Any:
        return [numpy.tanh(x * x + x) - x for x in arrays]

    return _turns(lambda: [numpy.ones((rows, WIDTH)) for rows in counts], step, 10)
