"""Builds and runs calls.cc, which times the C API."""

import subprocess
import tempfile
from pathlib import Path

from unipool import _core

from .results import Results

ROOT = Path(__file__).parents[2]
TIMEOUT_A_ROUND = 5  # seconds


def run(results: Results, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        binary = Path(scratch, "calls")
        source = [ROOT / "tools/bench/calls.cc", f"-I{ROOT}", f"-I{ROOT / 'include'}"]
        linking = [f"-L{_core.PACKAGE}", f"-Wl,-rpath,{_core.PACKAGE}", "-lunipool", "-lcuda"]
        build = ["c++", "-std=c++17", "-O2", "-pthread", *source, *linking, "-o", binary]
        subprocess.run(list(map(str, build)), check=True)
        limit = str(30 + TIMEOUT_A_ROUND * rounds)
        finished = subprocess.run(
            ["timeout", "-sKILL", limit, str(binary), str(rounds)],
            stdout=subprocess.PIPE,
            text=True,
        )
    for row, name, value in map(str.split, finished.stdout.splitlines()):
        results.add(row, name, float(value))
    results.publish()
    if finished.returncode:
        raise RuntimeError(f"calls.cc ended with status {finished.returncode}")
