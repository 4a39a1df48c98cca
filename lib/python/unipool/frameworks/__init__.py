"""The table of frameworks. Each has a module here, which is imported only once the framework is:

attach()       puts it on the pool, or raises NotShared.
fill(size)     optional: an array of `size` bytes on GPU 0 and its address, for doctor and demo.
usage(device)  optional: its own count of (current, peak) bytes, if it never calls unipool.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from types import ModuleType

from .. import _core, _imports, _options

# The module whose import attaches each one. thinc is first, since it may have moved CuPy.
MODULES = {
    "thinc": "thinc.backends",
    "torch": "torch",
    "cupy": "cupy",
    "jax": "jax",
    "tensorflow": "tensorflow",
    "numba": "numba.cuda",
    "rmm": "rmm",
}

problems: dict[str, NotShared] = {}
_attached: list[str] = []


class NotShared(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. To share it, {remedy}.")
        self.cause = cause
        self.remedy = remedy


def started_too_early(name: str) -> NotShared:
    return NotShared(
        f"{name} started using the GPU before unipool.install()",
        "call unipool.install() first, or start the program with `unipool run`",
    )


def adapter(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def warn(message: str) -> None:
    warnings.warn(f"unipool: {message}", _core.SharingWarning, stacklevel=2)


class Reporting:
    """A framework that cannot be attached must go on working, with one warning."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not isinstance(error, NotShared):
            remedy = "run `unipool doctor`, and use versions listed in unipool's docs/frameworks.md"
            error = NotShared(str(error) or repr(error), remedy)
        if self.name not in problems:
            problems[self.name] = error
            warn(f"{self.name} is not in the shared pool: {error}")
        return True


def _attach(name: str) -> None:
    if name not in _options.excluded() and name not in _attached:
        with Reporting(name):
            adapter(name).attach()
            _attached.append(name)


def attach_all() -> None:
    for name, module in MODULES.items():
        _imports.when_imported(module, lambda name=name: _attach(name))  # type: ignore[misc]


def usage_outside(device: int) -> dict[str, tuple[int, int]]:
    found = {}
    for name in _attached:
        usage = getattr(sys.modules[f"{__name__}.{name}"], "usage", None)
        if usage and name not in problems and (figures := usage(device)):
            found[name] = figures
    return found
