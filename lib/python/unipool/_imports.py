"""Calls back when a framework, or any other module, has been imported.

wrapt does this too, but importing it takes several times as long as all of install().
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The module whose import attaches each framework. thinc is first, since it may have changed CuPy's
# allocator.
MODULES = {
    "thinc": "thinc.backends",
    "torch": "torch",
    "cupy": "cupy",
    "jax": "jax",
    "tensorflow": "tensorflow",
    "numba": "numba.cuda",
    "rmm": "rmm",
}

_callbacks: dict[str, list[Callable[[], None]]] = {}


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._spec.name, ()):
            callback()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                # A folder that merely has the framework's name has no loader.
                if spec.loader:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if sys.modules.get(name):
        callback()
        return
    _callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
