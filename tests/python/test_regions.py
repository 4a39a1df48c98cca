"""unipool.region, sleep and wake on the fake driver, also under the real PyTorch wheels."""

import asyncio
import ctypes
import json
import sys
import threading
import types

import pytest
from helpers import (
    FAKE_DRIVER,
    ROOT,
    MiB,
    build_library,
    command,
    output,
    torch_on_fake_driver,
    use_device,
)

import unipool
from unipool import _core
from unipool.profiler import replay, trace

isolated = pytest.mark.isolated(**FAKE_DRIVER)


def on_torch(version):
    present = (ROOT / ".cache/torch" / version).exists()
    marks = [
        pytest.mark.isolated(**torch_on_fake_driver(version), TORCH_CUBLAS_WORKSPACE_CACHE="1"),
        pytest.mark.skipif(not present, reason="tools/setup --all downloads PyTorch"),
    ]
    return pytest.param(version, marks=marks)


def allocate(size):
    use_device()
    return _core.allocate(size, _core.owner("mine"), 0)


def sleeping():
    return {holder.tag: holder.size for holder in unipool.holders() if holder.asleep}


@isolated
def test_a_region_follows_tasks_and_threads_as_a_tag_does():
    @unipool.region("decorated")
    async def load():
        await asyncio.sleep(0)
        with unipool.tag("layer"):
            allocate(1)

    async def beside():
        allocate(10)

    async def both():
        await asyncio.gather(load(), beside())

    asyncio.run(both())
    with unipool.region("outer"):
        allocate(100)
        with unipool.region(None):
            allocate(1000)
        thread = threading.Thread(target=allocate, args=[10000])
        thread.start()
        thread.join()
    with unipool.tag("outer"):
        allocate(100000)
    assert unipool.sleep() == 64 * MiB
    assert sleeping() == {"decorated/layer": 1, "outer": 100}
    assert "outer (asleep)" in repr(unipool.holders())
    assert unipool.stats().asleep == 101
    assert "asleep" in repr(unipool.stats())
    assert {holder.tag for holder in unipool.holders("host")} == {"decorated", "outer"}
    assert (unipool.wake("outer"), unipool.wake(), unipool.wake()) == (32 * MiB, 32 * MiB, 0)
    assert sleeping() == {}


@isolated
def test_mistakes_are_named():
    with pytest.raises(TypeError, match="needs a name"):
        unipool.region(allocate)
    with pytest.raises(ValueError, match="NUL"):
        unipool.sleep("weights\0 and more")
    with pytest.raises(ValueError, match='there is no region "weights"'):
        unipool.sleep("weights")
    with unipool.region("weights"):
        allocate(1216 * MiB)
        unipool.sleep(keep=False)
        with pytest.raises(unipool.Error, match='region "weights" is asleep'):
            allocate(1)
    in_the_way = allocate(1216 * MiB)
    with pytest.raises(MemoryError, match='region "weights" stays asleep'):
        unipool.wake()
    _core.free(in_the_way, 0)
    assert unipool.wake() == 1216 * MiB


@isolated
def test_a_shortage_callback_may_put_models_to_sleep():
    unipool.on_shortage(lambda *_: unipool.sleep("first", keep=False))
    for name in ("first", "second"):
        with unipool.region(name):
            allocate(1216 * MiB)
    assert sleeping() == {"first": 1216 * MiB}


@isolated
def test_in_a_trace_sleeping_blocks_leave_the_device(tmp_path):
    path = tmp_path / "trace.csv"
    unipool.install(trace=path)
    with unipool.region("weights"):
        freed, _ = allocate(30 * MiB), allocate(20 * MiB)
    unipool.sleep()
    _core.free(allocate(60 * MiB), 0)
    _core.free(freed, 0)
    unipool.wake()
    unipool.install(trace="")
    assert (path.read_text().count(",sleep,"), path.read_text().count(",wake,")) == (2, 1)
    shares = replay.shares(replay.Source(str(path), 0).events())
    weights = shares[trace.Origin("mine", "weights")]
    assert (weights.at_peak, weights.at_end) == (0, 20 * MiB)


