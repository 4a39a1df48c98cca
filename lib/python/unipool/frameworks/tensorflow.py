"""TensorFlow draws from the default pool if TF_GPU_ALLOCATOR says so when its devices are built."""

import ctypes
import functools
import os
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib, session
from tensorflow.python.eager import context

from . import Reporting, _xla, problems, started_too_early

VARIABLE, VALUE = "TF_GPU_ALLOCATOR", "cuda_malloc_async"
_joined: list[int] = []


def _eager_started() -> bool:
    current = context.context_safe()
    return current is not None and bool(current._initialized)


def _visible_gpus() -> list[int]:
    return [int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")]


def _join() -> None:
    if "tensorflow" not in problems and os.environ.get(VARIABLE) == VALUE:
        _joined[:] = _visible_gpus()
        _xla.joined("tensorflow", _joined)


def _around_device_creation(holder: Any, name: str) -> None:
    create = getattr(holder, name)

    @functools.wraps(create)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if name == "ensure_initialized" and arguments[0]._initialized:
            return create(*arguments, **keywords)
        with Reporting("tensorflow"):
            if _xla.has_gpu():
                _xla.select(VARIABLE, VALUE)
        result = create(*arguments, **keywords)
        with Reporting("tensorflow"):
            _join()
        return result

    setattr(holder, name, wrapper)


def attach() -> None:
    if not tf.test.is_built_with_cuda():
        return
    if _eager_started() and _visible_gpus():
        if os.environ.get(VARIABLE) != VALUE:
            raise started_too_early("TensorFlow")
        _join()
    # The variable is set only at these points, when the driver can be asked about pools.
    _around_device_creation(context.Context, "ensure_initialized")
    _around_device_creation(session.BaseSession, "__init__")
    _around_device_creation(device_lib, "list_local_devices")


def usage(device: int) -> tuple[int, int] | None:
    if device not in _joined or not _eager_started():
        return None
    counters = tf.config.experimental.get_memory_info(f"GPU:{_joined.index(device)}")
    return counters["current"], counters["peak"]


def fill(size: int) -> tuple[Any, int]:
    if not tf.config.list_logical_devices("GPU"):
        raise RuntimeError("TensorFlow sees no GPU")
    with tf.device("GPU:0"):
        tensor = tf.ones((size // 4096, 1024))
    return tensor, address(tensor)


def address(tensor: Any) -> int:
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    described = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_size_t.from_address(described).value  # a DLTensor starts with its data
