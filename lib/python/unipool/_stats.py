"""Who holds the memory."""

from __future__ import annotations

import contextlib
import html
import itertools
from dataclasses import dataclass

from . import _core, frameworks


def unit_for(size: float) -> tuple[str, int]:
    """The name and the bytes of the largest unit that `size` fills."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return units[power], 1024**power


def format_bytes(size: float) -> str:
    name, unit = unit_for(size)
    return f"{size / unit:.{2 if unit > 1 else 0}f} {name}"


@dataclass(frozen=True, repr=False, kw_only=True)
class Stats:
    """One device's figures, in bytes up to `cache_limit`; unipool/unipool.h defines each."""

    device: int
    frameworks: dict[str, int]
    """What each framework holds. "other" is the rest of what was taken without unipool."""
    framework_peaks: dict[str, int]
    device_total: int
    device_free: int
    reserved: int
    reserved_peak: int
    used: int
    used_peak: int
    allocated: int
    allocated_peak: int
    rounding: int
    cached: int
    pending: int
    outside: int
    spilled: int
    limit: int
    release_threshold: int
    cache_limit: int
    hits: int
    misses: int
    retries: int
    failures: int
    spills: int

    def _table(self) -> list[tuple[str, str, str]]:
        rows = [
            (name, now, self.framework_peaks.get(name)) for name, now in self.frameworks.items()
        ]
        rows += [
            ("cached", self.cached, None),
            *(
                (name, getattr(self, name), None)
                for name in ("rounding", "pending", "spilled")
                if getattr(self, name)
            ),
            ("idle", self.reserved - self.used, None),
            ("pool reserved", self.reserved, self.reserved_peak),
            *([("pool limit", self.limit, None)] if self.limit else []),
            ("card free", self.device_free, None),
            ("card total", self.device_total, None),
        ]
        return [(f"GPU {self.device}", "now", "peak")] + [
            (name, format_bytes(now), "" if peak is None else format_bytes(peak))
            for name, now, peak in rows
        ]

    def __repr__(self) -> str:
        table = self._table()
        width = max(len(name) for name, _, _ in table)
        return "\n".join(
            f"{name:<{width}} {now:>12} {peak:>12}".rstrip() for name, now, peak in table
        )

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        head, *body = self._table()
        return f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"


def read(device: int) -> Stats:
    pool = _core.pool_stats(device)
    usage = {}
    with contextlib.suppress(ValueError):  # past the last owner
        for index in itertools.count():
            owner = _core.owner_stats(device, index)
            if index or owner.allocated_peak:
                usage[owner.name.decode()] = (owner.allocated, owner.allocated_peak)
    outsiders = frameworks.usage_outside(device)
    usage |= outsiders
    other = max(pool.outside - sum(now for now, _ in outsiders.values()), 0)
    return Stats(
        device=device,
        frameworks={name: now for name, (now, _) in usage.items()} | {"other": other},
        framework_peaks={name: peak for name, (_, peak) in usage.items()},
        **{name: getattr(pool, name) for name in pool.NAMES.split()},
    )
