"""The commands that a new user tries first. Their own process never installs unipool."""

import pytest
from helpers import ROOT, command, output, python

pytestmark = pytest.mark.isolated


def test_an_unchanged_script_fails_under_python_and_finishes_under_run(take_gpu):
    take_gpu()
    script = ROOT / "docs/examples/three_frameworks.py"
    assert "OutOfMemoryError" in python(script).stderr
    assert output(command("run", script)).endswith("done\n")


def test_demo(take_gpu):
    take_gpu()
    printed = output(command("demo"))
    print(printed)
    without, with_unipool = printed.split("With unipool")
    assert "FAILED" in without
    assert with_unipool.count("filled and freed") >= 3
