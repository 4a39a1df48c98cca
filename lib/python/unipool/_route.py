"""Sends libraries' own driver calls through the core. lib/route/route.h explains the kinds."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from . import _imports
from ._core import last_error, library
from ._supported import MODULES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GENERAL, FRAMEWORK, CAPPED_FRAMEWORK = range(3)
RUNTIME, BINDINGS = LIBRARIES = ("cudart", "cuda.bindings")
# A PyTorch that is excluded allocates through the shared runtime, and is to be left alone.
_SPARE_THE_RUNTIME = {RUNTIME, "torch"}
TOO_LATE = "it started before unipool.install()"
_ON = {"auto", "default", "on", "yes", "true", "1", *MODULES, *LIBRARIES}

library.unipool_adapter_route_name.restype = ctypes.c_char_p
library.unipool_adapter_route_is_on.restype = ctypes.c_bool

obstacles: dict[str, str | None] = {}
"""For each name whose routing was tried, why it is not routed, or None."""
_allowed = [False, False]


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
    """Whether a library that has started by now took the routed calls."""
    if not obstacles.get(name) and not taken(name):
        obstacles[name] = TOO_LATE
    return not obstacles.get(name)


def attributes_of(name: str) -> dict[str, Any]:
    """An ordinary look at an attribute would wake a lazy module, or a stub's __getattr__."""
    module = sys.modules.get(name)
    is_module = issubclass(type(module), type(sys))
    return object.__getattribute__(module, "__dict__") if is_module else {}


def files_of(name: str) -> list[str]:
    attributes = attributes_of(name)
    paths = attributes.get("__path__") or [attributes.get("__file__")]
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
    return [os.path.expanduser(word) for word in words if word.lower() not in _ON]


def _places_of(word: str) -> list[str]:
    """Where a module would come from. A folder that merely has the name has no origin."""
    import importlib.util

    spec = importlib.util.find_spec(word) if word != "self" and word.isidentifier() else None
    return list(spec.submodule_search_locations or [spec.origin]) if spec and spec.origin else []


def is_module(word: str) -> bool:
    return bool(_places_of(word))


@functools.cache
def introduce(place: str, retried: bool) -> None:
    """The libraries there are no outsiders."""
    library.unipool_adapter_know_libraries(os.fsencode(place), retried)


def _allow(routing: bool, runtime: bool) -> None:
    """Tells the core what it may rewrite in the libraries that are loaded from now on."""
    _allowed[:] = routing, runtime
    library.unipool_adapter_route_later_libraries(routing, runtime)


def load_named(option: str, excluded: set[str]) -> None:
    """The options may yet be refused, so these loads obey both them and the ones before."""
    files = [os.fsencode(word) for word in named(option) if not is_module(word)]
    for file in files:
        library.unipool_adapter_route_await(file)
    routing, runtime = _allowed
    _allow(routing, runtime and not excluded & _SPARE_THE_RUNTIME)
    try:
        if any(map(library.unipool_adapter_route_load, files)):
            raise ValueError(f"UNIPOOL_ROUTE (option route): {last_error()}")
    finally:
        _allow(routing, runtime)


def _route_module(name: str, module: str) -> None:
    route(name, files_of(module) or [module])


def route_runtime(excluded: set[str]) -> None:
    reasons = excluded & _SPARE_THE_RUNTIME
    _allow(is_on(), not reasons)
    if reasons:
        obstacles[RUNTIME] = f"UNIPOOL_EXCLUDE names {min(reasons)}"
    else:
        route(RUNTIME, ["libcudart"])


def route_libraries(option: str, excluded: set[str]) -> None:
    """All but the frameworks, whose adapters route them."""
    route_runtime(excluded)
    if BINDINGS in excluded:
        obstacles[BINDINGS] = f"UNIPOOL_EXCLUDE names {BINDINGS}"
    else:
        # Each of these imports the modules that reach the driver, and nothing has called them yet.
        for part in ("cydriver", "cyruntime"):
            callback = functools.partial(_route_module, BINDINGS, BINDINGS)
            _imports.when_imported(f"{BINDINGS}.{part}", callback)
    for word in named(option):
        if places := _places_of(word):
            for place in places:
                introduce(place, retried=True)  # for what its import does not load
            _imports.when_imported(word, functools.partial(_route_module, owner_of(word), word))
        else:
            route(owner_of(word), [word])
