"""How frameworks get attached."""

import importlib.util
import sys

import pytest
from helpers import FAKE_DRIVER

import unipool
from unipool import _imports, frameworks

pytestmark = pytest.mark.isolated(**FAKE_DRIVER)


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
