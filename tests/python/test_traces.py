import csv
import io
import signal
from pathlib import Path

import pytest
from helpers import STAND_IN, MiB, command, output, program

from unipool import _plot, _trace

DATA = Path(__file__).parent / "data"
WORK = """
import ctypes, os, sys, time
sys.path.insert(0, "tests")
import helpers, unipool
from unipool import _core
unipool.install()
def cycle(size, name="torch"): _core.free(_core.allocate(size, _core.owner(name), 0), 0)
"""


def record(source, path):
    return program(WORK + source, UNIPOOL_TRACE=str(path), **STAND_IN)


def peak(path):
    return _plot.read(str(path), None).peak()


def test_a_run_is_recorded_and_drawn(tmp_path):
    trace = tmp_path / "trace.csv"
    output(
        record(
            """
cycle(1000)
held = _core.allocate(100 << 20, _core.owner("cupy"), 0)
_core.library.unipool_adapter_name_outsider(b"jax")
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


def test_memory_that_an_outsider_has_just_freed_is_not_counted_twice(tmp_path):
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
    assert (tmp_path / "t.csv").read_text().endswith(",\n")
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
    return lambda column, cell: (
        spell(int(cell)) if cell and column in ("Size", "Elapsed", "Reserved", "Outside") else cell
    )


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
        ("rmm.csv", {"rmm": 3 * MiB + 256}),
    ],
)
def test_a_file_that_has_been_through_a_spreadsheet(tmp_path, name, held, form):
    timeline = _plot.read(str(resave(tmp_path, name, **form)), None)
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
    def events():
        for step in range(100_000):
            for kind in (_trace.ALLOCATE, _trace.FREE):
                yield step / 1000, kind, 999 if step == 31_337 else 1, "torch", 0, "", "", 0

    timeline = _plot.Timeline(None)
    timeline.add(events())
    assert len(timeline.moments) <= 4 * _plot.COLUMNS + 2
    assert (timeline.peak().total, timeline.peak().seconds) == (999, 31.337)
