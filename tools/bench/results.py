"""The figures taken so far."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path

from . import report

Samples = dict[str, list[float]]


def _in_step(samples: Samples) -> Samples:
    """Those that have a sample from each of unipool's turns."""
    turns = len(samples.get("unipool", []))
    return {
        name: values
        for name, values in samples.items()
        if len(values) == turns and all(0 < value < math.inf for value in values)
    }


def _medians(samples: Samples) -> dict[str, float]:
    """Each sample is set against the others of its turn, which cancels the host's changes of speed.

    It also lets the work differ from turn to turn.
    """
    medians = {name: statistics.median(values) for name, values in samples.items()}
    paired = _in_step(samples)
    levels = [statistics.geometric_mean(turn) for turn in zip(*paired.values(), strict=True)]
    if len(paired) > 1 and len(levels) > 1:
        for name, values in paired.items():
            shares = [value / level for value, level in zip(values, levels, strict=True)]
            medians[name] = statistics.median(shares) * statistics.median(levels)
    return medians


def _noise(samples: Samples) -> float | None:
    """The relative standard error of unipool's ratio to the fastest of the others."""
    paired = _in_step(samples)
    ours = paired.pop("unipool", [])
    if len(ours) < 4 or not paired:
        return None
    theirs = min(paired.values(), key=statistics.median)
    ratios = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
    middle = statistics.median(ratios)
    deviation = statistics.median(abs(ratio - middle) for ratio in ratios)
    # For normal noise, this factor turns a median deviation into the error of a median.
    return 1.86 * deviation / math.sqrt(len(ratios))


class Results:
    """Printed and saved after each row, so that an interrupted run keeps what it has measured."""

    def __init__(self, gpu: str, path: Path) -> None:
        self.gpu, self.path = gpu, path
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.cache: dict[str, dict[str, float]] = {}
        self.errors: list[str] = []
        self._printed = 0

    def add(self, row: str, contender: str, value: float) -> None:
        self.samples[row][contender].append(value)

    def fail(self, row: str, error: Exception) -> None:
        self.errors.append(f"{row}: {error}")
        print(self.errors[-1], flush=True)

    def medians(self) -> report.Medians:
        """Of memory, the most that was held."""
        return {
            row: {name: max(values) for name, values in by_name.items()}
            if report.is_memory(row)
            else _medians(by_name)
            for row, by_name in self.samples.items()
        }

    def publish(self) -> None:
        medians = self.medians()
        for row in list(medians)[self._printed :]:
            noise = None if report.is_memory(row) else _noise(self.samples[row])
            print(report.line(row, medians[row], noise), flush=True)
        self._printed = len(medians)
        record = {
            "gpu": self.gpu,
            "medians": medians,
            "cache": self.cache,
            "errors": self.errors,
            "samples": self.samples,
        }
        self.path.write_text(json.dumps(record))
