"""Two processes on GPU 0, alone there, with neighbours=on: transfers, and listening's cost."""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import unipool
from unipool import _core, _options

from . import gpu

SHARE = 0.7
LONGEST_TRANSFER = 1.0
# Timings this close are the same.
NOISE = 1.05
AIM = 1.25
DRIVER_LAPS = 3
ROUNDS, PAIRS = 100, 2000

Run = Callable[..., Any]


def _start() -> None:
    _options.apply({"neighbours": False})
    # The C library's locks are cheaper until a second thread starts, which a real driver sees to.
    threading.Thread().start()
    gpu.free_bytes()
    _core.allocate(1, 0, 0)


def _touch(address: int, size: int) -> None:
    gpu.call("cuMemsetD8Async", c_uint64(address + size - 1), 1, c_size_t(1), None)
    gpu.call("cuStreamSynchronize", None)


def _take_turn(size: int) -> float | None:
    """Seconds until the memory is usable, or None if it is refused. It is left idle."""
    start = time.perf_counter()
    try:
        address = _core.allocate(size, 0, 0)
    except MemoryError:
        return None
    _touch(address, size)
    seconds = time.perf_counter() - start
    _core.free(address, 0)
    return seconds


def _map(size: int) -> float:
    address, pool = c_uint64(), c_void_p(unipool.pool_handle())
    start = time.perf_counter()
    gpu.call("cuMemAllocFromPoolAsync", byref(address), c_size_t(size), pool, None)
    _touch(address.value, size)
    seconds = time.perf_counter() - start
    gpu.call("cuMemFreeAsync", address, None)
    gpu.call("cuStreamSynchronize", None)
    return seconds


def _unmap() -> float:
    start = time.perf_counter()
    gpu.call("cuMemPoolTrimTo", c_void_p(unipool.pool_handle()), c_size_t(0))
    return time.perf_counter() - start


def _time_pair() -> float:
    ptr = c_void_p()
    place, size = byref(ptr), c_size_t(1024)
    alloc, free = _core.library.unipool_alloc, _core.library.unipool_free
    start = time.perf_counter()
    for _ in range(PAIRS):
        alloc(place, size, 0, None)
        free(ptr, None)
    return (time.perf_counter() - start) / PAIRS


def _count_wake_ups() -> int:
    statuses = (path.read_text() for path in Path("/proc/self/task").glob("*/status"))
    (listener,) = (status for status in statuses if "unipool-listen" in status)
    return sum(int(line.split()[1]) for line in listener.splitlines() if "ctxt_switches" in line)


def _time_joining() -> float:
    start = time.perf_counter()
    _options.apply({"neighbours": "on"})
    return time.perf_counter() - start


@contextlib.contextmanager
def _process() -> Iterator[Run]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_start).result()
        yield lambda *call: process.submit(*call).result()


def _verdict(target: str, met: bool) -> bool:
    print(f"  {target}: {'met' if met else 'MISSED'}")
    return met


def _transfers(one: Run, other: Run, size: int, laps: int) -> bool:
    one(_take_turn, size)
    turns = [run(_take_turn, size) for run in [other, one] * laps]
    times = [seconds for seconds in turns if seconds is not None] or [float("inf")]
    one(unipool.trim)
    other(unipool.trim)
    floor = statistics.median(run(_map, size) + run(_unmap) for run in [other, one] * DRIVER_LAPS)
    median = statistics.median(times)
    print(f"Two processes take turns at {size / 2**30:.1f} GiB, {laps} laps")
    print(f"  failures                  {turns.count(None)} of {len(turns)}")
    print(f"  transfer                  {median * 1e3:.1f} ms, at worst {max(times) * 1e3:.1f} ms")
    print(f"  driver's unmap and map    {floor * 1e3:.1f} ms")
    met = None not in turns and max(times) <= LONGEST_TRANSFER
    _verdict(f"must: no failure, and each transfer in {LONGEST_TRANSFER:.0f} s", met)
    _verdict(f"aim: within {AIM} times the driver's time", median <= AIM * floor)
    return met


def _cost(one: Run, control: Run) -> bool:
    """Processes differ anyway, so `one` is set against another before it listens and after."""

    def compare() -> tuple[float, float]:
        rounds = [(one(_time_pair), control(_time_pair)) for _ in range(ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        return ours, ours / theirs

    alone, ratio_alone = compare()
    joining = one(_time_joining)
    one(time.sleep, 0.1)  # until its thread has first gone to sleep
    before = one(_count_wake_ups)
    listening, ratio_listening = compare()
    wake_ups, ratio = one(_count_wake_ups) - before, ratio_listening / ratio_alone
    print("Cost to a process that nobody asks")
    print(f"  allocate and free         {alone * 1e9:.0f} ns off, {listening * 1e9:.0f} ns on")
    print(f"  on to off, less drift     {ratio:.3f}")
    print(f"  wake-ups of its thread    {wake_ups}")
    print(f"  starting to listen, once  {joining * 1e3:.2f} ms")
    return _verdict("must: none measurable", not wake_ups and ratio <= NOISE)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.neighbours", description=__doc__)
    parser.add_argument("--laps", type=int, default=20, help="default: %(default)s")
    laps = max(parser.parse_args().laps, 1)
    name, total, _ = _core.describe_device(0)
    print(name)
    with _process() as one, _process() as other:
        free_of_cost = _cost(one, other)
        other(_time_joining)
        return int(not (_transfers(one, other, int(SHARE * total), laps) and free_of_cost))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RuntimeError, ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
