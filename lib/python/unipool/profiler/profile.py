"""Starts the core's profile, which knows the peak, modules and kinds."""

from .. import _core, _frames, _options
from . import models, sites

_started = False


def _start_in_core(marker: object) -> bool:
    """The core finds out from this frame where a function's first argument is kept."""
    return _frames.start_profile(marker)


def start() -> None:
    global _started
    if _started:
        return
    _started = True
    _options.apply({"sites": True, "profile": True})
    sites.start()
    if _start_in_core(object()):
        models.watch()


def check_started(asked: str) -> None:
    if not _started:
        raise _core.Error(
            f"{asked} is recorded only on request: set UNIPOOL_PROFILE=on, or call "
            "unipool.install(profile=True), before the work"
        )
