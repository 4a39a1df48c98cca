"""`unipool run --report` and `unipool report`. test_report_page.py opens the page."""

import json
import re
import signal
import sys
from dataclasses import replace

import pytest
from helpers import FAKE_DRIVER, ROOT, GiB, MiB, command, output, program
from neighbour_helpers import PRELUDE

from unipool.profiler import models
from unipool.profiler.holders import Holder, Holders
from unipool.profiler.timeline import Timeline
from unipool.report.advice import advise
from unipool.report.findings import Failure, Findings
from unipool.report.summary import summarize

JOB = f"""{PRELUDE}
weights = take({300 * MiB})
_core.free(take({500 * MiB}, "cupy"), 0)
"""


def run(folder, ending="", flags=("--report",), **variables):
    (folder / "job.py").write_text(JOB + ending)
    return command("run", *flags, "job.py", "--key=secret", cwd=folder, **FAKE_DRIVER, **variables)


def data_of(page):
    return json.loads(re.search('application/json">(.*?)</script>', page.read_text())[1])


def pages(folder):
    return sorted(path.name for path in folder.glob("*.html"))


def test_a_job_gets_a_summary_and_a_page_that_the_next_job_replaces(tmp_path):
    run(tmp_path, "take(1 << 30)")
    result = run(tmp_path, "os.chdir('/'); print('done'); sys.exit(3)")
    assert (result.returncode, result.stdout, pages(tmp_path)) == (3, "done\n", ["memory.html"])
    lines = [" ".join(line.split()) for line in result.stderr.splitlines()]
    assert (lines[0], lines[-1]) == ("unipool: job.py, GPU 0", f"page {tmp_path}/memory.html")
    assert lines[1].startswith("peak 800.00 MiB live")
    assert lines[2] == "framework cupy 500.00 MiB, torch 300.00 MiB"
    data = data_of(tmp_path / "memory.html")
    assert max(data["live"]) == sum(size for _, size in data["peak"]["line"]["rows"]) == 800 * MiB
    assert data["failure"] is None and "secret" not in str(data)


def test_a_job_that_runs_out_of_memory_has_the_failed_request_in_its_page(tmp_path):
    result = run(tmp_path, f"use({3 * GiB}); take({1900 * MiB})", ["--report", "a b.html"])
    assert result.returncode == 1 and "the last exception was MemoryError" in result.stderr
    failure = data_of(tmp_path / "a b.html")["failure"]
    assert failure["count"] == 2
    assert f"MemoryError: {failure['message']}\n" in result.stderr


def test_sigterm_writes_the_page_while_the_job_is_stuck_and_still_ends_it(tmp_path):
    stuck = """
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
if not (child := os.fork()):
    time.sleep(60)
os.kill(child, signal.SIGTERM)
assert os.waitpid(child, 0)[1] == signal.SIGTERM
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
os.kill(os.getpid(), signal.SIGTERM)
libc.pthread_mutex_lock(mutex)
"""
    result = run(tmp_path, stuck)
    assert result.returncode == -signal.SIGTERM, result.stderr
    assert data_of(tmp_path / "memory.html")["remarks"] == "ended by SIGTERM"


def test_a_jobs_own_handler_keeps_sigterm(tmp_path):
    ending = "signal.signal(15, lambda *_: sys.exit(7)); os.kill(os.getpid(), 15); time.sleep(60)"
    assert (run(tmp_path, ending).returncode, pages(tmp_path)) == (7, ["memory.html"])


def test_each_rank_process_and_device_gets_a_page_and_a_launcher_gets_none(tmp_path):
    second_device = "import helpers; helpers.use_device(1); take(1)"
    (tmp_path / "job.py").write_text(f"{JOB}exec(sys.argv[1])")
    launcher = f"""if True:
        import os, subprocess, sys
        ranks = [({{"RANK": str(rank), "WORLD_SIZE": "2"}}, "") for rank in (0, 1)]
        ranks[1] = ranks[1][0], {second_device!r}
        for child in [
            subprocess.Popen([sys.executable, "job.py", more], env=os.environ | variables)
            for variables, more in [*ranks, ({{}}, ""), ({{}}, "")]
        ]:
            assert not child.wait()
    """
    variables = FAKE_DRIVER | {"FAKE_CUDA_DEVICES": "2", "PYTHONPATH": str(ROOT / "tests")}
    result = command("run", "--report", sys.executable, "-c", launcher, cwd=tmp_path, **variables)
    output(result)
    names = [re.sub(r"\.\d+\.", ".PID.", name).removeprefix("memory.") for name in pages(tmp_path)]
    assert names == ["PID.html", "html", "rank0.html", "rank1.gpu0.html", "rank1.gpu1.html"]
    assert max(data_of(tmp_path / "memory.rank1.gpu1.html")["live"]) == 1
    assert "no report" not in result.stderr


