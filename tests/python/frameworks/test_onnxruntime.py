"""The options that the real ONNX Runtime passes on to its CUDA provider, which is not run."""

import ctypes

import pytest
from helpers import MiB, driver, use_device
from versions import on_each

import unipool
from unipool import _core

CUDA = "CUDAExecutionProvider"


def passed_on(options, *other_providers):
    """What InferenceSession hands to its compiled part."""
    import onnxruntime
    from onnxruntime.capi import _pybind_state

    class Recorder:
        def __init__(self, *_):
            pass

        def initialize_session(self, _providers, all_options, *_):
            raise KeyboardInterrupt(all_options[0])

    _pybind_state.InferenceSession = Recorder
    with pytest.raises(KeyboardInterrupt) as caught:
        onnxruntime.InferenceSession(b"model", providers=[(CUDA, options), *other_providers])
    return caught.value.args[0]


@on_each("onnxruntime-*", FAKE_CUDA_DEVICES="2")
def test_memory_is_on_the_sessions_device_and_is_reused_at_once(release):
    for device, chosen in enumerate([{}, {"device_id": 1}]):
        options = passed_on(chosen | unipool.onnxruntime_options(), "CPUExecutionProvider")
        assert "gpu_external_empty_cache" not in options
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(
            int(options["gpu_external_alloc"])
        )
        free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(options["gpu_external_free"]))
        for _ in range(3):
            use_device(1 - device)
            address = allocate(MiB)
            assert _core.pool_of(address) == unipool.pool_handle(device)
            use_device(device)
            driver("cuMemsetD8Async", ctypes.c_void_p(address), 0, 8, None)
            free(address)
        stats = unipool.stats(device)
        assert (stats.hits, stats.framework_peaks["onnxruntime"], stats.allocated) == (2, MiB, 0)


@on_each("onnxruntime-*")
def test_a_session_that_cannot_use_the_hooks_keeps_its_own_allocator(release):
    hooks = unipool.onnxruntime_options()
    with pytest.warns(unipool.SharingWarning, match="cannot use enable_cuda_graph"):
        assert passed_on(hooks | {"enable_cuda_graph": True}) == {"enable_cuda_graph": "True"}
    assert passed_on(hooks | {"user_compute_stream": 64}) == {"user_compute_stream": "64"}
    assert passed_on(hooks | {"device_id": 64}) == {"device_id": "64"}
    assert passed_on(hooks, "TensorrtExecutionProvider") == {}
    assert "gpu_external_alloc" in passed_on(hooks | {"enable_cuda_graph": False})
    assert passed_on({"gpu_external_free": "1"}) == {"gpu_external_free": "1"}
