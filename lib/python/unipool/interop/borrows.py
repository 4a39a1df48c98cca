"""Tells the core which memory is borrowed, and which streams the frameworks have: see borrow.h."""

import ctypes
import sys
from collections.abc import Hashable
from ctypes import c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p, py_object
from typing import Any

from .. import _core

# Modules whose streams are not watched. While one is loaded, a borrower may be on any stream.
unwatched: list[str] = []

# As the `lender`, this stands for whoever allocated the block.
ITS_OWNER = -1


def _bind(library: Any, name: str, *arguments: Any, result: Any = None) -> Any:
    """The calls are short, so they keep the GIL."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))


_lend = _bind(_core.library, "unipool_adapter_lend", c_void_p, c_void_p, c_int)
_lend_to_any_stream = _bind(_core.library, "unipool_adapter_lend_blindly", c_void_p)
lend_to = _bind(_core.library, "unipool_adapter_lend_to", c_void_p, c_int)
stream_made = _bind(_core.library, "unipool_adapter_stream_made", c_void_p, c_int, c_bool)
streams_last = _bind(_core.library, "unipool_adapter_streams_last", c_int, c_bool)
stream_ends = _bind(_core.library, "unipool_adapter_stream_ends", c_void_p)
_leave_stream = _bind(_core.library, "unipool_adapter_leave_stream", c_void_p, c_int)
_stream_wrapped = _bind(_core.library, "unipool_adapter_stream_wrapped", c_void_p, c_int)
_stream_unwrapped = _bind(_core.library, "unipool_adapter_stream_unwrapped", c_void_p)
_capsule_name = _bind(ctypes.pythonapi, "PyCapsule_GetName", py_object, result=c_char_p)
_capsule_pointer = _bind(
    ctypes.pythonapi, "PyCapsule_GetPointer", py_object, c_char_p, result=c_size_t
)


class _Tensor(ctypes.Structure):
    """The start of DLPack's DLTensor. Its offset never leads from one block into another."""

    _fields_ = (("data", c_size_t), ("device_type", c_int32))


_TENSOR_AT = {b"dltensor": 0, b"dltensor_versioned": 32}
_ON_A_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged


def address_in(capsule: object) -> int:
    """Where an unused DLPack capsule's data lies on a GPU. For anything else, 0."""
    if type(capsule).__name__ != "PyCapsule" or (name := _capsule_name(capsule)) not in _TENSOR_AT:
        return 0
    tensor = _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_AT[name])
    return int(tensor.data) if tensor.device_type in _ON_A_GPU else 0


def lend(address: int, lender: int, stream: object = None) -> None:
    """Notes an export. `stream` is what the borrower gave to __dlpack__."""
    if not address:
        return
    for module in unwatched:
        if module in sys.modules:
            _lend_to_any_stream(address)
            return
    if stream is None or isinstance(stream, int):
        _lend(address, stream, lender)
    else:
        _lend_to_any_stream(address)


class Streams:
    """The streams that one framework owns or wraps, each under the key of the object holding it."""

    def __init__(self, name: str) -> None:
        self.owner = _core.owner(name)
        self._held: dict[Hashable, tuple[Any, int]] = {}

    def own(self, key: Hashable, handle: int, *, non_blocking: bool) -> None:
        self._held[key] = self._end, handle
        stream_made(handle, self.owner, non_blocking)

    def _end(self, handle: int, ends: Any = stream_ends, at_exit: Any = sys.is_finalizing) -> None:
        """At exit the module's names may be gone, and the stream too, after a device reset."""
        ends(handle)
        if not at_exit():
            _leave_stream(handle, self.owner)

    def wrap(self, key: Hashable, handle: int) -> None:
        self.release(key)
        self._held[key] = _stream_unwrapped, handle
        _stream_wrapped(handle, self.owner)

    def release(self, key: Hashable) -> None:
        if held := self._held.pop(key, None):
            held[0](held[1])

    def release_at_death(self, kind: Any) -> None:
        """Wraps __del__. A weak reference would fire only after that has destroyed the stream."""
        finalize = getattr(kind, "__del__", None)

        def __del__(stream: object, id: Any = id) -> None:  # builtins may be gone at exit
            self.release(id(stream))
            if finalize:
                finalize(stream)

        kind.__del__ = __del__
