import csv
import gzip
import io
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import FAKE_DRIVER, MiB, command, output, program

from unipool.profiler import plot, pprof, replay
from unipool.profiler.trace import ALLOCATE, FREE, HOST, Origin, read

DATA = Path(__file__).parents[1] / "data"
NUMBERS = ("Size", "Elapsed", "Reserved", "Outside", "Line", "Site", "Device")
WORK = """
import ctypes, os, sys, time
sys.path.insert(0, "tests")
import helpers, unipool
from unipool import _core
unipool.install()
def cycle(size, name="torch"): _core.free(_core.allocate(size, _core.owner(name), 0), 0)
"""


def record(source, path):
    return program(WORK + source, UNIPOOL_TRACE=str(path), **FAKE_DRIVER)


def peak(path):
    return plot.read(str(path), None).peak()


def test_a_run_is_recorded_and_drawn(tmp_path):
    trace = tmp_path / "trace.csv"
    output(
        record(
            """
cycle(1000)
held = _core.allocate(100 << 20, _core.owner("cupy"), 0)
_core.library.unipool_adapter_name_unrouted(b"jax")
helpers.XlaAllocator(1 << 30).allocate(64 << 20)
try: cycle(4 << 30)
except MemoryError: cycle(8 << 20)
""",
            trace,
        )
    )
    rows = list(csv.DictReader(trace.read_text().splitlines()))
    assert list(rows[0])[:6] == ["Thread", "Time", "Action", "Pointer", "Size", "Stream"]
    assert {row["Action"] for row in rows} == {"allocate", "free", "allocate failure"}
    assert all(row["Pointer"].startswith("0x") and row["Stream"].startswith("0x") for row in rows)
    assert peak(trace).held == {"torch": 8 * MiB, "cupy": 100 * MiB, "jax+other": 64 * MiB}
    printed = output(command("plot", trace, "-o", tmp_path / "memory.png"))
    assert "peak 172.00 MiB" in printed and "4.00 GiB for torch" in printed
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_memory_that_an_unrouted_library_has_just_freed_is_not_counted_twice(tmp_path):
    output(
        record(
            """
jax = helpers.XlaAllocator(1 << 30)
for _ in range(5):
    address = jax.allocate(500 << 20)
    time.sleep(0.02)
    jax.free(address)
    cycle(600 << 20)
""",
            tmp_path / "trace.csv",
        )
    )
    assert peak(tmp_path / "trace.csv").total == 600 * MiB


def test_each_process_has_its_own_file(tmp_path):
    output(
        record(
            """
if not os.fork():
    cycle(2000)
    sys.exit()
os.wait()
helpers.program("from unipool import _core; _core.allocate(3000, 0, 0)")
cycle(1000)
""",
            tmp_path / "trace.csv",
        )
    )
    assert peak(tmp_path / "trace.csv").total == 1000
    assert sorted(peak(path).total for path in tmp_path.glob("trace.*.csv")) == [2000, 3000]


def test_a_killed_process_leaves_a_readable_trace(tmp_path):
    result = record(
        "for size in range(1, 9000): cycle(size)\nos.kill(os.getpid(), 9)", tmp_path / "t.csv"
    )
    assert result.returncode == -signal.SIGKILL
    assert peak(tmp_path / "t.csv").total > 7000


def test_a_full_disk_ends_the_trace_at_a_whole_row_and_not_the_program(tmp_path):
    result = record(
        """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for size in range(1, 9000): cycle(size)
print("finished")
""",
        tmp_path / "t.csv",
    )
    assert (output(result), result.stderr.count("ends here")) == ("finished\n", 1)
    assert (tmp_path / "t.csv").read_text().endswith(",,\n")
    assert peak(tmp_path / "t.csv").total > 500


def resave(tmp_path, name, delimiter=",", change=lambda column, cell: cell, before="", **file):
    header, *rows = csv.reader((DATA / name).read_text().splitlines())
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerows(
        [header, *(list(map(change, header, row)) for row in rows), [""] * len(header)]
    )
    (tmp_path / name).write_text(before + text.getvalue(), newline="", **file)
    return tmp_path / name


def numbers(spell):
    return lambda column, cell: spell(int(cell)) if cell and column in NUMBERS else cell


