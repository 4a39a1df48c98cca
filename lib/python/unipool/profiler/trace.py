"""Reads a trace, or one of RMM's logs, a row at a time."""

import csv
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple, TextIO

ALLOCATE, FREE, FAILURE, SAMPLE = range(4)
HOST = -1  # the device of pinned host memory
_ACTIONS = {"allocate": ALLOCATE, "free": FREE, "allocate failure": FAILURE}
_ACTIONS |= {"sleep": FREE, "wake": ALLOCATE}  # the block leaves the device, and returns
_REQUIRED = ("time", "action", "pointer", "size")
_COLUMNS = (*_REQUIRED, "stream", "device", "owner", "elapsed", "reserved", "outside")
_ORIGIN_COLUMNS = ("owner", "tag", "file", "line", "function", "site")
_LINES_BEFORE_HEADER = 20
_GROUPED = re.compile(r"\d{1,3}(?:([,.'\s\u2019])\d{3})(?:\1\d{3})*(?:[.,]0{1,2})?")
_DECIMAL = re.compile(r"\d+(?:[.,]\d+)?(?:[eE]\+?\d{1,2})?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d)(?:[.,:](\d+))?\s*([ap]m)?$", re.IGNORECASE)
_ESCAPE = re.compile(r"\\x([0-7][0-9a-f])", re.IGNORECASE)
_CALLER = re.compile(r"(.*):(\d+):(.*)")
# It starts with the thread, the time and the level.
_RMM_DEBUG_LINE = re.compile(r"\W*\d+\]\[\d\d:\d\d:\d\d[:.]\d+\]\[[a-z]+ *\]")

Line = tuple[str, int, str]  # file, number, function


class Origin(NamedTuple):
    owner: str
    tag: str = ""
    lines: tuple[Line, ...] = ()  # the one that allocated, and then its callers


# Seconds, kind, bytes, origin, device, pointer, stream, and a sample's reserved bytes. A sample's
# own bytes are those held outside unipool. A plain tuple, since there may be many millions.
Event = tuple[float, int, int, Origin, int, str, str, int]


def _whole_number(text: str, column: str) -> int:
    """Also as a spreadsheet shows it: 1,048,576 or 1048576.00 or 1.07E+09."""
    if text.isdecimal():
        return int(text)
    text = text.strip().removeprefix("'")
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"[.,]0{1,2}$|\D", "", text))
    if _DECIMAL.fullmatch(text) and (value := float(text.replace(",", "."))).is_integer():
        return int(value)
    raise ValueError(f"{column} is {text!r}, which is not a whole number")


def _device(text: str) -> int:
    if text.isdecimal():
        return int(text)
    text = text.strip().removeprefix("'")
    if text.startswith(("-", "\u2212")) and _whole_number(text[1:], "Device") == 1:
        return HOST
    return _whole_number(text, "Device") if text else 0


def _picker(names: list[str], columns: tuple[str, ...]) -> Callable[[list[str]], Any]:
    """A missing column reads from an empty cell that is added to each row."""
    return itemgetter(*(names.index(name) if name in names else -1 for name in columns))


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def _text(cell: str) -> str:
    """Without the apostrophe that kept it text in a spreadsheet."""
    return cell.strip(" ").removeprefix("'")


class _Origins:
    """A row's origin. A free's is its allocation's, and a site's callers are written only once."""

    def __init__(self, names: list[str]) -> None:
        self._pick = _picker(names, _ORIGIN_COLUMNS)
        self._pick_callers = _picker(names, ("callers",))
        self._known: dict[tuple[str, ...], Origin] = {}
        self._callers: dict[tuple[Line, int], tuple[Line, ...]] = {}
        self._live: dict[str, Origin] = {}

    def _parse(self, cells: tuple[str, ...], callers: str) -> Origin:
        owner, tag, file, number, function, site = cells
        lines: tuple[Line, ...] = ()
        if file.strip() or number.strip():
            line = _unescape(_text(file)), _whole_number(number, "Line"), _unescape(_text(function))
            key = line, _whole_number(site.strip() or "0", "Site")
            if callers := _text(callers):
                found = [_CALLER.fullmatch(caller) for caller in callers.split("|")]
                if not all(found):
                    raise ValueError(f"Callers is {callers!r}, not file:line:function")
                self._callers[key] = tuple(
                    (_unescape(each[1]), int(each[2]), _unescape(each[3])) for each in found if each
                )
            lines = (line, *self._callers.get(key, ()))
        return Origin(owner.strip() or "rmm", _unescape(_text(tag)), lines)

    def of(self, row: list[str], kind: int, pointer: str) -> Origin:
        if kind == FREE and (origin := self._live.pop(pointer, None)):
            return origin
        cells = self._pick(row)
        if not (origin := self._known.get(cells)):
            origin = self._known[cells] = self._parse(cells, self._pick_callers(row))
        if kind == ALLOCATE and (origin.tag or origin.lines):
            self._live[pointer] = origin
        return origin


