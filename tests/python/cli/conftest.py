"""Processes that share a fake device."""

import pytest
from helpers import FAKE_DRIVER
from neighbour_helpers import Process


@pytest.fixture
def start(tmp_path, monkeypatch):
    for name, value in (FAKE_DRIVER | {"FAKE_CUDA_GPU": str(tmp_path / "device")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("UNIPOOL_NEIGHBOURS", "on")
    started = []

    def start(*arguments, **variables):
        started.append(Process(*arguments, **variables))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def by_default(start, monkeypatch):
    monkeypatch.delenv("UNIPOOL_NEIGHBOURS")
