"""Has the core examine each library that is loaded, and each function that is looked up.

lib/route/outsiders.h says why. This adds what only Python knows: where its packages lie.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader

from . import _lookups, _route
from ._core import PACKAGE, library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CUPYS_RUNTIME = "cupy_backends"
# Their arrays come from the pool, or their adapter reports that they do not.
_ATTACHED = (
    *("torch", "triton", "cupy", "cupyx", "tensorflow", "numba", "llvmlite", "rmm", "librmm"),
    *("jaxlib", "jax_plugins", "jax_cuda12_plugin", "jax_cuda13_plugin"),
    *("cuda.bindings", "cuda.core"),
)

library.unipool_adapter_examine_first_libraries.restype = ctypes.c_bool
library.unipool_adapter_first_outsider.restype = ctypes.c_char_p


def _introduce_packages() -> None:
    for module in (_CUPYS_RUNTIME, *_ATTACHED):
        with suppress(Exception):  # this runs inside the program's own imports, which must not fail
            for path in _route.files_of(module):
                _route.introduce(path, retried=module == _CUPYS_RUNTIME)


@functools.cache
def _serve(outsider: bytes) -> None:
    """The core's own wait held the GIL, which a stream's callback may have been waiting for."""
    library.unipool_adapter_expect_outsiders()
    if logger := getattr(sys.modules.get("logging"), "getLogger", None):  # or nobody listens
        logger("unipool").info("cache=auto is 3%%, since %s is not routed", os.fsdecode(outsider))


def _serve_any_outsider() -> None:
    if outsider := library.unipool_adapter_first_outsider():
        _serve(outsider)


def _examine_new_libraries(_: object = None) -> None:
    """This catches a library that was linked without the C runtime's start files."""
    library.unipool_adapter_examine_new_libraries()
    _serve_any_outsider()


def _examine_function(function: Any) -> None:
    _lookups.examine(function)
    _serve_any_outsider()


def _follow(owner: type, method: str, then: Callable[[Any], None]) -> None:
    original, is_finalizing = getattr(owner, method), sys.is_finalizing

    @functools.wraps(original)
    def followed(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        # At the end, this module's names may be gone.
        if is_finalizing() or self is library:
            return original(self, *arguments, **keywords)
        _introduce_packages()
        result = original(self, *arguments, **keywords)
        then(result)
        return result

    setattr(owner, method, followed)


def _confirm_cupy() -> None:
    """Its runtime takes the retried calls as it starts, unless it has started already."""
    if runtime := sys.modules.get(f"{_CUPYS_RUNTIME}.cuda.api.runtime"):
        with suppress(RuntimeError):
            runtime.getDeviceCount()
        library.unipool_adapter_confirm_retried(b"CuPy's runtime, which started first,")


@functools.cache
def _start() -> None:
    loads = ctypes.CDLL(os.path.join(PACKAGE, "libunipool_loads.so"), os.RTLD_GLOBAL)
    _introduce_packages()
    started = library.unipool_adapter_examine_first_libraries(_lookups.IN_CTYPES)
    if started and _route.is_on():
        _confirm_cupy()
    _follow(ExtensionFileLoader, "create_module", _examine_new_libraries)
    _follow(ctypes.CDLL, "__init__", _examine_new_libraries)
    _follow(ctypes.CDLL, "__getitem__", _examine_function)
    loads.unipool_listen_to_loads(library.unipool_adapter_examine_while_loading)
    _lookups.examine_earlier_ones()


def watch() -> None:
    """Call it after the named libraries have been routed."""
    _start()
    _examine_new_libraries()
