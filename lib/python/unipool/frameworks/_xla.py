"""What JAX and TensorFlow have in common: a variable selects an allocator that takes the device's
default pool, overwrites its release threshold, and aborts on a device without pools."""

import os
from collections.abc import Iterable

from .. import _core
from ..intercept import routing
from ._problems import NotShared


def has_gpu() -> bool:
    """Starts the driver, so it is asked only when the framework is about to."""
    try:
        return _core.describe_driver()[1] > 0
    except _core.Error as error:
        if _core.library.unipool_adapter_driver_too_old():
            raise NotShared(str(error), "upgrade the driver") from None
        return False


def route(name: str, library: str, *, capped: bool, unified: bool) -> bool:
    """Raises unless that allocator may be selected, and says whether it is routed."""
    if unified or os.environ.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true"):
        raise NotShared(
            "the program asks for unified memory", "drop that, and set UNIPOOL_SPILL instead"
        )
    for device in range(_core.describe_driver()[1]):
        if not _core.describe_device(device)[2]:
            raise NotShared(
                f"GPU {device} has no memory pools", "hide it with CUDA_VISIBLE_DEVICES"
            )
    if routing.route(name, [library], routing.CAPPED_FRAMEWORK if capped else routing.FRAMEWORK):
        return True
    if capped:
        why = routing.obstacles[name]
        raise NotShared(
            f"it is not routed ({why}), so only its own allocator keeps its cap", "remove the cap"
        )
    return False


def share_unrouted(name: str, devices: Iterable[int]) -> None:
    """Names a framework that uses the default pool directly, and restores the threshold."""
    _core.library.unipool_adapter_name_unrouted(name.encode())
    for device in devices:
        _core.check(_core.library.unipool_adapter_restore_policy(device))