def times(spell):
    return lambda column, cell: spell(cell) if column == "Time" else cell


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"delimiter": ";", "encoding": "utf-8-sig", "before": "sep=;\nMy run\n\n"},
        {"delimiter": "\t", "change": lambda _, cell: f" {cell.upper() if ' ' in cell else cell} "},
        {"change": numbers("{:,}".format)},
        {"change": numbers("{:.2f}".format)},
        {"change": numbers("{:.9E}".format)},
        {"delimiter": ";", "change": numbers(lambda n: f"{n:,}".replace(",", "."))},
        {"change": times(lambda cell: cell[3:10])},
        {
            "change": times(
                lambda cell: (
                    f"{int(cell[:2]) % 12 or 12}{cell[2:8]} {'PM' if cell > '12' else 'AM'}"
                )
            )
        },
    ],
)
@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("format_1.csv", {"torch": 100 * MiB, "cupy": 3000, "jax+other": 64 * MiB}),
        ("format_2.csv", {"torch": 130 * MiB, "cupy": 20 * MiB, "other": 0}),
        ("rmm.csv", {"rmm": 3 * MiB + 256}),
    ],
)
def test_a_file_that_has_been_through_a_spreadsheet(tmp_path, name, held, form):
    timeline = plot.read(str(resave(tmp_path, name, **form)), None)
    assert timeline.peak().held == held
    assert timeline.failure_count == 1
    assert timeline.moments[-1].seconds == pytest.approx(3, abs=0.6)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",2097152,", ",2x97152,", "Size is '2x97152'"),
        (",2097152,", ",-2097152,", "Size"),
        ("59.500000,allocate", "59.500000,alocate", "Action is 'alocate'"),
        ("23:59:59.5", "23:59:50.5", "restore the order"),
        (",0x7f0000200000,2097152,0\n", "\n", "3 of 6 columns"),
    ],
)
def test_a_damaged_row_is_named_by_its_line(tmp_path, old, new, cause):
    (tmp_path / "log.csv").write_text((DATA / "rmm.csv").read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"log.csv, line 4: .*{cause}"):
        peak(tmp_path / "log.csv")


def test_a_last_row_that_was_cut_short_is_left_out(tmp_path, capsys):
    (tmp_path / "log.csv").write_text((DATA / "rmm.csv").read_text() + "7,00:00:02.0,allo")
    assert peak(tmp_path / "log.csv").total == 3 * MiB + 256
    assert "line 9 is cut short" in capsys.readouterr().err


def test_a_long_trace_is_thinned_without_losing_a_brief_peak():
    torch = Origin("torch")

    def events():
        for step in range(100_000):
            for kind in (ALLOCATE, FREE):
                yield step / 1000, kind, 999 if step == 31_337 else 1, torch, 0, "", "", 0

    timeline = plot.Timeline(replay.Source("", 0))
    timeline.add(events(), str)
    assert len(timeline.moments) <= 4 * plot.COLUMNS + 2
    assert (timeline.peak().total, timeline.peak().seconds) == (999, 31.337)


@pytest.mark.parametrize("start", ["", "\ufeff", "\r\nfrom the cluster:\r\n"])
def test_rmms_debug_log_is_met_with_the_name_of_the_right_one(tmp_path, start):
    line = "[  8577][17:58:21:153519][error ] [A][Stream 0x1][Upstream 1024B][FAILURE]\n"
    (tmp_path / "rmm_log.txt").write_text(start + line)
    with pytest.raises(ValueError, match=r"RMM's debug log.*rmm\.enable_logging"):
        peak(tmp_path / "rmm_log.txt")


def test_format_2_gives_tags_lines_and_callers(tmp_path):
    path = str(resave(tmp_path, "format_2.csv", delimiter=";", change=numbers("{:.2f}".format)))
    assert plot.read(path, None, "tag").peak().held == {
        "weights": 100 * MiB,
        'request/=1+1, "a"': 30 * MiB,
        "no tag (cupy)": 20 * MiB,
        "no tag (other)": 0,
    }
    shares = replay.shares(replay.Source(path, 0).events())
    step = ("/home/app/model.py", 7, "step"), ("/home/app/train.py", 31, "<module>")
    assert shares[Origin("torch", 'request/=1+1, "a"', step)] == replay.Share(
        at_peak=30 * MiB,
        at_end=10 * MiB,
        allocated=30 * MiB,
        allocations=2,
        blocks_at_peak=2,
        blocks_at_end=1,
    )