@pytest.mark.parametrize(
    ("rank", "count"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_the_core_and_the_report_both_know_a_launchers_rank(tmp_path, rank, count):
    ending = "import unipool; print(unipool.stats().source)"
    assert output(run(tmp_path, ending, **{rank: "3", count: "4"})) == "mapped\n"
    assert pages(tmp_path) == ["memory.rank3.html"]


def test_a_job_that_uses_no_gpu_is_told_so(tmp_path):
    source = "import os; os.environ.clear()"
    result = command("run", "--report", "on", "-c", source, cwd=tmp_path, **FAKE_DRIVER)
    assert "this process allocated nothing" in result.stderr and not pages(tmp_path)


def test_install_takes_the_option_and_the_report_tells_of_a_reset_peak(tmp_path):
    source = f"import unipool; unipool.install(report=True)\n{JOB}unipool.reset_peaks()"
    result = program(source, cwd=tmp_path, **FAKE_DRIVER)
    assert "peak since reset_peaks(), 300.00 MiB" in result.stderr
    assert max(data_of(tmp_path / "memory.html")["live"]) == 800 * MiB


def test_a_bad_page_changes_no_option_and_a_later_install_does_not_move_the_page(tmp_path):
    source = """if True:
        import contextlib, os, unipool
        unipool.install(report="a.html")
        with contextlib.suppress(ValueError):
            unipool.install(report="a.txt", limit="1MiB")
        os.mkdir("inner"), os.chdir("inner")
        unipool.install()
    """
    output(program(source.rstrip() + JOB, cwd=tmp_path, **FAKE_DRIVER))
    assert pages(tmp_path) == ["a.html"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--report=job.py", "ends in .html"),
        ("--report=mine.html", "exists and is not a report"),
        ("--report=no/page.html", "is not a writable folder"),
    ],
)
def test_a_page_that_could_not_be_written_stops_the_job_before_it_starts(tmp_path, flag, message):
    (tmp_path / "mine.html").write_text("<!DOCTYPE html>")
    result = run(tmp_path, "print('ran')", [flag])
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert (tmp_path / "mine.html").read_text() == "<!DOCTYPE html>"


@pytest.mark.parametrize("name", ["format_1.csv", "format_2.csv", "rmm.csv"])
def test_a_trace_of_any_format_gives_the_peak_that_plot_finds(tmp_path, name):
    from unipool.profiler import plot

    trace = ROOT / "tests/python/data" / name
    assert "page       trace.html" in output(command("report", trace, cwd=tmp_path))
    data, drawn = data_of(tmp_path / "trace.html"), plot.read(str(trace), None)
    assert max(data["live"]) == data["peak"]["line"]["flame"]["sizes"][0] == drawn.peak().total
    assert (data["failure"] or {"count": 0})["count"] == drawn.failure_count


def test_a_trace_is_read_once_and_so_may_come_from_a_pipe(tmp_path):
    cut_short = (ROOT / "tests/python/data/format_2.csv").read_text() + "7,12:00"
    result = command("report", "/dev/stdin", stdin=cut_short, cwd=tmp_path)
    assert "150.00 MiB live" in output(result) and result.stderr.count("cut short") == 1


def findings(live, held=None, outside=0, kinds=(), failure=None, may_map=True):
    live = [size * GiB for size in live]
    held = [held * GiB if held else size for size in live]
    device = [size + outside * GiB for size in held]
    holders = Holders(
        Holder("torch", None, "a.py", 1, "f", size * GiB, 1, module="m", kind=kind)
        for kind, size in kinds or [("other", max(live) // GiB)]
    )
    return Findings(
        title="",
        timeline=Timeline(list(range(len(live))), live, held, device, {"torch": live}, {}),
        holders=dict.fromkeys(("kind", "module", "line"), holders),
        failure=failure,
        capacity=12 * GiB,
        may_map=may_map,
    )


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (findings([1, 10] * 9), "Nothing stands out"),
        (findings([2, 4, 6, 8, *[10] * 9]), "Nothing stands out"),
        (findings([7], kinds=[("activations", 5), ("parameters", 2)]), "are 71% of the peak"),
        (findings([6], held=10), "4.00 GiB was idle at the peak, .*: try pool=mapped"),
        (findings([6], held=10, may_map=False), "4.00 GiB was idle at the peak, .*: allocate"),
        (findings(range(1, 12)), "rose steadily, from 4.00 GiB to 11.00 GiB"),
        (findings([6], outside=5), "5.00 GiB of the device was in use outside"),
        (replace(findings([6], outside=5), beyond_limit=60 * GiB), "Nothing stands out"),
        (findings([3]), "at most 25% of 12.00 GiB"),
        (findings([20], held=1), "Nothing stands out"),
        (findings([3], failure=Failure(20 * GiB, "", 1)), "20.00 GiB could never fit"),
    ],
)
def test_advice_follows_from_the_figures(found, advice):
    (given,) = advise(found)
    assert re.search(advice, given)


def test_the_summary_keeps_to_ten_lines():
    kinds = [("activations", 4), ("optimizer state", 4), ("gradients", 4)]
    found = findings(range(1, 13), 20, 9, kinds, failure=Failure(20 * GiB, "", 1))
    lines = summarize(found, "a\nb.html").splitlines()
    assert len(advise(found)) > 5 and len(lines) == 10 and lines[-1].endswith(r"a\nb.html")


def test_every_kind_but_other_has_its_advice():
    for kind in set(models.KINDS) - {"other"}:
        assert advise(findings([8], kinds=[(kind, 8)]))[0].startswith(kind.capitalize())
