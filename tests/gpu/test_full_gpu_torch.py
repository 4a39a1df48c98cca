"""What PyTorch can do only if nothing is held twice. All pass on the native allocator too."""

import runpy
import sys

import pytest
from helpers import ROOT, MiB

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.isolated
def test_a_model_of_more_than_half_the_gpu_is_sent(shared, monkeypatch, capsys):
    """The sender is this process, which has imported PyTorch before its turn on the GPU."""
    path = str(ROOT / "tests/gpu/programs/ipc.py")
    monkeypatch.setattr(sys, "argv", [path, "exported" if shared else "native", "full-gpu"])
    runpy.run_path(path, run_name="__main__")
    assert "passed" in capsys.readouterr().out


def test_a_capture_gets_the_memory_that_another_framework_has_freed(torch, cupy, shared):
    size, graph = torch.cuda.mem_get_info()[1] * 6 // 10, torch.cuda.CUDAGraph()
    source = torch.full((MiB,), 3, dtype=torch.uint8, device="cuda")
    cupy.empty(size, "uint8")[:MiB] = 2
    if not shared:
        cupy.get_default_memory_pool().free_all_blocks()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # torch.cuda.graph would trim the pool first
        result = torch.empty(size, dtype=torch.uint8, device="cuda")[:MiB].copy_(source)
        graph.capture_end()
    graph.replay()
    assert result.cpu().eq(3).all()


def test_a_dead_graphs_memory_goes_to_the_next_framework(torch, cupy, shared):
    size, graph = torch.cuda.mem_get_info()[1] * 6 // 10, torch.cuda.CUDAGraph()
    torch.zeros(8, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph):
        torch.empty(size, dtype=torch.uint8, device="cuda")[:MiB].fill_(1)
    graph.replay()
    del graph
    if not shared:
        torch.cuda.empty_cache()
    array = cupy.empty(size, "uint8")
    array[:MiB] = 2
    assert int(array[:MiB].min()) == 2
