"""Keeps idle memory within reach of code that allocates by itself and is not routed.

The libraries named here get it when a request of theirs fails. Any other is left untouched, and
the cache is kept small for its sake.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from importlib.machinery import ExtensionFileLoader

from . import _options, _route
from ._core import library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ASKS_RUNTIME, _ASKS_DRIVER = 1, 2

# How the names of files begin, after "lib".
_RETRIED = ("cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "cutensor", "nccl")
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

library.unipool_adapter_library_at.restype = ctypes.c_char_p
library.unipool_adapter_retried_entry.restype = ctypes.c_void_p
library.unipool_adapter_retry_taken.restype = ctypes.c_bool
library.unipool_adapter_driver_started.restype = ctypes.c_bool

_loads_seen = 0
_runtime_may_have_started = False
_cache_is_small = False


def _keep_cache_small(reason: str) -> None:
    global _cache_is_small
    if _cache_is_small:
        return
    _cache_is_small = True
    library.unipool_adapter_expect_outsiders()
    if logging := sys.modules.get("logging"):  # without it, nobody is listening
        logging.getLogger("unipool").info("cache=auto is 3%%, since %s is not routed", reason)


def _lies_in(path: str, places: tuple[str, ...] | list[str]) -> bool:
    return any(f"{path}/".startswith(f"{_real(place)}/") for place in places)


_real = functools.cache(os.path.realpath)


def _folders(*packages: str) -> list[str]:
    return [path for name in packages if sys.modules.get(name) for path in _route.files_of(name)]


def _is_named(listed: str, path: str) -> bool:
    words = _route.named(_options.get("route"))
    owner = _route.owner_of("self" if listed == "/proc/self/exe" else listed)
    places = [*_folders(*words), *(word for word in words if "/" in word)]
    return _lies_in(path, places) or owner in map(_route.owner_of, words)


def _runtime_is_routed() -> bool:
    _route.route_runtime(_options.excluded())  # a library is listed before those that it needs
    if _route.obstacles[_route.RUNTIME]:
        return False
    return not _runtime_may_have_started or _route.taken(_route.RUNTIME)


def _examine(listed: str) -> None:
    path = os.path.realpath(listed)
    name = os.path.basename(path).removeprefix("lib")
    if name.startswith(_NEED_LITTLE) or _is_named(listed, path):
        return
    if name.startswith(_route.RUNTIME):
        _route.route_runtime(_options.excluded())
    elif name.startswith(_RETRIED) or _lies_in(path, _folders(_CUPYS_RUNTIME)):
        library.unipool_adapter_retry(os.fsencode(path))
    elif not _cache_is_small and not _lies_in(path, _folders(*_ATTACHED)):
        source = library.unipool_adapter_library_source(os.fsencode(listed))
        if source == _ASKS_DRIVER or (source == _ASKS_RUNTIME and not _runtime_is_routed()):
            _keep_cache_small(path)


def _examine_new_libraries() -> None:
    """They count as seen only afterwards, so that no other thread can use one too soon."""
    global _loads_seen
    loads = ctypes.c_uint64()
    count = library.unipool_adapter_count_libraries(ctypes.byref(loads))
    for position in range(max(count - (loads.value - _loads_seen), 0), count):
        if listed := library.unipool_adapter_library_at(position):
            _examine(os.fsdecode(listed))
    _loads_seen = loads.value


def _watch_extensions() -> None:
    create_module = ExtensionFileLoader.create_module

    @functools.wraps(create_module)
    def watched(*arguments: Any) -> Any:
        module = create_module(*arguments)
        _examine_new_libraries()
        return module

    ExtensionFileLoader.create_module = watched  # type: ignore[assignment]


def _watch_ctypes() -> None:
    look_up = ctypes.CDLL.__getitem__

    @functools.wraps(look_up)
    def watched(loaded: ctypes.CDLL, name: Any) -> Any:
        function = look_up(loaded, name)
        if loaded is library:
            return function
        _examine_new_libraries()
        if isinstance(name, str) and name.startswith("cu"):
            address = ctypes.c_void_p.from_address(ctypes.addressof(function))
            entry = library.unipool_adapter_retried_entry(name.encode(), address)
            if entry and _route.is_on():
                address.value = entry
            elif entry or (name.startswith("cudaMalloc") and not _runtime_is_routed()):
                _keep_cache_small(name)
        return function

    ctypes.CDLL.__getitem__ = watched  # type: ignore[method-assign]


def _confirm_cupy() -> None:
    """Its runtime takes the retried calls as it starts, unless it has started already."""
    runtime = sys.modules.get(f"{_CUPYS_RUNTIME}.cuda.api.runtime")
    if runtime is None:
        return
    with contextlib.suppress(RuntimeError):
        runtime.getDeviceCount()
    if not (library.unipool_adapter_retry_taken() or _route.taken(_route.RUNTIME)):
        _keep_cache_small("CuPy's runtime, which started first,")


@functools.cache
def watch() -> None:
    """Call it after the named libraries have been routed."""
    global _runtime_may_have_started
    started = library.unipool_adapter_driver_started()
    _runtime_may_have_started = started and not _route.obstacles.get(_route.RUNTIME)
    _watch_extensions()
    _watch_ctypes()
    _examine_new_libraries()
    if started and _route.is_on():
        _confirm_cupy()
