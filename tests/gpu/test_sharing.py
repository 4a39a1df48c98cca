"""Each framework lands in the one pool. None needs the whole GPU, so they run side by side."""

import ctypes
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import (
    ROOT,
    GiB,
    MiB,
    command,
    default_pool,
    driver_threshold,
    output,
    program,
    python,
)

import unipool
from unipool import _core, frameworks
from unipool.intercept import routing

isolated = pytest.mark.isolated
TRIO = ["torch", "cupy", "jax"]


def fill(name, size=MiB):
    importlib.import_module(frameworks.MODULES[name])
    return frameworks.adapter(name).fill(size)


def is_shared(address):
    return _core.pool_of(address) == unipool.pool_handle()


def held_by(name):
    return unipool.stats().frameworks.get(name, 0)


def checked(answer):
    """The value that a call of cuda.bindings gives after its status."""
    assert answer[0] == 0, answer[0]
    return answer[-1]


def assert_shared(name):
    _array, address = fill(name)
    assert is_shared(address)
    assert not frameworks.problems


@isolated
@pytest.mark.parametrize("order", list(itertools.permutations(TRIO)), ids="-".join)
def test_install_before_between_and_after_the_imports(order):
    importlib.import_module(order[0])
    unipool.install()
    assert not _core.library.unipool_adapter_context_exists()
    importlib.import_module(order[1])
    unipool.install()
    importlib.import_module(order[2])
    for name in order:
        assert_shared(name)
    assert driver_threshold(unipool.pool_handle()) == unipool.stats().release_threshold


@isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_install_after_the_first_arrays():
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
def test_our_threshold_holds_when_it_is_the_only_framework(name):
    unipool.install()
    pytest.importorskip(name)
    _array, address = fill(name, 64 * MiB)
    assert driver_threshold(unipool.pool_handle()) > GiB
    assert driver_threshold(unipool.pool_handle()) == unipool.stats().release_threshold
    assert is_shared(address)
    assert 64 * MiB <= unipool.stats().frameworks[name] < 128 * MiB
    assert routing.confirm(name) and not unipool.stats().outside


@isolated
def test_each_framework_has_its_own_peak():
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
def test_cuda_core_and_plain_malloc_async_share():
    unipool.install()
    import cupy
    from cuda.core import Device

    assert_shared("cupy")
    device = Device()
    device.set_current()
    buffer = device.allocate(64 * MiB, stream=device.default_stream)
    plain = cupy.cuda.runtime.mallocAsync(64 * MiB, 0)
    # CuPy has a runtime of its own, which is not routed, and so takes from the default pool.
    assert is_shared(int(buffer.handle)) and _core.pool_of(plain) == default_pool().value
    assert (held_by("cuda.bindings"), held_by("other")) == (64 * MiB + 512, 64 * MiB)
    buffer.close()
    assert held_by("cuda.bindings") == 0


@isolated(UNIPOOL_LIMIT="1GiB")
def test_the_limit_binds_jax_and_it_is_healthy_afterwards():
    unipool.install()
    import jax

    step = jax.jit(lambda x: jax.numpy.tanh(x) + 1)
    kept, _ = fill("jax", 64 * MiB)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        fill("jax", 4 * GiB)
    assert unipool.stats().reserved_peak < GiB
    assert_shared("torch")
    step(kept).block_until_ready()
    before = unipool.stats()
    for _ in range(20):
        assert float(step(kept)[0, 0]) > 1
    after, own = unipool.stats(), jax.devices()[0].memory_stats()
    assert after.hits + after.misses >= before.hits + before.misses + 20
    assert after.failures == before.failures
    assert after.frameworks["jax"] >= 64 * MiB and own["bytes_in_use"] >= 64 * MiB
    assert own["bytes_limit"] == pytest.approx(GiB, rel=0.01)


