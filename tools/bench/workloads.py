"""The work. Each function sets itself up, and returns what takes one sample."""

import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import unipool

# Gives the row's figure, or those of several rows by name.
Sample = Callable[[], Any]

# Called in each training step, when all of its activations are live.
_probes: list[Callable[[], None]] = []


def _timed(step: Callable[[], object], repeats: int, synchronize: Callable[[], object]) -> Sample:
    def sample() -> float:
        step()  # the other contenders have had the processor's caches since the last turn
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        synchronize()
        return (time.perf_counter() - start) / repeats * 1e9

    sample()
    return sample


def _trainer(model: Any, loss_of: Callable[..., Any]) -> Callable[..., None]:
    import torch

    optimizer = torch.optim.AdamW(model.parameters())

    def step(*batch: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(*batch)
        for probe in _probes:
            probe()
        loss.backward()
        optimizer.step()

    return step


def _gpt2() -> Any:
    import torch
    import transformers

    # cuDNN compiles a plan for each new shape, which would hide everything else.
    torch.backends.cuda.enable_cudnn_sdp(False)
    transformers.logging.set_verbosity_error()
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def _gpt2_trainer() -> Callable[[int, int], None]:
    import torch

    model = _gpt2()

    def loss_of(sequences: int, length: int) -> Any:
        tokens = torch.randint(50257, (sequences, length), device="cuda")
        return model(tokens, labels=tokens).loss

    return _trainer(model, loss_of)


def torch_empty() -> Sample:
    import torch

    device = torch.device("cuda")
    return _timed(lambda: torch.empty(1024, device=device), 1000, torch.cuda.synchronize)


def launch_bound_step() -> Sample:
    import torch

    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 12)
    tokens = torch.randn(2, 128, 768, device="cuda")
    return _timed(_trainer(model, lambda: model(tokens).square().mean()), 1, torch.cuda.synchronize)


def resnet_step() -> Sample:
    import torch
    import torchvision

    model, images = (
        torchvision.models.resnet50().cuda(),
        torch.randn(16, 3, 224, 224, device="cuda"),
    )
    return _timed(_trainer(model, lambda: model(images).square().mean()), 1, torch.cuda.synchronize)


def compute_bound_step() -> Sample:
    import torch

    nothing()
    step, sequences = _gpt2_trainer(), torch.cuda.mem_get_info()[1] // (9 << 30)  # room for five
    return _timed(lambda: step(sequences, 1024), 3, torch.cuda.synchronize)


def generation() -> Sample:
    """One token at a time, starting again from the prompt after 128."""
    import torch

    model = _gpt2().eval().requires_grad_(False)
    prompt = torch.randint(50257, (4, 64), device="cuda")

    def generate() -> Iterator[None]:
        while True:
            tokens, past = prompt, None
            for _ in range(128):
                result = model(tokens, past_key_values=past, use_cache=True)
                tokens, past = result.logits[:, -1:].argmax(-1), result.past_key_values
                yield

    return _timed(generate().__next__, 1, torch.cuda.synchronize)


def cupy_empty() -> Sample:
    import cupy

    return _timed(lambda: cupy.empty(1024, cupy.float32), 1000, cupy.cuda.Device().synchronize)


def cupy_allocator_alone() -> Sample:
    import cupy

    return _timed(lambda: cupy.cuda.alloc(4096), 1000, cupy.cuda.Device().synchronize)


def cupy_small_operations() -> Sample:
    import cupy

    a, b = cupy.ones(1000, "float32"), cupy.ones(1000, "float32")
    return _timed(lambda: cupy.sqrt(a * b + a) - b, 100, cupy.cuda.Device().synchronize)


def _growth_of_card(steps: Callable[[Callable[[], None]], None]) -> float:
    """The most that the card's free memory fell, whoever took it."""
    import torch

    torch.zeros(1, device="cuda")
    seen = [torch.cuda.mem_get_info()[0]]
    steps(lambda: seen.append(torch.cuda.mem_get_info()[0]))
    return float(seen[0] - min(seen))


