"""One contender in its own process, which does what it is asked and otherwise sleeps."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import unipool

from . import gpu
from .contenders import Contender

TIMEOUT = 90  # seconds; pinning 40% of a large GPU takes half of that
TIMEOUT_AT_START = 300  # a first start compiles unipool's allocator for torch
MOST_LOSSES = 2  # in a group, since each crash or hang costs many seconds

# By name. One keyed (name, reference) is not the contender's, but something to compare it with.
Figures = dict[str | tuple[str, str], float]
Sample = Callable[[], Figures | float]

_prepared: list[Sample] = []


def _find(name: str) -> Any:
    module, function = name.rsplit(".", 1)
    return getattr(importlib.import_module(f".{module}", __package__), function)


def started() -> None:
    """Answers once the imports are done, and starts no GPU."""


def prepare(workload: str, *arguments: object) -> None:
    _prepared.append(_find(f"workloads.{workload}")(*arguments))


def sample() -> Figures | float:
    return _prepared[-1]()


def clear() -> None:
    """Drops the workload, and gives back all that the frameworks will."""
    _prepared.clear()
    gc.collect()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        _find("workloads.torch_memory.empty_gpu")()
    unipool.trim()


def counters() -> dict[str, int]:
    stats = unipool.stats()
    return {name: getattr(stats, name) for name in ("hits", "misses")}


def _serve(pipe: Connection, contender: Contender) -> None:
    contender.switch_on()
    gc.freeze()  # or collections of the frameworks' own objects would land on random samples
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send(_find(function)(*arguments))
            continue
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            failure = f"{error!r:.300} at {place.filename}:{place.lineno}"
        if not gpu.is_usable():
            sys.exit(failure)
        clear()
        pipe.send(RuntimeError(failure))


class Worker:
    """Calls functions of this package, named as "module.function".

    A dead one starts again, unless it has hung or crashed too often.
    """

    def __init__(self, contender: Contender) -> None:
        self.contender, self.name = contender, contender.name
        self.losses = 0
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self.contender), daemon=True)
        # A library may read its variables as it loads, before any code of the worker's runs.
        ours = os.environ.copy()
        os.environ.update(self.contender.variables)
        try:
            self._process.start()
        finally:
            for name, _ in self.contender.variables:
                del os.environ[name]
            os.environ.update(ours)
        theirs.close()

    def send(self, function: str, *arguments: object) -> None:
        if not self._process.is_alive() and self.losses < MOST_LOSSES:
            self._start()
        with contextlib.suppress(OSError):
            self._pipe.send((function, arguments))

    def receive(self, timeout: int = TIMEOUT) -> Any:
        try:
            if not self._pipe.poll(timeout):
                raise TimeoutError
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            self.stop()
            self.losses += 1
            ended = f"stopped with status {self._process.exitcode}"
            fate = "hung" if isinstance(error, TimeoutError) else ended
            raise RuntimeError(f"{self.name} has {fate}") from None
        if isinstance(answer, Exception):
            raise RuntimeError(f"{self.name} failed: {answer}")
        return answer

    def ask(self, function: str, *arguments: object) -> Any:
        self.send(function, *arguments)
        return self.receive()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
