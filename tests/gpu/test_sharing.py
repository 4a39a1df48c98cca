"""Each framework lands in the one pool. These need little memory, and can run side by side."""

import ctypes
import importlib
import itertools
import json
import os

import pytest
from helpers import ROOT, GiB, MiB, command, driver_threshold, output, program, python

import unipool
from unipool import _core, frameworks

isolated = pytest.mark.isolated
TRIO = ["torch", "cupy", "jax"]


def fill(name, size=MiB):
    importlib.import_module(frameworks.MODULES[name])
    return frameworks.adapter(name).fill(size)


def is_shared(address):
    return _core.pool_of(address) == unipool.pool_handle()


def assert_shared(name):
    _array, address = fill(name)
    assert is_shared(address)
    assert not frameworks.problems


@isolated
@pytest.mark.parametrize("order", list(itertools.permutations(TRIO)), ids="-".join)
def test_s2_install_before_between_and_after_the_imports(order):
    importlib.import_module(order[0])
    unipool.install()
    assert not _core.library.unipool_adapter_context_exists()
    importlib.import_module(order[1])
    unipool.install()
    importlib.import_module(order[2])
    for name in order:
        assert_shared(name)
    assert driver_threshold() == unipool.stats().release_threshold


@isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_s2_install_after_the_first_arrays():
    older = {name: fill(name, 64 * MiB)[0] for name in TRIO}
    with pytest.warns(unipool.SharingWarning, match=r"jax is not.*call unipool.install\(\) first"):
        unipool.install()
    for name in ("torch", "cupy"):
        _array, address = fill(name)
        assert is_shared(address)
        assert float(older[name].sum()) == 16 * MiB
    import torch

    older["torch"].record_stream(torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == 64 * MiB
    older.clear()
    assert torch.cuda.memory_allocated() == 0


@isolated
@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_s4_our_threshold_holds_when_it_is_the_only_framework(name):
    unipool.install()
    pytest.importorskip(name)
    _array, address = fill(name, 64 * MiB)
    assert driver_threshold() > GiB
    assert driver_threshold() == unipool.stats().release_threshold
    assert is_shared(address)
    assert 64 * MiB <= unipool.stats().frameworks[name] < 65 * MiB


@isolated
def test_f2_each_framework_has_its_own_peak():
    unipool.install()
    import torch

    fill("torch", 4 * GiB)
    unipool.trim()
    unipool.reset_peaks()
    torch.cuda.reset_peak_memory_stats()
    arrays = [fill("torch", GiB), fill("cupy", 2 * GiB)]
    assert unipool.stats().frameworks == {"torch": GiB, "cupy": 2 * GiB, "other": 0}
    arrays.clear()
    assert torch.cuda.max_memory_allocated() == GiB
    assert unipool.stats().used_peak == unipool.stats().allocated_peak == 3 * GiB


@isolated
def test_s3_cuda_core_and_plain_malloc_async_share():
    unipool.install()
    import cupy
    from cuda.core import Device

    assert_shared("cupy")
    device = Device()
    device.set_current()
    buffer = device.allocate(64 * MiB, stream=device.default_stream)
    plain = cupy.cuda.runtime.mallocAsync(64 * MiB, 0)
    assert is_shared(int(buffer.handle)) and is_shared(plain)
    assert unipool.stats().frameworks["other"] == 128 * MiB


@isolated
def test_rmm_moves_to_a_view_of_the_pool():
    unipool.install()
    rmm = pytest.importorskip("rmm")
    assert not _core.library.unipool_adapter_context_exists()
    first = rmm.DeviceBuffer.to_device(b"first")
    second = rmm.DeviceBuffer.to_device(b"second")
    assert isinstance(rmm.mr.get_current_device_resource(), rmm.mr.CudaAsyncViewMemoryResource)
    assert is_shared(first.ptr) and is_shared(second.ptr)
    assert first.tobytes() + second.tobytes() == b"firstsecond"
    del first, second
    unipool.trim()
    assert unipool.stats().used == 0


@isolated
def test_numba_runs_kernels_on_pool_memory(monkeypatch):
    unipool.install()
    import numpy
    from numba import cuda

    # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 has dropped.
    monkeypatch.setattr(numpy, "row_stack", numpy.vstack, raising=False)

    @cuda.jit
    def double(values):
        values[cuda.grid(1)] *= 2

    stream = cuda.stream()
    array = cuda.to_device(numpy.arange(256.0), stream)
    double[1, 256, stream](array)
    assert array.copy_to_host().sum() == 255 * 256
    assert is_shared(array.__cuda_array_interface__["data"][0])
    assert unipool.stats().frameworks["numba"] == 2048
    del array, stream
    assert unipool.stats().frameworks["numba"] == 0
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="out of memory"):
        cuda.device_array(2 * unipool.stats().device_total, "uint8")