class _Clock:
    """Turns times of day into seconds that keep rising past midnight."""

    def __init__(self) -> None:
        self._last = 0.0
        self._carried = 0.0
        self._whole_text = ""
        self._whole_seconds = 0.0

    def read(self, text: str) -> float:
        period = 86400
        if len(text) == 15 and text[:9] == self._whole_text and text[9:].isdecimal():
            now = self._whole_seconds + int(text[9:]) / 1e6
        elif found := _CLOCK.search(text.strip()):
            hours, minutes, seconds, fraction, half = found.groups()
            if hours is None and half:  # 1:05 PM
                hours, minutes, seconds = minutes, seconds, "0"
            hour = int(hours or 0) % (12 if half else 24) + 12 * ((half or "").lower() == "pm")
            period = 3600 if hours is None else period
            self._whole_seconds = hour * 3600 + int(minutes) * 60 + int(seconds)
            self._whole_text = text[:9] if len(fraction or "") == 6 else ""
            now = self._whole_seconds + float(f"0.{fraction or 0}")
        elif _DECIMAL.fullmatch(text.strip()):  # a spreadsheet's fraction of a day
            now = float(text.replace(",", ".")) * period
        else:
            raise ValueError(f"Time is {text!r}, which is not a time of day")
        if now < self._last - period / 2:
            self._carried += period
        self._last = now
        return now + self._carried


def _find_header(file: TextIO, path: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(file, _LINES_BEFORE_HEADER), 1):
        for delimiter in ",;\t|":
            names = [cell.strip().strip('"').lower() for cell in line.split(delimiter)]
            if set(_REQUIRED) <= set(names):
                return number, delimiter, names
        if _RMM_DEBUG_LINE.match(line):
            raise ValueError(
                f"{path} is RMM's debug log (RMM_DEBUG_LOG_FILE), which does not list allocations. "
                "The log to plot is the CSV file that rmm.enable_logging('rmm.csv') or "
                "rmm.reinitialize(logging=True, log_file_name='rmm.csv') writes: rmm.dev0.csv"
            )
    raise ValueError(
        f"{path} is not a trace: expected a UTF-8 CSV file "
        "with the columns Time, Action, Pointer and Size"
    )


def read(path: str, progress: Callable[[int], object] = lambda _: None) -> Iterator[Event]:
    """`progress` is told now and then how many characters have been read."""
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        header_line, delimiter, names = _find_header(file, path)
        pick, origins = _picker(names, _COLUMNS), _Origins(names)
        needed = max(names.index(name) for name in _COLUMNS[:-2] if name in names) + 1
        ending = [""]

        def lines() -> Iterator[str]:
            done = 0
            while batch := file.readlines(1 << 20):
                done += sum(map(len, batch))
                progress(done)
                yield from batch[:-1]
                ending[0] = batch[-1]
                yield batch[-1]

        padding = [""] * len(names)
        rows = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
        clock, has_elapsed = _Clock(), "elapsed" in names
        latest = 0.0
        try:
            for row in rows:
                cells = len(row)
                row += padding
                time, action, pointer, size, stream, gpu, _, elapsed, reserved, outside = pick(row)
                kind = _ACTIONS.get(action)
                if kind is None:
                    action = " ".join(action.lower().split())
                    if action == "action" or not "".join(row).strip():
                        continue
                    if (kind := _ACTIONS.get(action)) is None:
                        raise ValueError(
                            f"Action is {action!r}, not allocate, free or allocate failure"
                        )
                if cells < needed:
                    raise ValueError(f"it has {cells} of {len(names)} columns")
                seconds = (
                    _whole_number(elapsed, "Elapsed") / 1e6 if has_elapsed else clock.read(time)
                )
                if seconds > latest:
                    latest = seconds
                elif seconds < latest - 1:
                    raise ValueError("its time is before that of the row above; restore the order")
                amount, total = _whole_number(size, "Size"), 0
                if reserved.strip():
                    kind, amount = SAMPLE, _whole_number(outside, "Outside")
                    total = _whole_number(reserved, "Reserved")
                origin = origins.of(row, kind, pointer)
                yield latest, kind, amount, origin, _device(gpu), pointer, stream, total
        except (ValueError, csv.Error) as error:
            place = f"{path}, line {header_line + rows.line_num}"
            if ending[0].endswith(("\n", "\r")) or not ending[0] or next(rows, None) is not None:
                raise ValueError(f"{place}: {error}") from None
            print(f"unipool: {place} is cut short and was left out: {error}", file=sys.stderr)
