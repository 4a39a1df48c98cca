"""How frameworks get attached. CuPy and TensorFlow are the real ones, on the stand-in driver."""

import ctypes
import importlib.util
import os
import sys
import types

import pytest
from helpers import STAND_IN, MiB, XlaAllocator, driver, driver_threshold, use_device

import unipool
from unipool import _core, _imports, frameworks

pytestmark = pytest.mark.isolated(**STAND_IN)
isolated = pytest.mark.isolated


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


def imitate_jax():
    """The little of JAX that the adapter touches. The real one is tested on a GPU."""
    gpu = types.SimpleNamespace(local_hardware_id=0)
    bridge = types.SimpleNamespace(_backends={})

    def backends():
        if not bridge._backends and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == "cuda_async":
            XlaAllocator(threshold=0)
        bridge._backends["cuda"] = types.SimpleNamespace(local_devices=lambda: [gpu])

    bridge.backends = backends
    sys.modules["jax"] = types.SimpleNamespace(config=types.SimpleNamespace(jax_platforms=None))
    sys.modules["jax._src"] = types.SimpleNamespace(xla_bridge=bridge)
    sys.modules["jax_plugins"] = types.SimpleNamespace(__spec__=object())
    return bridge


def test_s4_our_threshold_is_back_once_jax_has_started():
    bridge = imitate_jax()
    unipool.install()
    bridge.backends()
    assert driver_threshold() == 1536 * MiB
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_s2_jax_that_has_already_started_is_reported():
    imitate_jax().backends()
    with pytest.warns(unipool.SharingWarning, match=r"jax is not.*unipool.install\(\) first"):
        unipool.install()


@pytest.fixture
def tensorflow(request):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    if request.config.getoption("inside"):
        unipool.install()
        return importlib.import_module("tensorflow")


def copy_to_gpu(tensorflow):
    import numpy

    with tensorflow.device("GPU:0"):
        tensor = tensorflow.identity(numpy.arange(MiB, dtype="float32"))
    assert tensor.numpy()[-1] == MiB - 1
    return tensor, frameworks.adapter("tensorflow").address(tensor)


def test_s4_tensorflow_allocates_from_the_pool_under_our_threshold(tensorflow):
    _tensor, address = copy_to_gpu(tensorflow)
    assert driver_threshold() == 1536 * MiB
    assert _core.pool_of(address) == unipool.pool_handle()
    assert unipool.stats().frameworks["tensorflow"] == pytest.approx(4 * MiB, rel=0.01)


@isolated(FAKE_CUDA_POOLS="0")
def test_tensorflow_is_not_steered_into_its_abort(tensorflow):
    with pytest.warns(unipool.SharingWarning, match="GPU 0 has no memory pools"):
        tensorflow.config.list_logical_devices()
    assert "TF_GPU_ALLOCATOR" not in os.environ


@isolated(TF_GPU_ALLOCATOR="cuda_malloc")
def test_the_users_own_tensorflow_setting_is_kept_and_reported(tensorflow):
    with pytest.warns(unipool.SharingWarning, match="TF_GPU_ALLOCATOR=cuda_malloc is set"):
        tensorflow.config.list_logical_devices()
    assert os.environ["TF_GPU_ALLOCATOR"] == "cuda_malloc"


def test_cupys_allocator_follows_the_stream_and_raises_cupys_error(monkeypatch):
    """CuPy's runtime will not start on the stand-in, so its device and stream come from here."""
    cupy = pytest.importorskip("cupy")
    from cupy_backends.cuda import stream as backend

    current, alive = ctypes.c_void_p(0), []
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    for module, name, signature, answer in [
        (cupy.cuda.device, "get_device_id", b"int (int __pyx_skip_dispatch)", lambda _: 0),
        (backend, "get_stream_ptr", b"intptr_t (int)", lambda _: current.value or 0),
    ]:
        alive += [signature, ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int)(answer)]
        monkeypatch.setitem(module.__pyx_capi__, name, new_capsule(alive[-1], signature, None))
    monkeypatch.setattr(cupy.cuda, "get_device_id", lambda: 0)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", object)
    monkeypatch.setattr(frameworks.adapter("cupy").SharedPool, "get_limit", lambda _: 0)
    unipool.install()

    pool = cupy.get_default_memory_pool()
    first = cupy.cuda.alloc(1000)
    assert (first.mem.size, first.device_id, pool.used_bytes()) == (1024, 0, 1024)
    address = first.ptr
    del first
    assert cupy.cuda.alloc(1000).ptr == address
    use_device()
    driver("cuStreamCreate", ctypes.byref(current), 1)
    assert cupy.cuda.alloc(1000).ptr != address
    assert cupy.cuda.alloc(0).ptr == 0
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"total capacity of 2\.00 GiB"):
        cupy.cuda.alloc(4 << 30)
    pool.free_all_blocks()
    assert pool.total_bytes() == 0
