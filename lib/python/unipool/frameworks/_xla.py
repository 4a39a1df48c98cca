"""What JAX and TensorFlow have in common: a variable selects an allocator that takes the device's
default pool, overwrites its release threshold, and aborts on a device without pools."""

import os
from collections.abc import Iterable

from .. import _core, _options
from . import NotShared


def has_gpu() -> bool:
    """Starts the driver, so it is asked only when the framework is about to."""
    try:
        return _core.describe_driver()[1] > 0
    except _core.Error as error:
        if "11.2" in str(error):
            raise NotShared(str(error), "upgrade the driver") from None
        return False


def select(variable: str, value: str) -> None:
    chosen = os.environ.get(variable)
    if chosen and chosen != value:
        raise NotShared(f"{variable}={chosen} is set", f"unset {variable}")
    for device in range(_core.describe_driver()[1]):
        if not _core.describe_device(device)[2]:
            raise NotShared(
                f"GPU {device} has no memory pools", "hide it with CUDA_VISIBLE_DEVICES"
            )
    if (pool := _options.get("pool")) != "default":
        raise NotShared(
            f"it uses only the default pool, and UNIPOOL_POOL is {pool}", "unset UNIPOOL_POOL"
        )
    os.environ[variable] = value


def joined(name: str, devices: Iterable[int]) -> None:
    _core.library.unipool_adapter_name_outsider(name.encode())
    for device in devices:
        _core.check(_core.library.unipool_adapter_restore_policy(device))
