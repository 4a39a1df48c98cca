"""install(), stats() and trim(), against the fake driver."""

import ctypes
import os
import re
import sys

import pytest
from helpers import FAKE_DRIVER, ROOT, GiB, MiB, XlaAllocator, output, program

import unipool
from unipool import _core, _options

pytestmark = pytest.mark.isolated(**FAKE_DRIVER)


def test_install_imports_no_framework_and_loads_no_driver():
    before = set(sys.modules)
    unipool.install(limit="1G")
    unipool.trim()
    assert {name.partition(".")[0] for name in set(sys.modules) - before} <= {"unipool"}
    with pytest.raises(OSError):
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def test_stats_names_who_holds_the_memory():
    address = _core.allocate(100 * MiB, _core.owner("solver"), 0)
    XlaAllocator(GiB).allocate(64 * MiB)
    stats = unipool.stats()
    assert isinstance(stats, unipool.Stats)
    assert stats.frameworks == {"solver": 100 * MiB, "other": 64 * MiB}
    assert (stats.used, stats.device_total) == (164 * MiB, 2 * GiB)
    assert re.search(r"solver +100.00 MiB +100.00 MiB\n", str(stats))
    assert "<td>solver</td><td>100.00 MiB</td>" in stats._repr_html_()
    _core.free(address, 0)
    unipool.trim(0)
    assert unipool.stats().reserved <= 96 * MiB
    assert unipool.stats().framework_peaks["solver"] == 100 * MiB
    unipool.reset_peaks()
    assert unipool.stats().framework_peaks["solver"] == 0


@pytest.mark.isolated(UNIPOOL_LIMIT="1 GB", UNIPOOL_CACHE="8M")
def test_keywords_override_variables(tmp_path):
    unipool.install(
        limit=1.5e9,
        cache=None,
        spill=False,
        poison=True,
        exclude=["jax", "rmm"],
        build_dir=tmp_path,
    )
    assert (unipool.stats().limit, unipool.stats().cache_limit) == (1_500_000_000, 8 * MiB)
    assert _options.excluded() == {"jax", "rmm"}
    assert _options.get("build_dir") == str(tmp_path)


def test_exclude_can_be_turned_off_in_the_usual_words():
    for nothing in ("none", " None ", "OFF", "0", 0, False, []):
        unipool.install(exclude="rmm")
        unipool.install(exclude=nothing)
        assert _options.excluded() == set()
    with pytest.raises(ValueError, match="names none; the frameworks are"):
        unipool.install(exclude="none,rmm")


def test_a_bad_option_is_named_and_changes_nothing():
    for options, message in [
        ({"spill": "4X"}, "UNIPOOL_SPILL.*4X"),
        ({"cache": 0.8}, "percentage"),
        ({"limt": "1G"}, "did you mean limit"),
        ({"exclude": "pytorch"}, "pytorch; the frameworks are"),
        ({"trace": "/no/such/folder/trace.csv"}, "No such file"),
        ({"wait": "1\0"}, "NUL"),
    ]:
        with pytest.raises(ValueError, match=message):
            unipool.install(limit="1G", **options)
    assert unipool.stats().limit == 0
    for device in (1, -1, 2**32, "cuda:0"):
        with pytest.raises(ValueError, match="device"):
            unipool.trim(device)


def test_with_no_gpu_a_program_runs_as_ever():
    result = program(
        "import unipool; unipool.install(); unipool.trim(); print(1)", FAKE_CUDA_DEVICES="0"
    )
    assert (output(result), result.stderr) == ("1\n", "")


def test_exit_is_silent_with_blocks_live_and_freed_late(tmp_path):
    result = program(
        """
        import atexit
        from unipool import _core
        blocks = [_core.allocate(size, 0, 0) for size in (1, 100 << 20)]
        atexit.register(_core.free, blocks[1], 0)
        """,
        UNIPOOL_IDLE_RELEASE="1ms",
        UNIPOOL_TRACE=str(tmp_path / "trace.csv"),
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_every_option_is_in_the_manual():
    documented = re.findall(
        r"^\| `(\w+)` \|",
        (ROOT / "docs/reference/options.md").read_text().partition("\n## ")[0],
        re.MULTILINE,
    )
    assert documented == _options.names()
