"""unipool.holders(): the live memory by framework, tag and line."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from .. import _core, _devices, _format, _options

MOST_SHOWN = 20

Line = tuple[str, int, str]


class _Site(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("function", c_char_p), ("line", c_int), ("caller", c_void_p))


class _Holder(ctypes.Structure):
    _fields_ = (
        ("owner", c_char_p),
        ("tag", c_char_p),
        ("site", c_void_p),
        ("size", c_uint64),
        ("count", c_uint64),
    )


_Visitor = ctypes.CFUNCTYPE(None, POINTER(_Holder), c_void_p)


@dataclasses.dataclass(frozen=True)
class Holder:
    """The live blocks that have one framework, tag and line. None stands for not known."""

    framework: str
    tag: str | None
    file: str | None
    line: int | None
    function: str | None
    size: int
    count: int
    callers: tuple[Line, ...] = ()
    """File, line and function, from the innermost outwards, to the depth that was asked for."""

    def _lines(self) -> list[Line]:
        if self.line is None:
            return []
        return [(self.file or "", self.line, self.function or ""), *self.callers]


class Holders(tuple[Holder, ...]):
    """Largest first. `after - before` is what has changed, with the most grown first."""

    def __new__(cls, holders: Iterable[Holder] = ()) -> Holders:
        return super().__new__(cls, sorted(holders, key=lambda holder: -holder.size))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Holders(found) if isinstance(index, slice) else found

    def __sub__(self, before: Holders) -> Holders:
        if not isinstance(before, Holders):
            return NotImplemented
        changes: dict[Holder, tuple[int, int]] = {}
        for sign, holders in ((1, self), (-1, before)):
            for holder in holders:
                key = dataclasses.replace(holder, size=0, count=0)
                size, count = changes.get(key, (0, 0))
                changes[key] = size + sign * holder.size, count + sign * holder.count
        return Holders(
            dataclasses.replace(key, size=size, count=count)
            for key, (size, count) in changes.items()
            if size or count
        )

    def _table(self) -> list[_format.Row]:
        def row(group: Iterable[Holder], *text: str) -> list[str]:
            size, count = sum(h.size for h in group), sum(h.count for h in group)
            return [_format.format_bytes(size), str(count), *map(_format.printable, text)]

        rows: list[_format.Row] = [("size", "count", "framework", "tag", "line")]
        for holder in self[:MOST_SHOWN]:
            lines = " < ".join(_format.format_line(*line) for line in holder._lines())
            rows.append(row([holder], holder.framework, holder.tag or "", lines))
        if rest := self[MOST_SHOWN:]:
            rows.append(row(rest, f"({len(rest)} more)", "", ""))
        return rows

    def _hint(self) -> str:
        if not self or any(holder.line for holder in self) or _options.is_on("sites"):
            return ""
        return "\nTo see lines, set UNIPOOL_SITES=on, or call unipool.install(sites=True)."

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(
                f"{cell:{align}{width}}"
                for cell, align, width in zip(row, ">><<<", widths, strict=True)
            )
            for row in table
        )
        return "\n".join(line.rstrip() for line in lines) + self._hint()

    def _repr_html_(self) -> str:
        return _format.as_html(*self._table()) + self._hint()


def _copy(holder: _Holder) -> Holder:
    lines: list[Line] = []
    address = holder.site
    while address:
        site = _Site.from_address(address)
        lines.append((site.file.decode(), site.line, site.function.decode()))
        address = site.caller
    file, line, function = lines[0] if lines else (None, None, None)
    framework, tag = holder.owner.decode(), holder.tag.decode() or None
    return Holder(framework, tag, file, line, function, holder.size, holder.count, (*lines[1:],))


def read(device: int | str | None, depth: int) -> Holders:
    if not isinstance(depth, int) or depth < 0:
        raise ValueError(f"depth is a number of lines from 0, not {depth!r}")
    found: list[Holder] = []
    visit = _Visitor(lambda holder, _: found.append(_copy(holder.contents)))
    _core.check(
        _core.library.unipool_visit_holders(
            _devices.pool_number(device), min(depth, 2**31 - 1), visit, None
        )
    )
    return Holders(found)
