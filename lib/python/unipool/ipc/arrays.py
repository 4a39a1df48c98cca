"""unipool.shareable(): sends a CuPy or Numba array to another process with no copy."""

import functools
import sys
import warnings
from typing import Any

from .. import _core
from . import receiver, sender


def shareable(array: Any) -> Any:
    """Wraps a CuPy or Numba array, so that another process unpickles an array of the same memory.

    Waits for the work that is queued on its GPU. Each pickle can be loaded once, and keeps the
    array alive until that receiver drops it. A PyTorch tensor needs no wrapping, and is returned.
    """
    if _is_a(array, "torch", "Tensor"):
        return array
    if _is_a(array, "cupy", "ndarray"):
        framework, address = "cupy", array.data.ptr
    elif getattr(array, "__cuda_ndarray__", False):
        framework, address = "numba", array.__cuda_array_interface__["data"][0]
    else:
        kind = f"{type(array).__module__}.{type(array).__qualname__}"
        raise TypeError(f"shareable() takes a CuPy or Numba array on a GPU, not {kind}")
    if not array.size:
        return _Call(_empty, framework, array.shape, array.dtype)
    try:
        handle, offset = sender.export(address)
    except (sender.NotOurs, sender.NotExportable) as error:
        _warn_of_copy(str(error))
        return _Call(_copy, framework, array.get() if framework == "cupy" else array.copy_to_host())
    _core.check(_core.library.unipool_adapter_await_device(sender.device_of(handle)))
    return _Exported(array, framework, handle, offset)


def _is_a(array: object, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


@functools.cache
def _warn_of_copy(cause: str) -> None:
    warnings.warn(
        f"unipool: an array is sent as a copy, because {cause}. Neither process will see what the "
        "other writes to it.",
        _core.SharingWarning,
        stacklevel=3,
    )


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Exported:
    """Unpickles as a view of the same memory."""

    def __init__(self, array: Any, framework: str, handle: bytes, offset: int) -> None:
        self._array = array
        self._where = framework, handle, offset

    def __reduce__(self) -> tuple[Any, ...]:
        array, number = self._array, sender.keep_alive(self._array)
        return _view, (*self._where, number, array.shape, array.strides, array.dtype)


def _view(
    framework: str, handle: bytes, offset: int, number: int, shape: Any, strides: Any, dtype: Any
) -> Any:
    mapping = receiver.Mapping(handle, offset, number)
    if framework == "cupy":
        import cupy

        span = dtype.itemsize + sum(
            (n - 1) * max(s, 0) for n, s in zip(shape, strides, strict=True)
        )
        memory = cupy.cuda.UnownedMemory(mapping.address, span, mapping, mapping.device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
    from numba import cuda

    described = {"shape": shape, "strides": strides, "typestr": dtype, "version": 3}
    with cuda.gpus[mapping.device]:
        return cuda.from_cuda_array_interface(
            described | {"data": (mapping.address, False)}, owner=mapping, sync=False
        )


def _copy(framework: str, on_host: Any) -> Any:
    if framework == "cupy":
        import cupy

        return cupy.asarray(on_host)
    from numba import cuda

    return cuda.to_device(on_host)


def _empty(framework: str, shape: Any, dtype: Any) -> Any:
    import numpy

    return _copy(framework, numpy.empty(shape, dtype))
