"""Writes this process's report as it ends, for the option `report`."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading

from .. import _core, _frames, _options, _report_files
from ..profiler import holders, profile, timeline
from . import page
from .findings import DEPTHS, Failure, Findings
from .summary import summarize

_MOST_DEVICES = 64
_MESSAGE_CAPACITY = 8192

_core.library.unipool_adapter_last_failure.restype = ctypes.c_size_t

_path = ""
_writing = threading.Lock()


def _last_failure(device: int, count: int) -> Failure | None:
    message = ctypes.create_string_buffer(_MESSAGE_CAPACITY)
    capacity = ctypes.c_size_t(len(message))
    size = _core.library.unipool_adapter_last_failure(device, message, capacity)
    return Failure(size, message.value.decode(errors="replace"), max(count, 1)) if size else None


def _find(device: int, ending: str) -> Findings:
    stats = _core.PoolStats()
    with contextlib.suppress(_core.Error):  # the job may have died of a fault on the device
        stats = _core.pool_stats(device)
    # The arguments are left out, since they may hold secrets, and a page gets passed on.
    program = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0][:1] != "-" else ""
    rank = _report_files.rank()
    return Findings(
        title=", ".join(filter(None, [program, rank and f"rank {rank}", f"GPU {device}"])),
        timeline=timeline.timeline(device),  # first, since its survey serves the holders too
        holders={by: holders.read(device, "peak", by, depth) for by, depth in DEPTHS.items()},
        failure=_last_failure(device, stats.failures),
        ending=ending,
        capacity=min(stats.limit or stats.device_total, stats.device_total),
        beyond_limit=max(stats.device_total - stats.limit, 0) if stats.limit else 0,
        may_map=stats.source == b"pool",
    )


def _write_pages(path: str, ending: str) -> None:
    started = filter(_core.library.unipool_adapter_has_started, range(_MOST_DEVICES))
    found = {device: _find(device, ending) for device in started}
    used = {device: each for device, each in found.items() if each.peak or each.failure}
    if not used and _report_files.is_first_of_a_job_without_pages(path):
        sys.stderr.write(
            "unipool: there is no report: this process allocated nothing on a GPU through unipool, "
            "and no child wrote one (a forked child cannot)\n"
        )
    if rank := _report_files.rank():
        path = _report_files.with_part(path, f"rank{rank}")
    for device, findings in used.items():
        wanted = _report_files.with_part(path, f"gpu{device}") if len(used) > 1 else path
        try:
            written = _report_files.write(wanted, page.render(findings))
        except OSError as error:
            written = f"could not be written: {error}"
        sys.stderr.write(summarize(findings, written))
        sys.stderr.flush()


def _write_once(ending: str) -> None:
    global _path
    with _writing:
        path, _path = _path, ""
        try:
            if path and _options.get("report"):
                _write_pages(path, ending)
        except _core.Error as error:
            sys.stderr.write(f"unipool: there is no report: {error}\n")


def _on_exit() -> None:
    error = getattr(sys, "last_value", None)
    _write_once(f"the last exception was {type(error).__name__}" if error is not None else "")


def _leave_to_parent() -> None:
    global _path, _writing
    _path, _writing = "", threading.Lock()


def start() -> None:
    global _path
    was_started, _path = bool(_path), _options.get("report")
    if not was_started:
        profile.start()
        atexit.register(_on_exit)
        os.register_at_fork(after_in_child=_leave_to_parent)
        # A launcher ends the other ranks in this way when one fails, as Slurm ends a late job.
        _frames.before_termination(lambda: _write_once("ended by SIGTERM"))