@isolated
def test_top_shows_what_is_asleep(monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_CUDA_GPU", str(tmp_path / "device"))
    with unipool.region("weights"):
        allocate(24 * MiB)
    unipool.sleep(keep=False)
    (process,) = json.loads(output(command("top", "--json")))["cards"][0]["processes"]
    assert (process["held"], process["idle"], process["asleep"]) == (0, 0, 24 * MiB)
    assert "mine 24.00 MiB (24.00 MiB asleep)" in output(command("top"))


@isolated
def test_cupys_plans_are_made_outside(monkeypatch):
    class Plan:
        def __init__(self, size):
            self.work_area = allocate(size)

    older = Plan(1)
    cufft = types.SimpleNamespace(Plan1d=Plan, PlanNd=Plan)
    monkeypatch.setitem(sys.modules, "cupy.cuda.cufft", cufft)
    with unipool.region("signals"):
        assert isinstance(cufft.Plan1d(10), cufft.Plan1d)
        assert isinstance(older, cufft.PlanNd)
        assert not isinstance(allocate(100), cufft.PlanNd)
    unipool.sleep()
    assert sleeping() == {"signals": 100}


CUBLAS = """
int cublasCreate_v2(void **handle) { *handle = handle; return 0; }
int cublasDestroy_v2() { return 0; }
int cublasSetStream_v2() { return 0; }
int cublasSetMathMode() { return 0; }
void *workspace;
int cublasSetWorkspace_v2(void *handle, void *given) { workspace = given; return 0; }
"""


@pytest.mark.parametrize("version", [on_torch("2.6.0"), on_torch("2.16.0")])
def test_the_workspace_of_cublas_stays_awake(version, tmp_path):
    ctypes.CDLL(build_library(tmp_path / "libblas.so", CUBLAS), ctypes.RTLD_GLOBAL)
    unipool.install()
    import torch

    with unipool.region("model"):
        torch.empty(1, device="cuda")
        torch.cuda.current_blas_handle()
        size = unipool.stats().allocated
        assert size > MiB
        _same_size = torch.empty(size, dtype=torch.uint8, device="cuda")
    unipool.sleep(keep=False)
    assert (unipool.stats().asleep, unipool.stats().allocated) == (size, 2 * size)


@pytest.mark.parametrize("version", [on_torch("2.16.0")])
def test_torchs_graphs_have_their_shared_scratch_in_the_region(version, tmp_path):
    ctypes.CDLL(build_library(tmp_path / "libblas.so", CUBLAS), ctypes.RTLD_GLOBAL)
    unipool.install()
    import torch

    source = torch.empty(40 * MiB, dtype=torch.uint8, device="cuda")
    graphs, pool = [torch.cuda.CUDAGraph() for _ in range(2)], torch.cuda.graph_pool_handle()
    target = source.clone()
    with unipool.region("graphs"):
        for graph in graphs:
            with torch.cuda.graph(graph, pool):
                target.copy_(source.clone())
                torch.cuda.current_blas_handle()
                with pytest.raises(unipool.Error, match="being captured"):
                    unipool.sleep()
    for lap, graph in enumerate(graphs):
        unipool.sleep(keep=False)
        assert sleeping() == {"graphs": 40 * MiB + 512}
        with torch.cuda.graph(torch.cuda.CUDAGraph(), pool):
            target.copy_(source)
            with pytest.raises(RuntimeError, match='region "graphs" is asleep'):
                source.clone()
        source[:1].copy_(torch.tensor([lap + 1], dtype=torch.uint8))
        unipool.wake()
        graph.replay()
        assert target[0].item() == lap + 1
    del graph, graphs
    torch.cuda.empty_cache()
    assert unipool.sleep() == 0


@pytest.mark.parametrize("version", [on_torch("2.16.0")])
def test_graphs_that_share_a_pool_share_a_workspace_until_the_last_has_gone(version, tmp_path):
    blas = ctypes.CDLL(build_library(tmp_path / "libblas.so", CUBLAS), ctypes.RTLD_GLOBAL)
    unipool.install()
    import torch

    graphs, pool = [torch.cuda.CUDAGraph() for _ in range(3)], torch.cuda.graph_pool_handle()
    workspaces = set()
    with unipool.region("graphs"):
        for graph in graphs:
            with torch.cuda.graph(graph, pool):
                torch.cuda.current_blas_handle()
            workspaces.add(ctypes.c_void_p.in_dll(blas, "workspace").value)
            torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    assert len(workspaces) == 1
    del graphs[0]
    assert unipool.sleep() == 0
    assert unipool.stats().allocated > MiB
    del graph, graphs
    assert unipool.stats().allocated < MiB


@pytest.mark.parametrize("version", [on_torch("2.16.0")])
def test_a_sent_tensor_keeps_its_region_awake_until_both_sides_have_dropped_it(version):
    unipool.install()
    import torch

    with unipool.region("weights"):
        sent, _kept = (torch.empty(MiB, dtype=torch.uint8, device="cuda") for _ in range(2))
    counter = sent.untyped_storage()._share_cuda_()[4:6]
    del sent
    with pytest.raises(unipool.Error, match="sent to another process"):
        unipool.sleep()
    torch.UntypedStorage._release_ipc_counter_cuda(*counter)
    assert unipool.sleep()


@pytest.mark.parametrize("version", [on_torch("2.16.0")])
def test_managed_cpu_tensors_stay_outside(version):
    unipool.install(pool="managed", cpu_tensors="managed")
    import torch

    with unipool.region("weights"):
        on_host, _on_device = torch.ones(8), torch.empty(MiB, dtype=torch.uint8, device="cuda")
    unipool.sleep(keep=False)
    assert (sleeping(), on_host.sum()) == ({"weights": MiB}, 8)
