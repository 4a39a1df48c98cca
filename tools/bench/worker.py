"""One contender in its own process, which does what it is asked and otherwise sleeps."""

import contextlib
import gc
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

from . import contenders, workloads


def _serve(pipe: Connection, name: str, framework: str, preload: tuple[str, ...]) -> None:
    contenders.switch_on(name, framework)
    for module in preload:
        __import__(module)
    samplers: dict[str, workloads.Sample] = {}
    while True:
        request, row = pipe.recv()
        try:
            if request == "prepare":
                samplers.clear()
                gc.unfreeze()
                gc.collect()
                samplers[row] = getattr(workloads, row)()
                # Collections of the frameworks' own objects would land on random samples.
                gc.freeze()
                pipe.send(None)
            elif request == "sample":
                pipe.send(samplers[row]())
            elif request == "rounding":
                pipe.send(workloads.rounding(samplers[row]))
            else:
                pipe.send(workloads.counters())
        except Exception as error:
            pipe.send(RuntimeError(f"{name} failed in {row}: {error}"[:400]))


class Worker:
    def __init__(self, name: str, framework: str, *preload: str) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, name, framework, preload), daemon=True
        )
        self._process.start()
        theirs.close()

    def send(self, request: str, row: str = "") -> None:
        with contextlib.suppress(OSError):
            self._pipe.send((request, row))

    def receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"{self.name} has stopped") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def ask(self, request: str, row: str = "") -> Any:
        self.send(request, row)
        return self.receive()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
