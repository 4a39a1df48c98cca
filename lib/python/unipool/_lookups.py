"""Finds the CUDA functions that Python code holds through ctypes or cffi."""

from __future__ import annotations

import ctypes
import gc
import os
import sys

from . import _route
from ._core import library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Some builds of Python have ctypes in the program, so it is known by an address and not by a name.
IN_CTYPES = ctypes.c_void_p(ctypes._cast_addr)  # type: ignore[attr-defined]
_ALLOCATING = (
    *("cuMemAlloc", "cuMemCreate", "cuArrayCreate", "cuArray3DCreate", "cuMipmappedArrayCreate"),
    *("cuGetProcAddress", "cudaMalloc"),
)

library.unipool_adapter_examine_function.restype = ctypes.c_void_p
library.unipool_adapter_examine_unnamed_function.restype = ctypes.c_void_p


def examine(function: Any) -> None:
    """Points a ctypes function at the retried call, if it has one."""
    if not function._b_needsfree_:  # it is a view of some C table, which is not ours to touch
        return
    name = getattr(function, "__name__", None)
    address = ctypes.c_void_p.from_address(ctypes.addressof(function))
    if not isinstance(name, str):  # it was made from a prototype
        address.value = library.unipool_adapter_examine_unnamed_function(address)
    elif name.startswith("cu"):
        address.value = library.unipool_adapter_examine_function(name.encode(), address)


def _cffi_tables() -> Iterator[dict[str, object]]:
    """Where cffi's libraries keep what they have found. Generated modules have their own kind."""
    if api := sys.modules.get("cffi.api"):
        for found in gc.get_referrers(api.FFI):
            if issubclass(type(found), api.FFI):
                yield from map(vars, getattr(found, "_libraries", ()))
    if backend := sys.modules.get("_cffi_backend"):
        ffis = [_route.attributes_of(name).get("ffi") for name in list(sys.modules)]
        ffis = [ffi for ffi in ffis if type(ffi) is backend.FFI]
        for found in gc.get_referrers(*ffis) if ffis else ():  # it would walk the heap for none
            if type(found) is backend.Lib:
                yield from (part for part in gc.get_referents(found) if type(part) is dict)


def _driver_is_loaded() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


def examine_earlier_ones() -> None:
    """Each ctypes library, and each prototype, has a class of its own for its functions."""
    kinds = {*ctypes._CFuncPtr.__subclasses__()} - {library._FuncPtr}  # type: ignore[attr-defined]
    functions = [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
    for function in functions:
        examine(function)
    if not _driver_is_loaded():
        return
    # It is as old as ctypes, so no function is frozen unless this one is.
    if not any(function is ctypes.memmove for function in functions):
        library.unipool_adapter_keep_cache_small(b"what gc.freeze() has hidden")
    for table in _cffi_tables():
        if any(name.startswith(_ALLOCATING) for name in list(table)):
            library.unipool_adapter_keep_cache_small(b"what cffi looked up first")
