"""Routing: a library's own allocation calls to the driver are served from the shared pool."""

import ctypes
import functools
import os
import sys

from .. import _imports
from .._core import ON_WORDS, last_error, library
from . import retry

# The values of unipool_route_kind, which route.h explains.
GENERAL, FRAMEWORK, CAPPED_FRAMEWORK, LENDING_FRAMEWORK = range(4)
RUNTIME, BINDINGS = LIBRARIES = ("cudart", "cuda.bindings")
# A PyTorch that is excluded allocates through the shared runtime, and is to be left alone.
_EXCLUDE_THE_RUNTIME = {RUNTIME, "torch"}
TOO_LATE = "it started before unipool.install()"
_NOT_LIBRARY_NAMES = {"auto", "default", *ON_WORDS, *_imports.MODULES, *LIBRARIES}

library.unipool_adapter_route_name.restype = ctypes.c_char_p
library.unipool_adapter_route_is_on.restype = ctypes.c_bool
library.unipool_adapter_route_taken.restype = ctypes.c_bool

obstacles: dict[str, str | None] = {}
"""For each name whose routing was tried, why it is not routed, or None."""


def is_on() -> bool:
    return bool(library.unipool_adapter_route_is_on())


def route(name: str, files: list[str], kind: int = GENERAL) -> bool:
    """Routes these loaded libraries, or folders of them, and says whether any could be."""
    if obstacles.get(name) != TOO_LATE:
        failed = [library.unipool_adapter_route(os.fsencode(f), name.encode(), kind) for f in files]
        obstacles[name] = last_error() if all(failed) else None
    return not obstacles[name]


def taken(name: str) -> bool:
    return bool(library.unipool_adapter_route_taken(name.encode()))


def confirm(name: str) -> bool:
    """Whether a library that has started is routed. It is not if it found the driver first."""
    if not obstacles.get(name) and not taken(name):
        obstacles[name] = TOO_LATE
    return not obstacles.get(name)


def files_of(name: str) -> list[str]:
    module = sys.modules.get(name)
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return [path for path in paths if isinstance(path, str)]


def owner_of(word: str) -> str:
    return str(library.unipool_adapter_route_name(os.fsencode(word.rstrip("/"))).decode())


def named(option: str) -> list[str]:
    """The further libraries that the `route` option lists."""
    words = []
    for piece in option.strip("[]()").split(",") if is_on() else []:
        piece = os.path.expanduser(piece.strip().strip("'\""))
        is_path = "/" in piece and os.path.exists(piece)
        words += [piece] if is_path else piece.replace(";", " ").replace(":", " ").split()
    return [os.path.expanduser(word) for word in words if word.lower() not in _NOT_LIBRARY_NAMES]


def _places_of(word: str) -> list[str]:
    """Where a module would come from. A folder that merely has the name has no origin."""
    import importlib.util

    spec = importlib.util.find_spec(word) if word != "self" and word.isidentifier() else None
    return list(spec.submodule_search_locations or [spec.origin]) if spec and spec.origin else []


def is_module(word: str) -> bool:
    return bool(_places_of(word))


def load_named(option: str) -> None:
    """Loads the libraries that `route` lists. Routes none, since an option may yet be refused."""
    for word in named(option):
        if not is_module(word) and library.unipool_adapter_route_load(os.fsencode(word)):
            raise ValueError(f"UNIPOOL_ROUTE (option route): {last_error()}")


def _route_module(name: str, module: str) -> None:
    route(name, files_of(module) or [module])


def route_runtime(excluded: set[str]) -> None:
    if reasons := excluded & _EXCLUDE_THE_RUNTIME:
        obstacles[RUNTIME] = f"UNIPOOL_EXCLUDE names {min(reasons)}"
    else:
        route(RUNTIME, ["libcudart"])


def route_libraries(option: str, excluded: set[str]) -> None:
    """Routes all but the frameworks, whose adapters do that. Also starts the retry."""
    route_runtime(excluded)
    if BINDINGS in excluded:
        obstacles[BINDINGS] = f"UNIPOOL_EXCLUDE names {BINDINGS}"
    else:
        # Each of these imports the modules that reach the driver, and nothing has called them yet.
        for part in ("cydriver", "cyruntime"):
            callback = functools.partial(_route_module, BINDINGS, BINDINGS)
            _imports.when_imported(f"{BINDINGS}.{part}", callback)
    packages: list[str] = []
    for word in named(option):
        if places := _places_of(word):
            packages += places  # libraries that it loads after its import are retried
            _imports.when_imported(word, functools.partial(_route_module, owner_of(word), word))
        else:
            route(owner_of(word), [word])
    if is_on():
        retry.watch(packages, route_runtime=not excluded & _EXCLUDE_THE_RUNTIME)
    else:
        retry.stop()
