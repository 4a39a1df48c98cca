"""Runs each group of rows, with the contenders taking turns."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from unipool import _core, _trace

from . import contenders
from .worker import Worker

ROOT = Path(__file__).parents[2]
GPT2 = "transformers.models.gpt2.modeling_gpt2"
RAGGED_SERIES = 5
TURNS_PER_ROUND = {"torch_empty": 10, "launch_bound_step": 4, "generation": 20, "resnet_step": 2}


class Results:
    """Saved after each row, so that an interrupted run keeps what it has measured."""

    def __init__(self, card: str, rounds: int, path: Path) -> None:
        self.card, self.rounds, self.path = card, rounds, path
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.cache: dict[str, dict[str, float]] = {}
        self.errors: list[str] = []

    def add(self, row: str, contender: str, value: float) -> None:
        self.samples[row][contender].append(value)

    def save(self) -> None:
        record = {
            "card": self.card,
            "medians": self.medians(),
            "cache": self.cache,
            "errors": self.errors,
            "samples": self.samples,
        }
        self.path.write_text(json.dumps(record))

    def medians(self) -> dict[str, dict[str, float]]:
        return {
            row: {name: statistics.median(values) for name, values in by_name.items() if values}
            for row, by_name in self.samples.items()
        }

    def _prepare(self, row: str, workers: list[Worker]) -> list[Worker]:
        ready = []
        for worker in workers:
            worker.send("prepare", row)
        for worker in workers:
            try:
                worker.receive()
                ready.append(worker)
            except RuntimeError as error:
                self.errors.append(str(error))
        return ready

    def take_turns(self, row: str, workers: list[Worker], rounds: int) -> None:
        started = time.monotonic()
        workers = self._prepare(row, workers)
        ours = [worker for worker in workers if worker.name == "unipool"]
        before = [worker.ask("counters") for worker in ours]
        for round_number in range(max(rounds, 1)):
            for worker in workers if round_number % 2 else workers[::-1]:
                try:
                    figures = worker.ask("sample", row)
                except RuntimeError as error:
                    self.errors.append(str(error))
                    continue
                by_row = figures if isinstance(figures, dict) else {row: figures}
                for name, value in by_row.items():
                    self.add(name, worker.name, value)
        for worker, start in zip(ours, before, strict=True):
            end = worker.ask("counters")
            hits, misses = (end[name] - start[name] for name in ("hits", "misses"))
            self.cache[row] = {"hit_rate": hits / max(hits + misses, 1)}
            self.cache[row] |= worker.ask("rounding", row)
        self.save()
        print(f"{row} took {time.monotonic() - started:.1f} s", file=sys.stderr)

    def run_calls(self, *arguments: object) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            binary = Path(scratch, "calls")
            linking = [
                f"-L{_core.PACKAGE}",
                f"-Wl,-rpath,{_core.PACKAGE}",
                "-lunipool",
                "-lcuda",
                "-pthread",
            ]
            source = [ROOT / "tools/bench/calls.cc", f"-I{ROOT}", f"-I{ROOT / 'include'}"]
            subprocess.run(
                ["c++", "-std=c++17", "-O2", *map(str, source), *linking, "-o", binary], check=True
            )
            printed = subprocess.check_output(
                [binary, str(self.rounds), *map(str, arguments)], text=True
            )
        for row, name, value in map(str.split, printed.splitlines()):
            self.add(row, name, float(value))


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        worker.stop()


def calls(results: Results) -> None:
    results.run_calls()


def torch(results: Results) -> None:
    workers = [Worker(name, "torch", "torch", "torchvision", GPT2) for name in contenders.TORCH]
    # The host's speed changes within a second, so the turns are short and many.
    for row, turns in TURNS_PER_ROUND.items():
        results.take_turns(row, workers, results.rounds * turns)
    # The card has room for five contenders' large batches.
    _stop([worker for worker in workers if worker.name.startswith("rmm")])
    workers = [worker for worker in workers if not worker.name.startswith("rmm")]
    results.take_turns("compute_bound_step", workers, results.rounds // 4)
    _stop(workers)


def cupy(results: Results) -> None:
    workers = [Worker(name, "cupy", "cupy") for name in contenders.CUPY]
    for row in ("cupy_empty", "cupy_allocator_alone", "cupy_small_operations"):
        results.take_turns(row, workers, results.rounds * 10)
    _stop(workers)


def _share_among_three(results: Results) -> None:
    names = ("separate_pools", "unipool_no_cache", "unipool")
    workers = [Worker(name, "", "torch", "cupy", "jax") for name in names]
    try:
        for worker in workers:
            worker.send("prepare", "pipeline_held")
        for worker in workers:
            worker.receive()
        for worker in workers:
            results.add("pipeline_held", worker.name, worker.ask("sample", "pipeline_held"))
            if worker.name == "unipool_no_cache":
                # With no cache, the driver's used bytes are the three frameworks' live bytes.
                results.add("pipeline_held", "live_bytes", worker.ask("counters")["used_peak"])
            if worker is not workers[-1]:
                worker.stop()
        for row, name in [("lap", "unipool"), ("lap_fills_alone", "fills_alone")] * 2:
            workers[-1].ask("prepare", row)
            for _ in range(4):
                results.add("lap", name, workers[-1].ask("sample", row))
    except RuntimeError as error:
        results.errors.append(str(error))
    _stop(workers)


def memory(results: Results) -> None:
    # Started first, so that their imports overlap the other rows. RMM's pool never gives its memory
    # back, so it could not leave the card to the next contender.
    names = [name for name in contenders.TORCH if not name.startswith("rmm")]
    workers = [Worker(name, "torch", "torch", GPT2) for name in names]
    ballast = Worker("native", "torch", "torch")
    _share_among_three(results)
    results.take_turns("ragged", workers, RAGGED_SERIES)
    ballast.ask("prepare", "ballast")
    for worker in workers:
        worker.ask("prepare", "largest_batch")
        results.add("largest_batch", worker.name, worker.ask("sample", "largest_batch"))
        worker.ask("prepare", "nothing")
    _stop([*workers, ballast])


def startup(results: Results) -> None:
    program = (
        "from time import perf_counter_ns as now; start = now();"
        "import unipool; unipool.install(); print(now() - start)"
    )
    for _ in range(results.rounds):
        results.add(
            "install", "unipool", float(subprocess.check_output([sys.executable, "-c", program]))
        )


def replay(results: Results, trace: str) -> None:
    """Plays the first device's rows from one thread, as fast as it can."""
    live: dict[str, tuple[int, int]] = {}
    streams: dict[str, int] = defaultdict(itertools.count().__next__)
    slots, first_device = itertools.count(), None
    with tempfile.NamedTemporaryFile("w") as script:
        for _, kind, size, _, device, pointer, stream, _ in _trace.read(trace):
            first_device = device if first_device is None else first_device
            if device != first_device or not size or kind not in (_trace.ALLOCATE, _trace.FREE):
                continue
            if pointer in live:
                print(*live.pop(pointer), 0, file=script)
            if kind == _trace.ALLOCATE:
                live[pointer] = next(slots), streams[stream]
                print(*live[pointer], size, file=script)
        if not streams:
            raise ValueError(f"{trace} has no allocations to replay")
        for place in live.values():
            print(*place, 0, file=script)
        script.flush()
        results.run_calls(script.name)


GROUPS = {group.__name__: group for group in (calls, torch, cupy, memory, startup)}
