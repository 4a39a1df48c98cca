"""JAX's GPU client is made with its cuda_async allocator, whose driver calls are routed."""

import ctypes
import functools
import os
from typing import Any

import jax
from jax._src import xla_bridge

from .. import _core
from ..intercept import routing
from . import _xla
from ._problems import NotShared, Reporting, started_too_early

VARIABLE, VALUE = "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"
# JAX reports this share as its bytes_limit, and gives its collective buffers what is left.
DEFAULT_FRACTION = 0.75


def _gpus() -> list[Any]:
    backend = xla_bridge._backends.get("cuda")
    return list(backend.local_devices()) if backend else []


def _share_under_limit(device: int) -> float:
    total = _core.describe_device(device)[1]
    limit_on_device = _core.library.unipool_adapter_limit_on_device
    limit_on_device.restype = ctypes.c_uint64
    return float(limit_on_device(ctypes.c_uint64(total)) or total) / total


def _shared_options(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("allocator", "default") not in ("default", VALUE):
        raise NotShared(f"{VARIABLE}={options['allocator']} is set", f"unset {VARIABLE}")
    # To a program that chose this allocator itself, the fraction was never a cap.
    capped = "memory_fraction" in options and options.get("allocator") != VALUE
    unified = options.get("memory_fraction", 0) > 1
    routed = _xla.route("jax", "xla_cuda_plugin.so", capped=capped, unified=unified)
    if routed and not capped:
        present = range(_core.describe_driver()[1])
        visible = set(options.get("visible_devices") or present).intersection(present)
        shares = map(_share_under_limit, visible)
        options = options | {"memory_fraction": min([DEFAULT_FRACTION, *shares])}
    # It passes its limit to the driver only if it preallocates. Routed, that reserves nothing.
    return options | {"allocator": VALUE, "preallocate": routed}


def attach() -> None:
    if _gpus():
        if os.environ.get(VARIABLE, "").lower() != VALUE:
            raise started_too_early("JAX")
        routing.obstacles["jax"] = routing.TOO_LATE
        _xla.share_unrouted("jax", [gpu.local_hardware_id for gpu in _gpus()])
    make_client = xla_bridge.xla_client.make_c_api_client

    @functools.wraps(make_client)
    def make_shared_client(plugin_name: str, options: Any = None, *rest: Any, **more: Any) -> Any:
        shared = None
        with Reporting("jax"):
            if plugin_name == "cuda" and _xla.has_gpu():
                shared = _shared_options(dict(options or {}))
        client = make_client(plugin_name, shared or options, *rest, **more)
        with Reporting("jax"):
            if shared and not routing.confirm("jax"):
                _xla.share_unrouted(
                    "jax", [gpu.local_hardware_id for gpu in client.local_devices()]
                )
        return client

    xla_bridge.xla_client.make_c_api_client = make_shared_client


def usage(device: int) -> tuple[int, int] | None:
    for gpu in _gpus() if routing.obstacles.get("jax") else []:
        if gpu.local_hardware_id == device and (counters := gpu.memory_stats()):
            return counters["bytes_in_use"], counters["peak_bytes_in_use"]
    return None


def fill(size: int) -> tuple[Any, int]:
    with jax.default_device(jax.devices("gpu")[0]):
        array = jax.numpy.ones((size // 4096, 1024), "float32").block_until_ready()
    return array, array.unsafe_buffer_pointer()