def ragged() -> Sample:
    """Each sample trains on another series of shapes, from an empty cache, and leaves it empty."""
    import torch

    series = map(random.Random, itertools.count())

    def train(batches: list[tuple[int, int]]) -> dict[str, float]:
        figures = {}

        def steps(look: Callable[[], None]) -> None:
            step = _gpt2_trainer()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for sequences, length in batches:
                step(sequences, length)
                look()
            torch.cuda.synchronize()
            figures["ragged_step"] = (time.perf_counter() - start) / len(batches) * 1e9

        figures["ragged_held"] = _growth_of_card(steps)
        gc.collect()
        nothing()
        return figures

    def sample() -> dict[str, float]:
        shapes = next(series)
        return train([(shapes.randint(4, 24), shapes.randint(128, 1024)) for _ in range(40)])

    train([(4, 128), (8, 512)])  # small, since all contenders warm up at once
    return sample


def nothing() -> Sample:
    import torch

    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return lambda: 0


def ballast() -> Sample:
    """Leaves 24 GiB of the card, so that searching for the largest batch is quick."""
    import torch

    held = torch.empty(
        max(torch.cuda.mem_get_info()[0] - (24 << 30), 0), dtype=torch.uint8, device="cuda"
    )
    return lambda: held.nbytes


def largest_batch() -> Sample:
    """In sequences of 256 tokens."""
    import torch

    def sample() -> float:
        step = _gpt2_trainer()
        step(1, 256)
        fits, fails = 1, 129
        while fails - fits > 1:
            middle = (fits + fails) // 2
            torch.cuda.empty_cache()
            try:
                step(middle, 256)
                step(middle, 256)
                fits = middle
            except torch.OutOfMemoryError:
                fails = middle
        return fits

    return sample


def pipeline_held() -> Sample:
    import cupy
    import jax
    import torch

    rows = torch.cuda.mem_get_info()[1] // 60 // 4096
    layers = [torch.nn.Linear(1024, 1024), torch.nn.GELU()]
    model = torch.nn.Sequential(*layers * 8).cuda()
    train = _trainer(model, lambda batch: model(batch).float().square().mean())
    score = jax.jit(lambda x: jax.numpy.stack([jax.numpy.tanh(x * k) for k in range(8)]))

    def lap(count: int, look: Callable[[], None]) -> None:
        signals = cupy.random.rand(count * 3, 1024, dtype="float32")
        features = cupy.log1p(cupy.abs(signals - signals.mean(0)))[:count].copy()
        del signals
        look()
        train(torch.from_dlpack(features))
        torch.cuda.synchronize()
        look()
        score(jax.numpy.from_dlpack(features)).block_until_ready()
        look()

    def steps(look: Callable[[], None]) -> None:
        for share in (1.0, 0.7, 1.0, 0.7, 1.0):
            lap(int(rows * share), look)

    lap(256, lambda: None)  # what the libraries load is not the allocator's
    return lambda: _growth_of_card(steps)


def _lap(fresh: bool) -> Sample:
    import cupy
    import jax
    import torch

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

    def sample() -> float:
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

    sample()
    return sample


def lap() -> Sample:
    """torch, CuPy and JAX each allocate, fill and free 65% of the card."""
    return _lap(fresh=True)


def lap_fills_alone() -> Sample:
    return _lap(fresh=False)


def counters() -> dict[str, int]:
    stats = unipool.stats()
    return {name: getattr(stats, name) for name in ("hits", "misses", "used_peak")}


def rounding(sample: Sample) -> dict[str, int]:
    """Takes one more sample, untimed, and gives the moment that lost the most to rounding."""
    seen = [unipool.stats()]
    _probes.append(lambda: seen.append(unipool.stats()))
    sample()
    _probes.clear()
    worst = max(seen, key=lambda stats: stats.rounding)
    return {"rounding": worst.rounding, "allocated": worst.allocated}
