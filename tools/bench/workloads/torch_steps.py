"""PyTorch work whose shapes repeat."""

from collections.abc import Iterator

import torch

from ..worker import Sample
from . import models
from .timing import timed


def torch_empty() -> Sample:
    device = torch.device("cuda")
    return timed(lambda: torch.empty(1024, device=device), 1000, torch.cuda.synchronize)


def launch_bound_step() -> Sample:
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 12)
    tokens = torch.randn(2, 128, 768, device="cuda")
    step = models.trainer(model, lambda: model(tokens).square().mean())
    return timed(step, 1, torch.cuda.synchronize)


def generation() -> Sample:
    """One token at a time, starting again from the prompt after 128."""
    decoder = models.Decoder(768, 12)

    def generate() -> Iterator[None]:
        while True:
            decoder.start(4, 64)
            for _ in range(128):
                decoder.advance()
                yield

    return timed(generate().__next__, 1, torch.cuda.synchronize)