def test_plot_prints_who_held_the_peak_on_a_gpu_or_the_host(tmp_path, capsys):
    def printed(device, by):
        plot.main(str(DATA / "format_2.csv"), str(tmp_path / "memory.svg"), device, by)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()][:-1]

    assert printed(None, "line") == [
        "GPU 0: peak 150.00 MiB at 1.500 s",
        "/home/app/train.py:12 in <module> (torch) 100.00 MiB",
        "/home/app/model.py:7 in step (torch) 30.00 MiB",
        "/home/app/model.py:9 in step (cupy) 20.00 MiB",
        "The pool reserved at most 160.00 MiB.",
        "Failed requests: 1. The first: 4.00 GiB for torch from /home/app/model.py:7 in step, "
        "at 2.000 s.",
        "The trace also has pinned host memory: add --device host.",
    ]
    assert printed(HOST, "tag")[:2] == ["Host: peak 8.00 MiB at 0.000 s", "loader 8.00 MiB"]
    with pytest.raises(ValueError, match="no rows for GPU 1; it has Host, GPU 0"):
        printed(1, "tag")


TEXTS = [
    *("=1+1", "+a", "-a", "@a", "\ta", "\uff1da", "007", "1-2", "Mar 1", "TRUE", "'a", " a "),
    *('a,"b"', "a;=b", "a\r\nb", "a|b:1:c", "a\\x41", "_a", "$\\frac{$", "<b>é</b>", "\x1b[2J"),
]


def test_tags_and_file_names_stay_text(tmp_path, capsys):
    source = f"""
unipool.install(sites=True)
for text in {TEXTS!r}:
    with unipool.tag(text):
        inner = compile("_core.allocate(1000, 0, 0)", text, "exec")
        exec(compile("exec(inner)", text, "exec"))
"""
    output(record(source, trace := tmp_path / "trace.csv"))
    origins = [event[3] for event in read(str(trace)) if event[3].tag]
    assert [(tag, lines[:2]) for _, tag, lines in origins] == [
        (text, ((text, 1, "<module>"),) * 2) for text in TEXTS
    ]
    rows = [row for row in csv.DictReader(trace.read_text().split("\n")) if row["Tag"]]
    for column in ("Tag", "File", "Callers"):
        assert [row[column][0] for row in rows] == [*"'" * 12, *"aaaaa_'<'"]
    assert ";" not in trace.read_text()

    header, *lines = trace.read_text().splitlines(keepends=True)
    (tmp_path / "last.csv").write_text(header + "".join([r for r in lines if ",c," in r][-8:]))
    plot.main(str(tmp_path / "last.csv"), str(tmp_path / "memory.svg"), None, "tag")
    assert "\x1b" not in capsys.readouterr().out
    drawn = (tmp_path / "memory.svg").read_text()
    assert "<!--  _a -->" in drawn and "<!--  $\\frac{$ -->" in drawn
    assert plot.read(str(trace), None, "tag").peak().held["the other 12"] == 12_000


def test_the_exported_profile_is_the_one_that_pprof_was_seen_to_read(tmp_path):
    output(command("export", DATA / "format_2.csv", "-o", tmp_path / "memory.pb.gz"))
    written = gzip.decompress((tmp_path / "memory.pb.gz").read_bytes())
    assert written == (DATA / "format_2.pb").read_bytes()


@pytest.mark.skipif(not shutil.which("pprof"), reason="pprof is not on the PATH")
def test_pprof_reads_the_exported_profile(tmp_path):
    pprof.main(str(DATA / "format_2.csv"), profile := str(tmp_path / "memory.pb.gz"), None)

    def stacks(*options):
        words = ["pprof", "-traces", "-lines", "-symbolize=none", *options, profile]
        return " ".join(subprocess.check_output(words, text=True).split())

    step = 'torch step /home/app/model.py:7 <module> /home/app/train.py:31 [=1+1, "a"] [request]'
    assert f"30MB {step}" in stacks()
    assert f"10MB {step}" in stacks("-inuse_space")
    assert "model.py" not in stacks("-tagfocus=tag=weights")
