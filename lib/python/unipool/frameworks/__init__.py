"""Attaches frameworks. Each has a module here, which is imported only once the framework is:

attach()       puts it on the pool, or raises NotShared.
fill(size)     optional: an array of `size` bytes on a GPU and its address, for doctor and demo.
usage(device)  optional: its own count of (current, peak) bytes, while it is not routed.
"""

import functools
import importlib
import sys
from types import ModuleType

# Once _frames is loaded, a wait for the GPU lets other threads run and lets Ctrl-C through.
from .. import _core, _frames, _imports, _options  # noqa: F401
from .._imports import MODULES as MODULES
from ..intercept import routing
from ._problems import Reporting
from ._problems import problems as problems

# Modules with an install() that turns on RMM's managed memory, and how to keep it from doing so.
_CUML = ("cuml.accel", "pass it disable_uvm=True or --disable-uvm")
_RMM_ACCELERATORS = {
    "cudf.pandas": ("cudf.pandas", "set CUDF_PANDAS_RMM_MODE=cuda"),
    "cuml.accel.core": _CUML,
    "cuml.accel.magics": _CUML,
    "cuml.accel": _CUML,
}

# Their workers are ranks of a distributed job, but need not say so in the environment.
_ENGINES = {"vllm": b"the program uses vLLM", "sglang": b"the program uses SGLang"}

_attached: list[str] = []


def adapter(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _attach(name: str) -> None:
    routing.route_runtime(_options.excluded())  # the framework may have just loaded it
    if name not in _attached and name not in _options.excluded():
        with Reporting(name):
            from ..interop import watchers

            adapter(name).attach()
            _attached.append(name)
            watchers.watch(name)


def _give_way_to(name: str) -> None:
    with Reporting("rmm"):
        importlib.import_module("rmm")
        if "rmm" in _attached:
            adapter("rmm").give_way(sys.modules[name], *_RMM_ACCELERATORS[name])


def attach_all() -> None:
    if routing.is_on():  # otherwise JAX and TensorFlow can share only the default pool
        _core.library.unipool_adapter_expect_exports()
    routing.route_libraries(_options.get("route"), _options.excluded())
    for name, why in _ENGINES.items():
        note = functools.partial(_core.library.unipool_adapter_note_distributed, why)
        _imports.when_imported(name, note)
    for name, module in MODULES.items():
        _imports.when_imported(module, functools.partial(_attach, name))
    for name in _RMM_ACCELERATORS:
        _imports.when_imported(name, functools.partial(_give_way_to, name))


def unrouted_usage(device: int) -> dict[str, tuple[int, int]]:
    found = {}
    for name in _attached:
        usage = getattr(sys.modules[f"{__name__}.{name}"], "usage", None)
        if usage and name not in problems and (figures := usage(device)):
            found[name] = figures
    return found
