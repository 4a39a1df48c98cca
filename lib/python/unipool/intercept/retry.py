"""The retry: when an unrouted library runs out of memory, idle memory is released for a second try.

retried_libraries.c lists the libraries. The core scans for them, and for the shared CUDA runtime,
each time that Python loads a library.
"""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import gc
import os
import sys
from importlib.machinery import ExtensionFileLoader

from .._core import library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

library.unipool_adapter_retried_function.restype = ctypes.c_void_p

# The arguments of each scan, or None while routing is off.
_arguments: tuple[ctypes.Array[ctypes.c_char_p], bool] | None = None


def _scan() -> None:
    if arguments := _arguments:
        library.unipool_adapter_retry_new_libraries(*arguments)


def _is_loaded(name: Any) -> bool:
    try:
        _ctypes.dlclose(_ctypes.dlopen(name, os.RTLD_NOLOAD))
    except (OSError, TypeError, ValueError):
        return False
    return True


def _scan_after(owner: type, method: str, file_of: Callable[..., object]) -> None:
    original, is_finalizing = getattr(owner, method), sys.is_finalizing

    @functools.wraps(original)
    def scanning(*arguments: Any, **keywords: Any) -> Any:
        # At exit, this module's names may be gone. A child that was forked while another thread
        # held the loader's list can still open what is loaded, but would hang in a scan.
        if is_finalizing() or _is_loaded(file_of(*arguments, **keywords)):
            return original(*arguments, **keywords)
        result = original(*arguments, **keywords)
        _scan()
        return result

    setattr(owner, method, scanning)


def _retry_earlier_lookups() -> None:
    """Redirects the driver functions that ctypes looked up before install()."""
    # Each ctypes library, and each prototype, has a class of its own for its functions.
    kinds = {*_ctypes.CFuncPtr.__subclasses__()} - {library._FuncPtr}
    for function in gc.get_referrers(*kinds):
        # One that does not own its memory is a view of some C table, which is not ours to touch.
        if type(function) not in kinds or not function._b_needsfree_:
            continue
        if str(getattr(function, "__name__", "cu")).startswith("cu"):  # a prototype's has no name
            address = ctypes.c_void_p.from_address(ctypes.addressof(function))
            address.value = library.unipool_adapter_retried_function(address)


@functools.cache
def _start() -> None:
    # Some builds of Python have ctypes in the program, so it is known by an address.
    in_ctypes = ctypes.c_void_p(ctypes._cast_addr)  # type: ignore[attr-defined]
    library.unipool_adapter_retry_library_at(in_ctypes)
    _retry_earlier_lookups()
    _scan_after(ExtensionFileLoader, "create_module", lambda self, spec: spec.origin)
    _scan_after(ctypes.CDLL, "__init__", lambda self, name=None, *_, **__: name)


def watch(packages: list[str], route_runtime: bool) -> None:
    """Starts the retry, also for the libraries in the folders `packages`."""
    global _arguments
    paths = [os.fsencode(os.path.realpath(package)) for package in packages]
    _arguments = (ctypes.c_char_p * (len(paths) + 1))(*paths), route_runtime
    _start()
    _scan()


def stop() -> None:
    """Libraries that are already retried stay so."""
    global _arguments
    _arguments = None
