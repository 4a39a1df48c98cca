"""JAX draws from the default pool once its backend has started with the cuda_async allocator."""

import functools
import importlib.util
import os
from typing import Any

import jax
from jax._src import xla_bridge

from . import Reporting, _xla, problems, started_too_early

VARIABLE, VALUE = "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"


def _gpus() -> list[Any]:
    backend = xla_bridge._backends.get("cuda")
    return list(backend.local_devices()) if backend else []


def _may_use_cuda() -> bool:
    platforms = jax.config.jax_platforms or "cuda"
    wanted = "cuda" in platforms or "gpu" in platforms
    return wanted and importlib.util.find_spec("jax_plugins") is not None


def _join() -> None:
    if _gpus() and "jax" not in problems:
        _xla.joined("jax", [gpu.local_hardware_id for gpu in _gpus()])


def attach() -> None:
    if os.environ.get(VARIABLE, "").lower() == VALUE:  # JAX ignores its case
        os.environ[VARIABLE] = VALUE
    elif _gpus():
        raise started_too_early("JAX")
    _join()
    start_backends = xla_bridge.backends

    @functools.wraps(start_backends)
    def backends() -> Any:
        if xla_bridge._backends:
            return start_backends()
        with Reporting("jax"):
            if _may_use_cuda() and _xla.has_gpu():
                _xla.select(VARIABLE, VALUE)
                os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        started = start_backends()
        with Reporting("jax"):
            _join()
        return started

    xla_bridge.backends = backends


def usage(device: int) -> tuple[int, int] | None:
    for gpu in _gpus():
        if gpu.local_hardware_id == device and (counters := gpu.memory_stats()):
            return counters["bytes_in_use"], counters["peak_bytes_in_use"]
    return None


def fill(size: int) -> tuple[Any, int]:
    with jax.default_device(jax.devices("gpu")[0]):
        array = jax.numpy.ones((size // 4096, 1024), "float32").block_until_ready()
    return array, array.unsafe_buffer_pointer()
