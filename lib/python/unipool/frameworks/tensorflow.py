"""TensorFlow's devices are built with its cuda_malloc_async allocator, whose calls are routed."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib, session
from tensorflow.python.eager import context
from tensorflow.python.training import server_lib

from ..intercept import routing
from ..interop.borrows import address_in
from . import _xla
from ._problems import NotShared, Reporting, problems, started_too_early

VARIABLE, VALUE = "TF_GPU_ALLOCATOR", "cuda_malloc_async"
_device_of: list[int] = []  # by logical GPU; filled only if TensorFlow is not routed
# Read once, since another thread may later see what _selected has set.
_chose_async = os.environ.get(VARIABLE) == VALUE


def _eager_started() -> bool:
    current = context.context_safe()
    return current is not None and bool(current._initialized)


def _visible_gpus() -> list[int]:
    return [int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")]


def _share_unrouted(config: Any) -> None:
    """Without routing, each logical GPU's own count is added to its device's."""
    if routing.obstacles["tensorflow"] == routing.TOO_LATE and os.environ.get(VARIABLE) != VALUE:
        raise started_too_early("TensorFlow")
    _device_of[:] = [
        device
        for device, gpu in zip(_visible_gpus(), tf.config.get_visible_devices("GPU"), strict=True)
        for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
    ]
    # A rank's session names its GPU here, and the others must not be started.
    listed = config.gpu_options.visible_device_list.replace(",", " ").split()
    _xla.share_unrouted("tensorflow", map(int, listed) if listed else _visible_gpus())


def _asks_for_unipool() -> bool:
    return "unipool" in os.environ.get(VARIABLE, "").lower()


def _prepare(config: Any) -> bool:
    """False where the program keeps TensorFlow off the GPUs, as one that only loads data does."""
    if config.device_count.get("GPU") == 0 or not tf.config.list_physical_devices("GPU"):
        return False
    chosen = os.environ.get(VARIABLE, "")
    if chosen.strip().lower() not in ("", VALUE) and not _asks_for_unipool():
        raise NotShared(f"{VARIABLE}={chosen} is set", f"unset {VARIABLE}")
    gpu = config.gpu_options
    fraction = gpu.per_process_gpu_memory_fraction
    limited = fraction > 0 or any(each.memory_limit_mb for each in gpu.experimental.virtual_devices)
    _xla.route(
        "tensorflow",
        "libtensorflow_framework",
        # To a program that chose this allocator itself, a limit was never a cap.
        capped=limited and not _chose_async,
        unified=fraction > 1 or gpu.experimental.use_unified_memory,
    )
    return True


@contextlib.contextmanager
def _selected(shared: bool) -> Iterator[None]:
    """Sets the variable only briefly, or a child would get that allocator without unipool."""
    before = os.environ.get(VARIABLE)
    # The plugin sees no configuration, and must not select what has been refused here.
    os.environ[VARIABLE] = VALUE if shared else "" if _asks_for_unipool() else before or ""
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = before


def _config_among(given: dict[str, Any]) -> Any:
    of_server = getattr(given.get("server_or_cluster_def"), "default_session_config", None)
    for config in (given.get("config"), given.get("session_config"), of_server):
        if hasattr(config, "gpu_options"):
            return config
    return context.context().config


def _around_device_creation(holder: Any, name: str) -> None:
    create = getattr(holder, name)
    signature = inspect.signature(create)

    @functools.wraps(create)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if name == "ensure_initialized" and arguments[0]._initialized:
            return create(*arguments, **keywords)
        given = signature.bind(*arguments, **keywords).arguments
        if given.get("target"):  # the session's devices are its server's
            return create(*arguments, **keywords)
        shared = False
        with Reporting("tensorflow"):
            if "tensorflow" not in problems and _xla.has_gpu():
                shared = _prepare(_config_among(given))
        with _selected(shared):
            result = create(*arguments, **keywords)
        with Reporting("tensorflow"):
            if shared and not routing.confirm("tensorflow"):
                _share_unrouted(_config_among(given))
        return result

    setattr(holder, name, wrapper)


def attach() -> None:
    if not tf.test.is_built_with_cuda():
        return
    if _eager_started() and _visible_gpus():
        if not routing.taken("tensorflow"):  # by the plugin
            routing.obstacles["tensorflow"] = routing.TOO_LATE
            _share_unrouted(context.context().config)
        return
    # The variable is set only at these points, when the driver can be asked about pools.
    _around_device_creation(context.Context, "ensure_initialized")
    _around_device_creation(session.BaseSession, "__init__")
    _around_device_creation(server_lib.Server, "__init__")
    _around_device_creation(device_lib, "list_local_devices")


def usage(device: int) -> tuple[int, int] | None:
    if device not in _device_of or not _eager_started():
        return None
    counters = [
        tf.config.experimental.get_memory_info(f"GPU:{index}")
        for index, physical in enumerate(_device_of)
        if physical == device
    ]
    return sum(one["current"] for one in counters), sum(one["peak"] for one in counters)


def fill(size: int) -> tuple[Any, int]:
    if not tf.config.list_logical_devices("GPU"):
        raise RuntimeError("TensorFlow sees no GPU")
    with tf.device("GPU:0"):
        tensor = tf.ones((size // 4096, 1024))
    return tensor, address(tensor)


def address(tensor: Any) -> int:
    return address_in(tf.experimental.dlpack.to_dlpack(tensor))