@isolated
def test_s5_thinc_leaves_cupy_on_the_pool(monkeypatch):
    unipool.install()
    api = pytest.importorskip("thinc.api")
    import cupy
    import torch

    # Only its check for TensorFlow is stood in for, where that is not installed.
    monkeypatch.setattr("thinc.backends.assert_tensorflow_installed", lambda: None)
    api.require_gpu()
    model = api.PyTorchWrapper(torch.nn.Linear(4, 2).cuda())
    for step in (
        lambda: model.predict(cupy.ones((3, 4), "float32")),
        api.use_pytorch_for_gpu_memory,
        api.use_tensorflow_for_gpu_memory,
        lambda: api.set_gpu_allocator("pytorch"),
    ):
        step()
        before = unipool.stats().frameworks["cupy"]
        array = cupy.empty(MiB, "uint8")
        assert unipool.stats().frameworks["cupy"] == before + MiB
        del array


@isolated
def test_onnxruntime_options_work_when_called_as_it_calls_them():
    import cupy

    options = {name: int(address) for name, address in unipool.onnxruntime_options().items()}
    address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(options["gpu_external_alloc"])(MiB)
    memory = cupy.cuda.UnownedMemory(address, MiB, None, 0)
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.ndarray(MiB, "uint8", cupy.cuda.MemoryPointer(memory, 0))
        array.fill(1)
        assert array.sum().get() == MiB
    assert is_shared(address)
    assert unipool.stats().frameworks["onnxruntime"] == MiB
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(options["gpu_external_free"])(address)
    ctypes.CFUNCTYPE(None)(options["gpu_external_empty_cache"])()
    assert unipool.stats().reserved == 0


def assert_hooks_serve(torch):
    assert torch.cuda.get_allocator_backend() == "pluggable"
    older = torch.full((1024,), 5.0, device="cuda")
    assert is_shared(older.data_ptr())
    assert torch.empty(0, device="cuda").numel() == 0
    with pytest.raises(RuntimeError, match=r"CUDA out of memory\."):
        torch.empty(2 * unipool.stats().device_total, dtype=torch.uint8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (older + 1) * 2
        del older
    others = [torch.zeros(1024, device="cuda") for _ in range(4)]
    graph.replay()
    assert result.eq(12).all() and not torch.stack(others).any()


@isolated
def test_the_torch_hooks_work_alone():
    import torch

    memory = torch.cuda.memory
    memory.change_current_allocator(
        memory.CUDAPluggableAllocator(
            unipool.library_path(), "unipool_torch_alloc", "unipool_torch_free"
        )
    )
    assert_hooks_serve(torch)


@isolated(CXX="no-such-compiler")
def test_with_no_compiler_torch_falls_back_to_the_hooks(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("unipool._torch_build.PREBUILT", tmp_path)
    with pytest.warns(unipool.SharingWarning, match="without memory statistics.*install g\\+\\+"):
        unipool.install(build_dir=tmp_path)
    assert_hooks_serve(torch)
    side, data = torch.cuda.Stream(), torch.ones(1024, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        seen = data.clone()
    data.record_stream(side)
    del data
    others = [torch.zeros(1024, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert seen.all() and not others[0].any()


@isolated(CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1", CUPY_GPU_MEMORY_LIMIT=str(64 * MiB))
def test_cupys_own_variables_still_apply():
    unipool.install()
    import cupy

    assert_shared("cupy")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(65 * MiB, "uint8")


def test_l4_exit_with_live_arrays_and_fork():
    result = program(
        """
        import importlib, os, sys, unipool, warnings
        from unipool import _child, frameworks
        warnings.filterwarnings("ignore", ".*fork")
        unipool.install(idle_release=0.01)
        arrays = {}
        for name in filter(_child.is_installed, ["torch", "cupy", "jax", "numba", "rmm"]):
            importlib.import_module(frameworks.MODULES[name])
            arrays[name] = [frameworks.adapter(name).fill(size) for size in (4096, 64 << 20)]
        if not os.fork():
            del arrays["torch"], arrays["cupy"], arrays["numba"]
            os._exit(0)
        sys.exit(os.wait()[1])
        """,
        TF_CPP_MIN_LOG_LEVEL="2",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_doctor_finds_every_installed_framework_in_the_pool():
    report = json.loads(output(command("doctor", "--json")))
    print({found["name"]: found["version"] for found in report["frameworks"]})
    assert {found["name"] for found in report["frameworks"] if found["shared"]} >= set(TRIO)


def test_run_reaches_torchruns_workers(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import torch; print(torch.ones(1).cuda().item(), torch.cuda.get_allocator_backend())"
    )
    address = ["--master-addr=127.0.0.1", f"--master-port={20000 + os.getpid() % 10000}"]
    result = command("run", "-m", "torch.distributed.run", "--nproc-per-node=2", *address, script)
    assert output(result).count("unipool") == 2


@pytest.mark.parametrize("name", ["cupy", "jax", "tensorflow", "thinc"])
def test_example(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    assert "pool reserved" in output(python(ROOT / f"docs/examples/torch_and_{name}.py"))
