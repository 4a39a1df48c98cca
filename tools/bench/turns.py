"""Has the contenders take turns on the GPU. One that fails drops out of that row alone."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .results import Results
from .worker import TIMEOUT, Worker


@dataclass
class Bench:
    results: Results
    gpu_bytes: int
    rounds: int
    job_words: list[str] = field(default_factory=list)
    recordings: dict[str, Path] = field(default_factory=dict)

    def choose(self, jobs: Collection[str]) -> list[str]:
        """Those that were asked for, or else all."""
        return [job for job in jobs if any(word in job for word in self.job_words)] or list(jobs)

    def gather(self, row: str, workers: list[Worker], timeout: int = TIMEOUT) -> dict[Worker, Any]:
        """The answers of those that did what they were sent."""
        answers = {}
        for worker in workers:
            try:
                answers[worker] = worker.receive(timeout)
            except RuntimeError as error:
                self.results.fail(row, error)
        return answers

    def tell(self, row: str, workers: list[Worker], *call: Any) -> dict[Worker, Any]:
        for worker in workers:
            worker.send(*call)
        return self.gather(row, workers)

    def _turn(self, row: str, worker: Worker) -> bool:
        answers = self.tell(row, [worker], "worker.sample")
        figures = answers.get(worker, {})
        if not isinstance(figures, dict):
            self.results.add(row, worker.name, figures)
            return True
        for key, value in figures.items():
            figure, name = key if isinstance(key, tuple) else (key, worker.name)
            self.results.add(f"{row}_{figure}", name, value)
        return bool(answers)

    def take_turns(self, row: str, ready: list[Worker], turns: int) -> None:
        """Each is cleared after its last turn, so with one turn it has the GPU to itself."""
        ready = list(ready)
        ours = [worker for worker in ready if worker.name == "unipool"]
        before = self.tell(row, ours, "worker.counters")
        for turn in range(turns):
            for worker in ready[:: -1 if turn % 2 else 1]:
                if not self._turn(row, worker):
                    ready.remove(worker)
                elif turn == turns - 1:
                    self.tell(row, [worker], "worker.clear")
        ours = [worker for worker in before if worker in ready]
        for worker, after in self.tell(row, ours, "worker.counters").items():
            hits, misses = (after[name] - before[worker][name] for name in ("hits", "misses"))
            self.results.cache[row] = {"hit_rate": hits / max(hits + misses, 1), "misses": misses}

    def compare(self, row: str, workers: list[Worker], turns: int, *workload: Any) -> None:
        ready = self.tell(row, workers, "worker.prepare", *workload)
        self.take_turns(row, list(ready), turns)
        self.results.publish()
