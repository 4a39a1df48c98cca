"""Runs each group of rows, with the contenders taking turns."""

import itertools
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


class Results:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.cache: dict[str, dict[str, float]] = {}
        self.errors: list[str] = []

    def medians(self) -> dict[str, dict[str, float]]:
        return {
            row: {name: statistics.median(values) for name, values in by_name.items() if values}
            for row, by_name in self.samples.items()
        }

    def _prepare(self, row: str, workers: list[Worker], together: bool) -> list[Worker]:
        ready = []
        for worker in workers if together else ():
            worker.send("prepare", row)
        for worker in workers:
            try:
                worker.receive() if together else worker.ask("prepare", row)
                ready.append(worker)
            except RuntimeError as error:
                self.errors.append(str(error))
        return ready

    def take_turns(
        self, row: str, workers: list[Worker], rounds: int, together: bool = True
    ) -> None:
        started = time.monotonic()
        workers = self._prepare(row, workers, together)
        ours = [worker for worker in workers if worker.name == "unipool"]
        before = [worker.ask("counters") for worker in ours]
        for round_number in range(max(rounds, 1)):
            for worker in workers if round_number % 2 else workers[::-1]:
                try:
                    self.samples[row][worker.name].append(worker.ask("sample", row))
                except RuntimeError as error:
                    self.errors.append(str(error))
        for worker, start in zip(ours, before, strict=True):
            end = worker.ask("counters")
            hits, misses = (end[name] - start[name] for name in ("hits", "misses"))
            self.cache[row] = {
                "hit_rate": hits / max(hits + misses, 1),
                "rounding": end["rounding"],
                "allocated": end["allocated"],
            }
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
            self.samples[row][name].append(float(value))


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        worker.stop()


def calls(results: Results) -> None:
    results.run_calls()


def torch(results: Results) -> None:
    workers = [Worker(name, "torch", "torch", "torchvision", GPT2) for name in contenders.TORCH]
    for row in ("torch_empty", "launch_bound_step", "generation"):
        results.take_turns(row, workers, results.rounds)
    results.take_turns("resnet_step", workers, results.rounds // 2)
    results.take_turns("compute_bound_step", workers, results.rounds // 6, together=False)
    _stop(workers)


def cupy(results: Results) -> None:
    workers = [Worker(name, "cupy", "cupy") for name in contenders.CUPY]
    for row in ("cupy_empty", "cupy_small_operations"):
        results.take_turns(row, workers, results.rounds)
    _stop(workers)


def _alone(results: Results, rows: list[str], workers: list[Worker]) -> None:
    """Each contender has the card to itself, from a fresh start."""
    for worker in workers:
        for row in rows:
            results.take_turns(row, [worker], 1)
        if worker.name == "unipool_no_cache":
            # With no cache, the driver's count of used bytes is the three frameworks' live bytes.
            results.samples[rows[0]]["live_bytes"].append(worker.ask("counters")["used_peak"])
        worker.stop()


def _gpt2_workers() -> list[Worker]:
    return [Worker(name, "torch", "torch", GPT2) for name in contenders.TORCH[:4]]


def memory(results: Results) -> None:
    # All are started now, so that their imports overlap.
    ragged, largest, ballast = _gpt2_workers(), _gpt2_workers(), Worker("native", "torch", "torch")
    pipeline = [
        Worker(name, "", "torch", "cupy", "jax")
        for name in ("separate_pools", "unipool", "unipool_no_cache")
    ]
    _alone(results, ["ragged_held", "ragged_step"], ragged)
    _alone(results, ["pipeline_held"], pipeline)
    ballast.ask("prepare", "ballast")
    _alone(results, ["largest_batch"], largest)
    ballast.stop()


def lap(results: Results) -> None:
    worker = Worker("unipool", "", "torch", "cupy", "jax")
    for row, name in [("lap", "unipool"), ("lap_fills_alone", "fills_alone")] * 2:
        worker.ask("prepare", row)
        results.samples["lap"][name] += [worker.ask("sample", row) for _ in range(5)]
    worker.stop()


def startup(results: Results) -> None:
    program = "import time; t = time.perf_counter_ns(); import unipool; unipool.install(); print(time.perf_counter_ns() - t)"
    for _ in range(results.rounds):
        results.samples["install"]["unipool"].append(
            float(subprocess.check_output([sys.executable, "-c", program]))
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


GROUPS = {group.__name__: group for group in (calls, torch, cupy, memory, lap, startup)}
