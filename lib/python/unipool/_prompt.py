"""Tells the core when an interactive process waits at its prompt, for `neighbours=auto`.

It reads the threads' stacks, since a shell's events miss background work, and the plain REPL has
none. Code that it does not know counts as work, so that in doubt the process keeps its memory.
"""

from __future__ import annotations

import _thread
import gc
import os
import sys
import time

from ._core import library
from ._imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType

_POLL_SECONDS = 0.2  # the core believes an answer for a second

# Packages whose threads and tasks live on between cells. A job has a frame from some other module.
_RESIDENT = (
    "IPython ipykernel jupyter_client prompt_toolkit traitlets tornado zmq anyio decorator "
    "debugpy pydevd _pydevd_bundle _pydev_bundle torch tqdm unipool"
)
# IPython's and the REPL's entry points. Their callers are launchers, which look like scripts.
_SHELL_STARTS = ("launch_instance", "interactive_console")

_watching = False


def _is_work(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    known = package in sys.stdlib_module_names or package in _RESIDENT.split()
    return not known or frame.f_code.co_name == "run_cell"


def _thread_frames() -> Iterator[FrameType]:
    # Python 3.11 can deadlock if it collects garbage inside _current_frames().
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    innermost: dict[int, FrameType | None] = {**sys._current_frames()}
    if pauses:
        gc.enable()
    # With this frame in it, a cycle would keep every thread's arrays until a collection.
    del innermost[_thread.get_ident()]
    for frame in innermost.values():
        while frame and frame.f_code.co_name not in _SHELL_STARTS:
            yield frame
            frame = frame.f_back


def _task_frames() -> Iterator[FrameType]:
    """A kernel's cell or task that awaits is on no thread's stack."""
    app = getattr(sys.modules.get("ipykernel.kernelapp"), "IPKernelApp", None)
    if app and app.initialized():
        for task in sys.modules["asyncio"].all_tasks(app.instance().io_loop.asyncio_loop):
            coroutine = task.get_coro()
            while frame := getattr(coroutine, "cr_frame", None):
                yield frame
                coroutine = coroutine.cr_await


def _is_waiting() -> bool:
    try:
        return hasattr(sys, "ps1") and not (
            any(map(_is_work, _thread_frames())) or any(map(_is_work, _task_frames()))
        )
    except (AttributeError, RuntimeError):  # the kernel is starting, or its tasks have just changed
        return False


def _poll() -> None:
    waiting = False
    while True:
        time.sleep(_POLL_SECONDS)
        # Twice in a row, because the gap between two queued cells is no wait.
        waited, waiting = waiting, _is_waiting()
        library.unipool_adapter_note_prompt(waited and waiting)


def _start() -> None:
    global _watching
    if not _watching:
        _watching = True
        os.register_at_fork(after_in_child=lambda: library.unipool_adapter_note_prompt(False))
        _thread.start_new_thread(_poll, ())


def when_interactive(callback: Callable[[], None]) -> None:
    """Calls back once the process has a prompt or will get one, and so never in a script."""
    if hasattr(sys, "ps1") or sys.flags.inspect or (sys.argv == [""] and os.isatty(0)):
        callback()
    else:
        # `unipool run` installs before IPython starts. Only a shell that starts loads this.
        when_imported("IPython.extensions.storemagic", callback)


def watch() -> None:
    when_interactive(_start)