@isolated(XLA_PYTHON_CLIENT_MEM_FRACTION="0.02")
def test_jaxs_memory_fraction_holds(shared):
    percent = _core.describe_device(0)[1] // 100
    kept, _ = fill("jax", percent)
    assert kept.device.memory_stats()["bytes_limit"] == pytest.approx(2 * percent, rel=0.02)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        fill("jax", 3 * percent // 2)
    assert float(kept[0, 0]) == 1


@isolated
def test_cuda_bindings_keeps_the_drivers_semantics(shared):
    from cuda.bindings import runtime as cuda

    def first_byte(address, stream):
        byte = ctypes.c_ubyte()
        to_host = cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        checked(cuda.cudaMemcpyAsync(ctypes.addressof(byte), address, 1, to_host, stream))
        checked(cuda.cudaStreamSynchronize(stream))
        return byte.value

    def used():
        which = cuda.cudaMemPoolAttr.cudaMemPoolAttrUsedMemCurrent
        return int(checked(cuda.cudaMemPoolGetAttribute(pool, which)))

    one, other = (checked(cuda.cudaStreamCreateWithFlags(1)) for _ in range(2))
    pool = checked(cuda.cudaDeviceGetDefaultMemPool(0))
    plain = checked(cuda.cudaMalloc(MiB))
    checked(cuda.cudaIpcGetMemHandle(plain))
    pooled = checked(cuda.cudaMallocFromPoolAsync(MiB, pool, one))
    assert MiB <= used() < 2 * MiB
    if shared:
        assert is_shared(pooled) and held_by("cuda.bindings") == 2 * MiB + 512
    checked(cuda.cudaStreamSynchronize(one))
    checked(cuda.cudaFreeAsync(pooled, other))
    checked(cuda.cudaDeviceSynchronize())
    assert used() == 0

    checked(cuda.cudaStreamBeginCapture(one, cuda.cudaStreamCaptureMode(0)))
    node = checked(cuda.cudaMallocAsync(MiB, one))
    checked(cuda.cudaMemsetAsync(node, 7, MiB, one))
    checked(cuda.cudaMemcpyAsync(plain, node, MiB, cuda.cudaMemcpyKind.cudaMemcpyDefault, one))
    checked(cuda.cudaFreeAsync(node, one))
    graph = checked(cuda.cudaGraphInstantiate(checked(cuda.cudaStreamEndCapture(one)), 0))
    for _ in range(2):
        checked(cuda.cudaGraphLaunch(graph, one))
    assert first_byte(plain, one) == 7
    checked(cuda.cudaFree(plain))
    assert not shared or held_by("cuda.bindings") == 0


@isolated
def test_a_free_that_is_not_routed_cannot_take_a_segment():
    unipool.install()
    from cuda.bindings import runtime as cuda

    first = checked(cuda.cudaMallocAsync(4096, 0))
    used = unipool.stats().used
    unrouted = ctypes.CDLL("libcuda.so.1")
    assert unrouted.cuMemFreeAsync(ctypes.c_uint64(first), None) != 0
    assert unrouted.cuMemFree_v2(ctypes.c_uint64(first)) != 0
    checked(cuda.cudaDeviceSynchronize())
    assert unipool.stats().used == used and is_shared(first)


@isolated
def test_a_runtime_that_is_not_routed_allocates_in_a_capture(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.cuda.runtime.freeAsync(cupy.cuda.runtime.mallocAsync(MiB, stream.ptr), stream.ptr)
        stream.end_capture().launch()
        stream.synchronize()


@isolated
def test_the_shared_runtime_is_routed_under_the_profiler_and_nccl(shared, torch):
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    pooled, plain, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(MiB)
    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        values = torch.ones(MiB, device="cuda")
        distributed.all_reduce(values)
        before = shared and held_by("cudart")
        assert runtime.cudaMallocAsync(ctypes.byref(pooled), size, None) == 0
        assert runtime.cudaMalloc(ctypes.byref(plain), size) == 0
        assert not shared or held_by("cudart") - before == 2 * MiB + 512
        assert runtime.cudaFreeAsync(pooled, None) == runtime.cudaFree(plain) == 0
        assert not shared or held_by("cudart") == before
        assert values.sum().item() == MiB
    assert any("elementwise" in event.name for event in profile.events())
    distributed.destroy_process_group()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is absent")
def test_routing_works_under_compute_sanitizer():
    source = """if True:
        import unipool; unipool.install()
        from cuda.bindings import runtime as cuda
        for _ in range(3):
            _, address = cuda.cudaMallocAsync(4096, 0)
            assert cuda.cudaMemsetAsync(address, 1, 4096, 0) == (0,)
            assert cuda.cudaFreeAsync(address, 0) == (0,)
        print("peak", unipool.stats().framework_peaks["cuda.bindings"])"""
    tool = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    result = subprocess.run([*tool, sys.executable, "-c", source], capture_output=True, text=True)
    assert "peak 4608" in output(result)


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
    assert held_by("rmm") >= 11 and not unipool.stats().outside
    del first, second
    assert held_by("rmm") == 0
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
def test_thinc_leaves_cupy_on_the_pool(monkeypatch):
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


def test_a_trace_shows_all_three_frameworks(tmp_path):
    trace = tmp_path / "pipeline.csv"
    print(output(command("run", "--trace", trace, ROOT / "docs/examples/pipeline.py")))
    timeline = pytest.importorskip("unipool.profiler.plot").read(str(trace), 0)
    assert timeline.failure_count == 1
    assert timeline.peak().total <= timeline.reserved_peak
    for name in ("cupy", "torch", "jax"):
        assert (
            max(moment.held.get(name, 0) for moment in timeline.moments)
            > timeline.reserved_peak / 2
        )


def test_a_job_starts_under_a_schedulers_limit_on_addresses(shared):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_AS, ({100 * GiB}, {100 * GiB}))
        import unipool
        if {shared}:
            unipool.install()
        import torch
        data = torch.ones({64 * MiB}, dtype=torch.int32).pin_memory().cuda()
        print(data.sum().item(), torch.cuda.get_allocator_backend())
        assert not {shared} or unipool.stats().frameworks["torch"] >= data.nbytes
        """
    assert output(program(source)).split() == [str(64 * MiB), "unipool" if shared else "native"]


def test_exit_with_live_arrays_and_fork():
    result = program(
        """
        import importlib, os, sys, unipool, warnings
        from unipool import frameworks
        from unipool.cli import child
        warnings.filterwarnings("ignore", ".*fork")
        unipool.install(idle_release=0.01)
        arrays = {}
        for name in filter(child.is_installed, ["torch", "cupy", "jax", "numba", "rmm"]):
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
    routed = [*report["frameworks"], *report["libraries"]]
    assert {each["name"] for each in routed if each.get("routed")} >= {"jax", *routing.LIBRARIES}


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
