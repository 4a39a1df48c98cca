"""The real CuPy on the fake driver.

CuPy has the CUDA runtime linked in, and that starts only on a real driver. But CuPy's modules reach
it through C functions that one of them exports, and those are replaced here before the rest load.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_ssize_t, c_uint, c_void_p, py_object

import pytest
from helpers import driver, use_device

_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_name_of = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_ON_DEVICE = 2
_RELAXED = 2
_kept = []
_thread = threading.local()


def new_stream(flags=1, _priority=0):
    stream = c_void_p()
    driver("cuStreamCreate", byref(stream), flags)
    return stream.value


def destroy_stream(stream):
    driver("cuStreamDestroy_v2", c_void_p(stream))


def _set_device(device):
    use_device(device)
    _thread.device = device


def _get_device():
    if not hasattr(_thread, "device"):
        _set_device(0)
    return _thread.device


def _malloc(size):
    ptr = c_void_p()
    driver("cuMemAlloc_v2", byref(ptr), c_size_t(size))
    return ptr.value


def _new_event(flags=0):
    event = c_void_p()
    driver("cuEventCreate", byref(event), flags)
    return event.value


def _begin_capture(stream):
    driver("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)


def _end_capture(stream):
    graph = c_void_p()
    driver("cuStreamEndCapture", c_void_p(stream), byref(graph))
    return graph.value


def _instantiate(graph):
    ready = c_void_p()
    driver("cuGraphInstantiateWithFlags", byref(ready), c_void_p(graph), c_size_t(0))
    return ready.value


def _device_count():
    count = c_int()
    driver("cuDeviceGetCount", byref(count))
    return count.value


def _can_access_peer(device, peer):
    possible = c_int()
    driver("cuDeviceCanAccessPeer", byref(possible), device, peer)
    return possible.value


def _copy(to, source, size, _kind, stream=0):
    driver("cuMemcpyAsync", *map(c_void_p, (to, source, size, stream)))


def _context_of(device):
    context = c_void_p()
    driver("cuDevicePrimaryCtxRetain", byref(context), device)
    return context.value


def _peer_copy(to, to_device, source, source_device, size, stream=0):
    ends = to, _context_of(to_device), source, _context_of(source_device)
    driver("cuMemcpyPeerAsync", *map(c_void_p, (*ends, size, stream)))


def _calling(name, *more):
    return lambda *handles: driver(name, *map(c_void_p, handles), *more)


def import_cupy():
    pytest.importorskip("cupy_backends")
    from cupy_backends.cuda.api import runtime

    def describe_pointer(ptr):
        device = ctypes.CDLL("libcuda.so.1").fake_cuda_device_of(c_void_p(ptr))
        return runtime.PointerAttributes(
            _get_device() if device < 0 else device, ptr, 0, _ON_DEVICE
        )

    for name, function, result, *arguments in [
        ("getDevice", _get_device, c_int),
        ("setDevice", _set_device, py_object, c_int),
        ("_ensure_context", lambda: None, py_object),
        ("getDeviceCount", lambda: 2, c_int),
        ("deviceCanAccessPeer", _can_access_peer, c_int, c_int, c_int),
        ("_deviceEnsurePeerAccess", lambda: None, py_object),
        ("memcpy", _copy, py_object, c_ssize_t, c_ssize_t, c_size_t, c_int),
        ("memcpyAsync", _copy, py_object, c_ssize_t, c_ssize_t, c_size_t, c_int, c_ssize_t),
        ("streamCreate", lambda: new_stream(0), c_ssize_t),
        ("streamCreateWithFlags", new_stream, c_ssize_t, c_uint),
        ("streamCreateWithPriority", new_stream, c_ssize_t, c_uint, c_int),
        ("streamDestroy", destroy_stream, py_object, c_ssize_t),
        ("streamSynchronize", _calling("cuStreamSynchronize"), py_object, c_ssize_t),
        ("streamIsCapturing", lambda: 0, c_int),
        ("streamBeginCapture", _begin_capture, py_object, c_ssize_t),
        ("streamEndCapture", _end_capture, c_ssize_t, c_ssize_t),
        ("graphInstantiate", _instantiate, c_ssize_t, c_ssize_t),
        ("graphDestroy", _calling("cuGraphDestroy"), py_object, c_ssize_t),
        ("graphExecDestroy", _calling("cuGraphExecDestroy"), py_object, c_ssize_t),
        ("streamWaitEvent", _calling("cuStreamWaitEvent", 0), py_object, c_ssize_t, c_ssize_t),
        ("eventCreateWithFlags", _new_event, c_ssize_t, c_uint),
        ("eventRecord", _calling("cuEventRecord"), py_object, c_ssize_t, c_ssize_t),
        ("eventDestroy", _calling("cuEventDestroy_v2"), py_object, c_ssize_t),
        ("pointerGetMemoryType", lambda: _ON_DEVICE, c_int),
        ("pointerGetAttributes", describe_pointer, py_object, c_ssize_t),
        ("malloc", _malloc, c_ssize_t, c_size_t),
        ("free", lambda ptr: driver("cuMemFree_v2", c_void_p(ptr)), py_object, c_ssize_t),
    ]:
        if capsule := runtime.__pyx_capi__.get(name):
            callback = ctypes.PYFUNCTYPE(result, *arguments)(function)
            _kept.extend([capsule, callback])
            runtime.__pyx_capi__[name] = _new_capsule(callback, _name_of(capsule), None)
    ctypes.pythonapi.Py_IncRef(py_object(_kept))  # CuPy calls them until the process ends
    vars(runtime).update(  # for callers in Python
        getDevice=_get_device,
        setDevice=_set_device,
        getDeviceCount=_device_count,
        deviceCanAccessPeer=_can_access_peer,
        pointerGetAttributes=describe_pointer,
        memcpy=_copy,
        memcpyAsync=_copy,
        memcpyPeer=_peer_copy,
        memcpyPeerAsync=_peer_copy,
    )
    _set_device(0)
    import cupy

    return cupy
