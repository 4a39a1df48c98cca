"""Pinned host memory under the real wheels, on the fake driver."""

import ctypes

import pytest
from cupy_on_fake_driver import import_cupy
from helpers import FAKE_DRIVER, ROOT, MiB, driver, output, python, torch_on_fake_driver
from versions import on_each

import unipool
from unipool import _core, pinned

needs_torch = pytest.mark.skipif(
    not (ROOT / ".cache/torch/2.16.0/torch/lib").exists(),
    reason="tools/setup --all downloads PyTorch",
)


def owned(framework):
    return unipool.stats("host").frameworks.get(framework, 0)


@needs_torch
def test_torch_passes_its_gpu_tests():
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_pinned.py"]
    chosen = "test_torch and not keeps_its_own"
    assert "13 passed" in output(
        python(*arguments, "-k", chosen, cwd=ROOT, **torch_on_fake_driver())
    )


@needs_torch
@pytest.mark.isolated(**torch_on_fake_driver())
def test_one_managed_pool_serves_cpu_and_cuda_tensors():
    unipool.install(pool="managed", cpu_tensors="managed")
    import torch

    tensors = [torch.empty(MiB, dtype=torch.uint8, device=device) for device in ("cpu", "cuda")]
    assert {_core.pool_of(tensor.data_ptr()) for tensor in tensors} == {unipool.pool_handle()}
    assert tensors[0].fill_(3).sum() == 3 * MiB
    before = unipool.stats().frameworks["torch"]
    del tensors
    assert unipool.stats().frameworks["torch"] == before - 2 * MiB


@pytest.mark.isolated(**FAKE_DRIVER)
def test_cpu_tensors_says_what_it_needs():
    with pytest.raises(ValueError, match="needs pool=managed"):
        unipool.install(cpu_tensors="managed")
    with pytest.raises(ValueError, match="needs pinned=on"):
        unipool.install(cpu_tensors="Pinned", pinned=False)


@on_each("", "cupy-*")
def test_cupys_pinned_memory_comes_from_the_pool(release):
    unipool.install(host_limit="64MiB")
    cupy = import_cupy()
    import cupyx

    array = cupyx.zeros_pinned(40 * MiB + 1, "uint8")
    assert owned("cupy") == 40 * MiB + 512
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match=r"cupy 40\.00 MiB") as caught:
        cupy.cuda.alloc_pinned_memory(40 * MiB)
    assert caught.value.status == 2
    view = array[5:]
    del array
    assert owned("cupy")
    del view
    pool = cupy.get_default_pinned_memory_pool()
    assert (owned("cupy"), pool.n_free_blocks(), pool.malloc(0).ptr) == (0, 1, 0)
    pool.free_all_blocks()
    assert (unipool.stats("host").reserved, pool.n_free_blocks()) == (0, 0)


@pytest.mark.isolated(**FAKE_DRIVER, UNIPOOL_PINNED="off")
def test_cupy_keeps_its_own_pool_when_asked():
    unipool.install()
    cupy = import_cupy()
    assert type(cupy.get_default_pinned_memory_pool()) is cupy.cuda.PinnedMemoryPool


@on_each("numba-0*")
def test_numbas_pinned_arrays_work_after_a_reset(release):
    unipool.install()
    from numba import cuda

    kept = cuda.pinned_array(MiB, "uint8")
    cuda.close()
    array = cuda.pinned_array(MiB, "uint8")
    context, address = ctypes.c_void_p(), ctypes.c_void_p(array.ctypes.data)
    driver("cuPointerGetAttribute", ctypes.byref(context), 1, address)
    assert context.value
    assert unipool.stats().host is None
    del kept


@pytest.mark.isolated(**FAKE_DRIVER)
def test_it_shows_in_stats_holders_traces_and_the_plot(tmp_path):
    unipool.install(trace=tmp_path / "trace.csv", limit="32MiB", spill="1GiB")
    assert unipool.stats().host is None
    with unipool.tag("batch"):
        pinned.allocate(MiB, _core.owner("loader"), 0)
    spilled = _core.allocate(64 * MiB, _core.owner("solver"), 0)
    ctypes.memset(spilled, 0, 8)
    stats = unipool.stats()
    assert stats.spilled_by == {"solver": 64 * MiB}
    assert "solver, still on the host" in repr(stats)
    assert stats.host.frameworks == {"loader": MiB, "solver": 64 * MiB, "other": 0}
    assert [each.tag for each in unipool.holders(" Host")] == [None, "batch"]
    unipool.install(trace="")
    arguments = "plot", tmp_path / "trace.csv", "--device", "host", "-o", tmp_path / "host.png"
    assert "loader" in output(python("-m", "unipool", *arguments))
    _core.free(spilled, 0)
    unipool.trim()
    assert unipool.stats().spilled_by == {}
    assert unipool.stats("host").reserved == 2 * MiB
