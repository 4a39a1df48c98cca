"""The jobs: which model, and on which series of shapes."""

import random
from dataclasses import dataclass

# A batch's count of items, and their length: tokens, a graph's edges or an image's pixels.
Shape = tuple[int, int]


@dataclass(frozen=True)
class Job:
    kind: str
    variant: str
    width: int
    lengths: tuple[int, int]
    steps: int

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.variant}"

    def shapes(self, batch: float, steps: int | None = None) -> list[Shape]:
        """The same series in every process. Each count is between a quarter of `batch` and all."""
        series, least = random.Random(self.name), 1 if self.variant == "fixed" else 0.25
        return [
            (max(round(series.uniform(least, 1) * batch), 1), series.randint(*self.lengths))
            for _ in range(steps or self.steps)
        ]


_MODELS = [
    ("encoder5", 768, (64, 512)),
    ("encoder8", 512, (100, 700)),
    ("gpt", 768, (128, 1024)),
    ("lora", 1024, (96, 768)),
    ("graph", 256, (1000, 8000)),
    ("convolution", 64, (128 * 128, 384 * 384)),
    ("decoding", 1024, (256, 2048)),
    ("experts", 768, (128, 768)),
]

STEPS = [
    *(Job(kind, "ragged", width, lengths, 12) for kind, width, lengths in _MODELS),
    Job("gpt", "fixed", 768, (1024, 1024), 4),
]
TIGHT = [Job(kind, "tight", width, lengths, 8) for kind, width, lengths in _MODELS]

SIDE_STREAMS = [Job(kind, "small", 768, (128, 512), 24) for kind in ("prefetching", "offloading")]
SIDE_STREAM_BATCH = 64
# These jobs are bound by the host, whose speed changes within a second.
SIDE_STREAM_STEPS_A_TURN = 3

JAX = ["donated", "never_blocking", "eager"]
