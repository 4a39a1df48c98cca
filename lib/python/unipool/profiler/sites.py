"""Has the core record each allocation's site (line and callers) and tag, which _frames finds."""

import functools
import importlib.util
import os
import sys
import sysconfig
import warnings

from .. import _core, _frames, _imports

_HIDDEN, _INSTALLED = 0, 1
_FRAMEWORKS = {module.partition(".")[0] for module in _imports.MODULES.values()}
_THEIR_PARTS = {"cuda", "cupy_backends", "cupyx", "functorch", "jaxlib", "numba_cuda", "triton"}
_GENERATED = ("<frozen ", "<shim>", "<eval_with_key>", "/torchinductor_", "__autograph_generated_")


def _ranks() -> tuple[tuple[bytes, int], ...]:
    """Pairs of a text in a file's name and that file's rank. A site has the best rank on the stack.

    So an installed package's lines count only where the program has none of its own.
    """
    frameworks = [_core.PACKAGE]
    for name in _FRAMEWORKS | _THEIR_PARTS:
        module = sys.modules.get(name)
        spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(name)
        # A folder that merely has a framework's name may be the user's.
        if spec and spec.origin and spec.submodule_search_locations:
            frameworks.append(os.path.dirname(spec.origin))
    if inductor_cache := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        frameworks.append(os.path.abspath(inductor_cache))
    pythons = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
    rules = [
        *((folder + os.sep, _HIDDEN) for folder in frameworks),
        *((text, _HIDDEN) for text in _GENERATED),
        ("/site-packages/", _INSTALLED),
        ("/dist-packages/", _INSTALLED),
        *((folder + os.sep, _HIDDEN) for folder in pythons),
    ]
    return tuple((text.encode(errors="replace"), rank) for text, rank in rules)


def _wrap_backward() -> None:
    """Autograd's threads have no frames, so they take the site and tag of backward()'s caller."""
    autograd = sys.modules["torch.autograd"]
    name = "_engine_run_backward"
    if run := getattr(autograd, name, None):
        # When PyTorch undoes a patch of its own, it copies the second into the first.
        vars(autograd)[name] = vars(autograd.graph)[name] = _frames.wrap_backward(run)


@functools.cache
def start_marking() -> None:
    _frames.start_marking()
    _imports.when_imported("torch.autograd", _wrap_backward)


@functools.cache
def start() -> None:
    if _frames.start_lines(sys.version_info.minor, _ranks()):
        start_marking()
    else:
        warnings.warn(
            "unipool records no sites: it reads the frames of CPython 3.10 to 3.14, and this is "
            f"{sys.version.split()[0]}. holders() still tells frameworks and tags apart.",
            RuntimeWarning,
            stacklevel=3,
        )
