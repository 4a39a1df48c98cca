"""Sends libraries' own driver calls through the core. lib/intercept/route.h explains the kinds."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from . import _imports, _retry
from ._core import last_error, library
from ._supported import MODULES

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
    return [os.path.expanduser(word) for word in words if word.lower() not in _ON]


def _places_of(word: str) -> list[str]:
    """Where a module would come from. A folder that merely has the name has no origin."""
    import importlib.util

    spec = importlib.util.find_spec(word) if word != "self" and word.isidentifier() else None
    return list(spec.submodule_search_locations or [spec.origin]) if spec and spec.origin else []


def is_module(word: str) -> bool:
    return bool(_places_of(word))


def load_named(option: str) -> None:
    """Routes nothing, since the options may yet be refused."""
    for word in named(option):
        if not is_module(word) and library.unipool_adapter_route_load(os.fsencode(word)):
            raise ValueError(f"UNIPOOL_ROUTE (option route): {last_error()}")


def _route_module(name: str, module: str) -> None:
    route(name, files_of(module) or [module])


def route_runtime(excluded: set[str]) -> None:
    if reasons := excluded & _SPARE_THE_RUNTIME:
        obstacles[RUNTIME] = f"UNIPOOL_EXCLUDE names {min(reasons)}"
    else:
        route(RUNTIME, ["libcudart"])


def route_libraries(option: str, excluded: set[str]) -> None:
    """All but the frameworks, whose adapters route them. Also starts the retry."""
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
            packages += places  # to retry what its import does not load
            _imports.when_imported(word, functools.partial(_route_module, owner_of(word), word))
        else:
            route(owner_of(word), [word])
    if is_on():
        _retry.watch(packages, route_runtime=not excluded & _SPARE_THE_RUNTIME)
    else:
        _retry.stop()
