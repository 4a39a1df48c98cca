"""Two ranks take turns at most of the GPU. Both tests pass on the native allocator too."""

import runpy
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.isolated(WORLD_SIZE="2")
@pytest.mark.parametrize(
    "case", ["sent_weights_make_room_for_the_engine", "twenty_updates_each_fill_most_of_the_gpu"]
)
def test_between_ranks(shared, monkeypatch, case):
    """They are forked from this process, which has imported PyTorch before its turn on the GPU."""
    path = str(ROOT / "tests/gpu/programs/ipc_weights.py")
    monkeypatch.setattr(sys, "argv", [path, "unipool" if shared else "native", case])
    assert runpy.run_path(path, run_name="__main__")["trainer"].exitcode == 0
