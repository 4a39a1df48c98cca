"""`unipool top` and `unipool trim`."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import _core
from .._format import format_bytes
from .neighbours import EVERYBODY, NOBODY, Device, Neighbour, State, devices

_REFRESH_SECONDS = 1
_COMMAND_WIDTH = 32
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def _ask_all(trim_pid: int = NOBODY) -> dict[Device, list[Neighbour]]:
    """All devices at once, so that a stopped process that uses eight is waited for once."""
    gpus = devices()
    with ThreadPoolExecutor(len(gpus) or 1) as threads:
        return dict(zip(gpus, threads.map(lambda gpu: gpu.ask(trim_pid), gpus), strict=True))


def _command_of(neighbour: Neighbour) -> str:
    try:
        line = Path(f"/proc/{neighbour.pid}/cmdline").read_text(errors="replace")
    except OSError:  # it has ended, or is in another container
        line = neighbour.report.program.decode()
    program, *arguments = line.rstrip("\0").split("\0")
    text = " ".join([program.rpartition("/")[2], *arguments])
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _describe_process(neighbour: Neighbour) -> dict[str, Any]:
    report, answers = neighbour.report, neighbour.state != State.SILENT
    figures = {
        "held": report.held,
        "frameworks": report.frameworks(),
        "asleep": report.asleep,
        "idle": report.idle,
        "reserve": report.reserve,
        "limit": report.limit,
    }
    known = {"pid": neighbour.pid or None, "command": _command_of(neighbour), "answers": answers}
    return known | (figures if answers else dict.fromkeys(figures))


def _describe_device(gpu: Device, neighbours: list[Neighbour]) -> dict[str, Any]:
    free, held = gpu.free(), sum(each.report.held for each in neighbours)
    return {
        "device": gpu.index,
        "name": gpu.name,
        "uuid": gpu.uuid,
        "total": gpu.total,
        "free": free,
        "other": None if free is None else max(gpu.total - free - held, 0),
        "processes": [_describe_process(each) for each in neighbours],
    }


def _survey() -> list[dict[str, Any]]:
    return [_describe_device(gpu, neighbours) for gpu, neighbours in _ask_all().items()]


def _row(pid: object, command: str, *sizes: str, live: str = "") -> str:
    if len(command) > _COMMAND_WIDTH:
        command = command[: _COMMAND_WIDTH - 3] + "..."
    columns = "".join(f"{size:>12}" for size in sizes)
    return f"{pid:>8}  {command:<{_COMMAND_WIDTH}}{columns}  {live}".rstrip()


def _process_row(process: dict[str, Any]) -> str:
    pid, command = process["pid"] or "?", process["command"]
    if not process["answers"]:
        return _row(pid, command, "?", "?", "?", live="does not answer")
    held, idle = format_bytes(process["held"]), format_bytes(process["idle"])
    limit = format_bytes(process["limit"]) if process["limit"] else "-"
    live = ", ".join(f"{name} {format_bytes(size)}" for name, size in process["frameworks"].items())
    live += f" ({format_bytes(process['asleep'])} asleep)" if process["asleep"] else ""
    return _row(pid, command, held, idle, limit, live=live)


def _table(gpus: list[dict[str, Any]]) -> list[str]:
    lines = []
    for gpu in gpus:
        free, other = (
            "?" if gpu[key] is None else format_bytes(gpu[key]) for key in ("free", "other")
        )
        lines += [
            f"GPU {gpu['device']}, {gpu['name']}: {free} free of {format_bytes(gpu['total'])}",
            _row("PID", "COMMAND", "HELD", "IDLE", "LIMIT", live="LIVE"),
            *map(_process_row, gpu["processes"]),
            _row("", "contexts and other programs", other),
            "",
        ]
    return lines[:-1]


def show(as_json: bool) -> int:
    if as_json or not sys.stdout.isatty():
        gpus = _survey()
        print(json.dumps({"cards": gpus}, indent=2) if as_json else "\n".join(_table(gpus)))
        return 0
    while True:
        rows = shutil.get_terminal_size().lines - 1
        screen = "".join(f"{line}{_CLEAR_LINE}\n" for line in _table(_survey())[:rows])
        print(_HOME + screen + _CLEAR_BELOW, end="", flush=True)
        time.sleep(_REFRESH_SECONDS)


def _outcome(neighbour: Neighbour) -> str:
    report = neighbour.report
    if neighbour.state != State.TRIMMED:
        return "does not answer"
    text = f"released {format_bytes(neighbour.released)} and holds {format_bytes(report.held)}"
    if report.stayed_busy():
        return f"{text}; its GPU work did not pause, so {format_bytes(report.idle)} stays idle"
    return f"{text}; its reserve is {format_bytes(report.reserve)}" if report.reserve else text


def trim(pid: int | None) -> int:
    if pid is not None and not 0 < pid < 2**31:
        raise ValueError(f"a process ID is a number from 1, not {pid}")
    asked = [
        (gpu, each)
        for gpu, neighbours in _ask_all(pid or EVERYBODY).items()
        for each in neighbours
        if pid in (None, each.pid)
    ]
    if pid and not asked:
        raise _core.Error(
            f"process {pid} is not one of yours that runs this release of unipool on a visible "
            "device, with neighbours on or auto"
        )
    for gpu, each in asked:
        print(f"GPU {gpu.index}: process {each.pid or '?'} {_outcome(each)}")
    if not asked:
        print("none of your processes runs unipool on a visible device")
    return int(any(each.state != State.TRIMMED for _, each in asked))
