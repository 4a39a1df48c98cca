"""Keeps idle memory within reach of code that allocates by itself and is not routed.

The libraries named here get it when a request of theirs fails. Any other is left untouched, and
the cache is kept small for its sake.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from importlib.machinery import ExtensionFileLoader

from . import _options, _route
from ._core import library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ASKS_RUNTIME, _ASKS_DRIVER = 1, 2

# How the names of files begin, after "lib".
_RETRIED = (
    *("cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "cutensor", "nccl"),
    *("avcodec", "avfilter", "avutil"),  # FFmpeg can use a GPU, and mostly does not
)
_NEED_LITTLE = (
    *("cuda.so", "cudadebugger", "cufile", "cupti", "nvidia-", "nvperf", "nvrtc", "nvJitLink"),
    *("nvjpeg", "nvshmem", "nvvm", "mpi.so", "open-pal"),
    *("unipool", "torch-"),  # our own
    *("c10_cuda", "torch_cpu", "torch_cuda", "torch_nvshmem", "torch_python"),  # in conda's lib
)
_CUPYS_RUNTIME = "cupy_backends"
# Their arrays come from the pool, or their adapter reports that they do not.
_ATTACHED = (
    *("torch", "triton", "cupy", "cupyx", "tensorflow", "numba", "llvmlite", "rmm", "librmm"),
    *("jaxlib", "jax_plugins", "jax_cuda12_plugin", "jax_cuda13_plugin"),
    *("cuda.bindings", "cuda.core"),
)

# Its calls keep the GIL, so that no thread forks while one of them holds the loader's lock.
_survey = ctypes.PyDLL(library._name, handle=library._handle)
_survey.unipool_adapter_library_at.restype = ctypes.c_char_p
_survey.unipool_adapter_retried_entry.restype = ctypes.c_void_p
_survey.unipool_adapter_retry_taken.restype = ctypes.c_bool
_survey.unipool_adapter_driver_started.restype = ctypes.c_bool

_real = functools.cache(os.path.realpath)
_loads_seen = 0
_runtime_may_have_started = False
_cache_is_small = False


def _keep_cache_small(cause: str) -> None:
    global _cache_is_small
    if _cache_is_small:
        return
    _cache_is_small = True
    library.unipool_adapter_expect_outsiders()
    if logger := getattr(sys.modules.get("logging"), "getLogger", None):  # or nobody listens
        logger("unipool").info("cache=auto is 3%%, since %s is not routed", cause)


def _lies_in(path: str, places: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{_real(place)}/") for place in places)


def _files_of(*names: str) -> list[str]:
    """An ordinary look at an attribute would wake a lazy module, or a stub's __getattr__."""
    found = []
    for module in map(sys.modules.get, names):
        if issubclass(type(module), type(sys)):
            attributes = object.__getattribute__(module, "__dict__")
            found += [*attributes.get("__path__", ()), attributes.get("__file__")]
    return [path for path in found if isinstance(path, str)]


def _is_named(listed: str, path: str) -> bool:
    words = _route.named(_options.get("route"))
    owner = _route.owner_of("self" if listed == "/proc/self/exe" else listed)
    places = [*_files_of(*words), *(word for word in words if "/" in word)]
    return _lies_in(path, places) or owner in map(_route.owner_of, words)


def _runtime_is_routed() -> bool:
    _route.route_runtime(_options.excluded())  # a library is listed before those that it needs
    if _route.obstacles[_route.RUNTIME]:
        return False
    return not _runtime_may_have_started or _route.taken(_route.RUNTIME)


def _is_served(listed: str, was_in_use: bool) -> bool:
    """Routes or retries the library if it is one for that."""
    path = os.path.realpath(listed)
    name = os.path.basename(path).removeprefix("lib")
    if name.startswith(_NEED_LITTLE) or _is_named(listed, path):
        return True
    if name.startswith(_route.RUNTIME):
        _route.route_runtime(_options.excluded())
        return True  # its users are judged instead
    if name.startswith(_RETRIED) or _lies_in(path, _files_of(_CUPYS_RUNTIME)):
        _survey.unipool_adapter_retry(os.fsencode(path))
        return _route.is_on() and not was_in_use
    if _cache_is_small or _lies_in(path, _files_of(*_ATTACHED)):
        return True
    source = library.unipool_adapter_library_source(os.fsencode(listed))
    return _runtime_is_routed() if source == _ASKS_RUNTIME else source != _ASKS_DRIVER


def _examine_new_libraries(were_in_use: bool = False) -> None:
    """They count as seen only afterwards, so that no other thread can use one too soon."""
    global _loads_seen
    loads = ctypes.c_uint64()
    count = _survey.unipool_adapter_count_libraries(ctypes.byref(loads))
    for position in range(max(count - (loads.value - _loads_seen), 0), count):
        listed = os.fsdecode(_survey.unipool_adapter_library_at(position))
        try:
            served = not listed or _is_served(listed, were_in_use)
        except Exception:  # this runs inside the program's own imports, which must not fail
            served = False
        if not served:
            _keep_cache_small(listed)
    _loads_seen = loads.value


def _examine_lookup(function: Any, loaded: ctypes.CDLL, name: object) -> None:
    if loaded is library or loaded is _survey:
        return
    _examine_new_libraries()
    if isinstance(name, str) and name.startswith("cu"):
        address = ctypes.c_void_p.from_address(ctypes.addressof(function))
        entry = _survey.unipool_adapter_retried_entry(name.encode(), address)
        if entry and _route.is_on():
            address.value = entry
        elif entry or (name.startswith("cudaMalloc") and not _runtime_is_routed()):
            _keep_cache_small(name)


def _follow(owner: type, method: str, then: Callable[..., None]) -> None:
    """Calls `then` with the method's result and its positional arguments."""
    original, is_finalizing = getattr(owner, method), sys.is_finalizing

    @functools.wraps(original)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        if not is_finalizing():  # by then this module's names may be gone
            then(result, *arguments)
        return result

    setattr(owner, method, followed)


def _confirm_cupy() -> None:
    """Its runtime takes the retried calls as it starts, unless it has started already."""
    from contextlib import suppress

    runtime = sys.modules.get(f"{_CUPYS_RUNTIME}.cuda.api.runtime")
    if runtime is None:
        return
    with suppress(RuntimeError):
        runtime.getDeviceCount()
    if not (_survey.unipool_adapter_retry_taken() or _route.taken(_route.RUNTIME)):
        _keep_cache_small("CuPy's runtime, which started first,")


@functools.cache
def watch() -> None:
    """Call it after the named libraries have been routed."""
    global _runtime_may_have_started
    started = _survey.unipool_adapter_driver_started()
    _runtime_may_have_started = started and not _route.obstacles.get(_route.RUNTIME)
    _examine_new_libraries(were_in_use=started and library.unipool_adapter_context_exists())
    _follow(ExtensionFileLoader, "create_module", lambda *_: _examine_new_libraries())
    _follow(ctypes.CDLL, "__init__", lambda *_: _examine_new_libraries())
    _follow(ctypes.CDLL, "__getitem__", _examine_lookup)
    if started and _route.is_on():
        _confirm_cupy()
