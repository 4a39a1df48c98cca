"""unipool.holders(): the memory that is live, or was at the peak, by line, module or kind."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from .. import _core, _devices, _format, _options
from . import models, profile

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
        ("asleep", c_uint64),
        ("module", c_uint32),
        ("kind", c_int),
    )


_Visitor = ctypes.CFUNCTYPE(None, POINTER(_Holder), c_void_p)


@dataclasses.dataclass(frozen=True)
class Holder:
    """Blocks that have all of these in common. None stands for not known, or not asked for."""

    framework: str
    tag: str | None
    file: str | None
    line: int | None
    function: str | None
    size: int
    count: int
    callers: tuple[Line, ...] = ()
    """File, line and function, from the innermost outwards, to the depth that was asked for."""
    module: str | None = None
    kind: str | None = None
    asleep: bool = False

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
        gone = (dataclasses.replace(h, size=-h.size, count=-h.count) for h in before)
        return merged([*self, *gone])

    def _table(self) -> list[_format.Row]:
        def row(group: Iterable[Holder], *text: str) -> list[str]:
            size, count = sum(h.size for h in group), sum(h.count for h in group)
            return [_format.format_bytes(size), str(count), *map(_format.printable, text)]

        named = [name for name in ("module", "kind") if any(getattr(h, name) for h in self)]
        rows: list[_format.Row] = [("size", "count", "framework", *named, "tag", "line")]
        for holder in self[:MOST_SHOWN]:
            lines = " < ".join(_format.format_line(*line) for line in holder._lines())
            texts = (getattr(holder, name) or "" for name in named)
            tag = (holder.tag or "") + " (asleep)" * holder.asleep
            rows.append(row([holder], holder.framework, *texts, tag, lines))
        if rest := self[MOST_SHOWN:]:
            rows.append(row(rest, f"({len(rest)} more)", *[""] * len(named), "", ""))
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
                for cell, align, width in zip(row, ">><<<<<", widths, strict=False)
            )
            for row in table
        )
        return "\n".join(line.rstrip() for line in lines) + self._hint()

    def _repr_html_(self) -> str:
        return _format.as_html(*self._table()) + self._hint()


def merged(holders: Iterable[Holder]) -> Holders:
    """Adds up those that differ only in size and count."""
    sums: dict[Holder, tuple[int, int]] = {}
    for holder in holders:
        key = dataclasses.replace(holder, size=0, count=0)
        size, count = sums.get(key, (0, 0))
        sums[key] = size + holder.size, count + holder.count
    return Holders(
        dataclasses.replace(key, size=size, count=count)
        for key, (size, count) in sums.items()
        if size or count
    )


def _copy(holder: _Holder, by: str, modules: dict[int, str]) -> Holder:
    """Where the module or the kind says nothing, the tag and the line are kept."""
    framework, size, count = holder.owner.decode(), holder.size, holder.count
    module = modules.get(holder.module)
    kind = models.KINDS[holder.kind] if by == "kind" else None
    if module or kind not in (None, "other"):
        return Holder(framework, None, None, None, None, size, count, (), module, kind)
    lines: list[Line] = []
    address = holder.site
    while address:
        site = _Site.from_address(address)
        lines.append((site.file.decode(), site.line, site.function.decode()))
        address = site.caller
    file, line, function = lines[0] if lines else (None, None, None)
    tag = holder.tag.decode() or None
    callers, asleep = (*lines[1:],), bool(holder.asleep)
    return Holder(framework, tag, file, line, function, size, count, callers, None, kind, asleep)


def read(device: int | str | None, at: str, by: str, depth: int) -> Holders:
    if at not in ("now", "peak"):
        raise ValueError(f'at is "now" or "peak", not {at!r}')
    if by not in ("line", "module", "kind"):
        raise ValueError(f'by is "line", "module" or "kind", not {by!r}')
    if not isinstance(depth, int) or depth < 0:
        raise ValueError(f"depth is a number of lines from 0, not {depth!r}")
    found: list[Holder] = []
    modules: dict[int, str] = {}
    visit = _Visitor(lambda holder, _: found.append(_copy(holder.contents, by, modules)))
    number, depth = _devices.pool_number(device), min(depth, 2**31 - 1)
    if (at, by) == ("now", "line"):
        _core.check(_core.library.unipool_visit_holders(number, depth, visit, None))
        return Holders(found)
    profile.check_started("the peak" if at == "peak" else f"a block's {by}")
    if by == "module":
        modules.update(models.names())
    _core.check(
        _core.library.unipool_adapter_visit_profile(number, at == "peak", depth, visit, None)
    )
    return merged(found)
