"""The size and opening time of a long job's report: python -m tools.bench.page. Needs no GPU."""

import contextlib
import io
import random
import statistics
import sys
import tempfile
from pathlib import Path

from unipool.report import from_trace

from .browser import Browser

MOST_BYTES, MOST_SECONDS = 10e6, 2
_STEPS_A_SECOND = 2
_OWNERS = 10  # as many layers as three frameworks and every kind make
_LINES = 300


def _write_trace(path: Path, hours: int) -> None:
    """Weights from many lines, and then steps whose sizes vary."""
    sizes = random.Random(0)
    with path.open("w") as file:

        def row(action: str, block: int, size: int, seconds: float) -> None:
            origin = f"owner{block % _OWNERS},model.py,{block + 1},layer"
            print(f",{action},{block:#x},{size},{seconds * 1e6:.0f},{origin},,", file=file)

        print(
            "Time,Action,Pointer,Size,Elapsed,Owner,File,Line,Function,Reserved,Outside", file=file
        )
        print(f",allocate,0x0,0,0,other,,,,{70 << 30},0", file=file)
        for block in range(_OWNERS, _LINES):
            row("allocate", block, sizes.randrange(1 << 28), 0)
        for step in range(hours * 3600 * _STEPS_A_SECOND):
            blocks = [sizes.randrange(1 << 30, 3 << 30) for _ in range(_OWNERS)]
            for tick, action in enumerate(["allocate"] * _OWNERS + ["free"] * _OWNERS):
                seconds = (step + tick / (2 * _OWNERS)) / _STEPS_A_SECOND
                row(action, tick % _OWNERS, blocks[tick % _OWNERS], seconds)


def main() -> int:
    missed = False
    for hours in (1, 10):
        with tempfile.TemporaryDirectory() as folder, Browser() as browser:
            trace, page = Path(folder, "trace.csv"), Path(folder, "memory.html")
            _write_trace(trace, hours)
            with contextlib.redirect_stdout(io.StringIO()):
                from_trace.main(str(trace), str(page), None)
            size, times = page.stat().st_size, [browser.open(page) for _ in range(5)]
        seconds = statistics.median(times)
        print(
            f"{hours:>2} h: {size / 1e6:.2f} MB, opens in {seconds:.2f} s, first {times[0]:.2f} s"
        )
        missed |= size > MOST_BYTES or seconds > MOST_SECONDS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
