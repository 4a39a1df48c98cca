"""Attaches frameworks. Each has a module here, which is imported only once the framework is:

attach()       puts it on the pool, or raises NotShared.
fill(size)     optional: an array of `size` bytes on GPU 0 and its address, for doctor and demo.
usage(device)  optional: its own count of (current, peak) bytes, while it is not routed.
"""

from __future__ import annotations

import atexit
import importlib
import sys
from types import ModuleType

from .. import _core, _frames, _imports, _options, _route
from .._supported import MODULES as MODULES
from .._supported import RMM_ACCELERATORS
from ._problems import Reporting
from ._problems import problems as problems

_attached: list[str] = []

# Once it is loaded, a wait for the GPU lets other threads run and lets Ctrl-C through.
atexit.register(_frames.close)


def adapter(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _attach(name: str) -> None:
    _route.route_runtime(_options.excluded())  # its native code may have loaded it
    if name not in _attached and name not in _options.excluded():
        with Reporting(name):
            adapter(name).attach()
            _attached.append(name)
            adapter("_hand_over").watch(name)


def _give_way_to(name: str) -> None:
    with Reporting("rmm"):
        importlib.import_module("rmm")
        if "rmm" in _attached:
            adapter("rmm").give_way(sys.modules[name], *RMM_ACCELERATORS[name])


def attach_all() -> None:
    if _route.is_on():  # otherwise JAX and TensorFlow can share only the default pool
        _core.library.unipool_adapter_expect_exports()
    _route.route_libraries(_options.get("route"), _options.excluded())
    for name, module in MODULES.items():
        _imports.when_imported(module, lambda name=name: _attach(name))  # type: ignore[misc]
    for name in RMM_ACCELERATORS:
        _imports.when_imported(name, lambda name=name: _give_way_to(name))  # type: ignore[misc]


def usage_outside(device: int) -> dict[str, tuple[int, int]]:
    found = {}
    for name in _attached:
        usage = getattr(sys.modules[f"{__name__}.{name}"], "usage", None)
        if usage and name not in problems and (figures := usage(device)):
            found[name] = figures
    return found
