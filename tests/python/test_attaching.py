"""How frameworks get attached."""

import ctypes
import importlib.util
import sys

import pytest
from helpers import STAND_IN, MiB, driver, use_device

import unipool
from unipool import _core, _imports, frameworks

pytestmark = pytest.mark.isolated(**STAND_IN)


def test_a_callback_runs_once_after_the_import_and_leaves_no_trace(tmp_path):
    (tmp_path / "late.py").write_text("ready = True")
    sys.path.append(str(tmp_path))
    seen = []
    for name in ("late", "absent"):
        _imports.when_imported(name, lambda: seen.append(sys.modules["late"].ready))
    assert importlib.util.find_spec("late") and not importlib.util.find_spec("absent")
    assert seen == []
    late = importlib.reload(importlib.import_module("late"))
    assert seen == [True]
    assert (
        type(late.__spec__.loader) is type(late.__loader__) is importlib.machinery.SourceFileLoader
    )


def test_a_framework_that_cannot_be_attached_still_imports(tmp_path):
    (tmp_path / "rmm.py").write_text("")
    sys.path.insert(0, str(tmp_path))
    unipool.install(exclude="rmm")
    importlib.import_module("rmm")
    assert not frameworks.problems
    with pytest.warns(
        unipool.SharingWarning, match="rmm is not in the shared pool.*unipool doctor"
    ):
        unipool.install(exclude="")


@pytest.mark.filterwarnings("ignore::unipool.SharingWarning")
@pytest.mark.parametrize("exclude", ["rmm", ""], ids=["excluded", "does not fit"])
def test_a_framework_that_keeps_its_own_allocator_gets_the_idle_memory(tmp_path, exclude):
    def plain(size):
        driver("cuMemAlloc_v2", ctypes.byref(ptr := ctypes.c_void_p()), ctypes.c_size_t(size))
        driver("cuMemFree_v2", ptr)

    (tmp_path / "rmm.py").write_text("")
    sys.path.insert(0, str(tmp_path))
    unipool.install(exclude=exclude)
    use_device()
    _core.allocate(200 * MiB, 0, 0)
    _core.free(_core.allocate(1200 * MiB, 0, 0), 0)
    assert unipool.stats().cached >= 1200 * MiB
    importlib.import_module("rmm")
    for _ in range(2):
        plain(1200 * MiB)
        _core.free(_core.allocate(1200 * MiB, 0, 0), 0)
