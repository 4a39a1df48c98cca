"""The benchmark's own workings. Its targets are for a real GPU, and are not tested here."""

import json

import pytest
from helpers import ROOT, STAND_IN, MiB, output, program, python

TRACE = ROOT / "tests/python/data/format_1.csv"


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "libcuda.so").symlink_to(f"{STAND_IN['LD_LIBRARY_PATH']}/libcuda.so.1")
    linkable = STAND_IN | {"LIBRARY_PATH": str(tmp_path)}
    saved = ("--json", tmp_path / "results.json")
    return lambda *words: python("-m", "tools.bench", *saved, *words, cwd=ROOT, **linkable)


def test_a_trace_is_replayed_against_both_contenders(bench, tmp_path):
    assert "replay: driver" in output(bench("--replay", TRACE, "--rounds", 2))
    results = json.loads((tmp_path / "results.json").read_text())
    counts = {name: len(values) for name, values in results["samples"]["replay"].items()}
    assert counts == {"driver": 2, "unipool": 2, "driver_again": 2}
    assert set(results["medians"]["replay_held"].values()) == {128 * MiB}


def test_a_trace_with_nothing_to_replay_is_refused(bench, tmp_path):
    empty = tmp_path / "empty.csv"
    empty.write_text(TRACE.read_text().splitlines()[0] + "\n")
    result = bench("--replay", empty)
    assert result.returncode == 1
    assert result.stderr == f"bench: {empty} has no allocations to replay\n"


def test_a_verdict_is_against_the_best_peer_and_needs_them_all():
    source = """
    from tools.bench import report
    step = {"unipool": 96, "native": 110, "expandable_segments": 98, "cudaMallocAsync": 120}
    medians = {
        "launch_bound_step": step,
        "generation": {"unipool": 1, "native": 2},
        "largest_batch": {"unipool": 50, "native": 40},
    }
    print(report.table(medians))
    """
    lines = output(program(source, cwd=ROOT)).splitlines()[3:]
    assert [(line[:38].split(), line.split()[-1]) for line in lines] == [
        (["launch-bound", "step", "0.9796"], "MISSED"),
        (["largest", "batch", "0.8000"], "met"),
    ]
