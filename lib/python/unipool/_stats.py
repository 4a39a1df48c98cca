"""unipool.stats(): a pool's totals, and each framework's share."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import _core, frameworks
from ._format import as_html, format_bytes


@dataclass(frozen=True, repr=False, kw_only=True)
class Stats:
    """One device's figures, which unipool/unipool.h defines. `hits` to `spills` are counts, and
    the others are bytes."""

    device: int
    """Negative for the pool of pinned host memory, whose "device" is the RAM."""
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
    available: int = 0
    """The bytes of the largest request that could be served now."""
    idle: int = 0
    source: str = ""
    """Where new memory comes from: "pool", "mapped", "plain", "managed" or "pinned"."""
    source_reason: str = ""
    asleep: int = 0
    """The part of `allocated` that is in sleeping regions, and off the device."""
    spilled_by: dict[str, int] = field(default_factory=dict)
    """Each framework's bytes that spilled to the host, where they stay until they are freed."""
    host: Stats | None = None
    """The figures of the pinned host pool, once that is in use."""

    def _table(self) -> list[tuple[str, str, str]]:
        rows = [
            (name, now, self.framework_peaks.get(name)) for name, now in self.frameworks.items()
        ]
        in_use = self.allocated + self.rounding + self.outside - self.spilled - self.asleep
        parts = {
            "rounding": self.rounding,
            "held for graphs": self.reserved - in_use - self.idle,
            "spilled": self.spilled,
            "asleep": self.asleep,
        }
        rows += [
            *((name, now, None) for name, now in parts.items() if now > 0),
            *((f"{name}, still on the host", now, None) for name, now in self.spilled_by.items()),
            ("idle", self.idle, None),
            ("pool reserved", self.reserved, self.reserved_peak),
            *([("pool limit", self.limit, None)] if self.limit else []),
            ("available", self.available, None),
        ]
        if self.device == _core.HOST:
            title = "Pinned host"
            rows += [("RAM total", self.device_total, None)]
        else:
            title = f"GPU {self.device}"
            title += "" if self.source == "pool" else f" ({self.source})"
            rows += [
                ("device free", self.device_free, None),
                ("device total", self.device_total, None),
            ]
        return [
            (title, "now", "peak"),
            *(
                (name, format_bytes(now), "" if peak is None else format_bytes(peak))
                for name, now, peak in rows
            ),
        ]

    def _tables(self) -> list[list[tuple[str, str, str]]]:
        return [self._table(), *([self.host._table()] if self.host else [])]

    def __repr__(self) -> str:
        tables = self._tables()
        width = max(len(name) for table in tables for name, _, _ in table)
        return "\n\n".join(
            "\n".join(f"{name:<{width}} {now:>12} {peak:>12}".rstrip() for name, now, peak in table)
            for table in tables
        )

    def _repr_html_(self) -> str:
        return "".join(as_html(*table) for table in self._tables())


def read(device: int) -> Stats:
    pool = _core.pool_stats(device)
    usage, spilled_by = {}, {}
    for index, owner in enumerate(_core.owners(device)):
        if index or owner.allocated_peak:
            usage[owner.name.decode()] = (owner.allocated, owner.allocated_peak)
        if owner.spilled:
            spilled_by[owner.name.decode()] = owner.spilled
    on_device = device != _core.HOST
    has_host = on_device and _core.library.unipool_adapter_host_in_use()
    unrouted = frameworks.unrouted_usage(device) if on_device else {}
    usage |= unrouted
    other = max(pool.outside - sum(now for now, _ in unrouted.values()), 0)
    return Stats(
        device=device,
        frameworks={name: now for name, (now, _) in usage.items()} | {"other": other},
        framework_peaks={name: peak for name, (_, peak) in usage.items()},
        source=pool.source.decode(),
        source_reason=pool.source_reason.decode(),
        asleep=pool.asleep,
        spilled_by=spilled_by,
        host=read(_core.HOST) if has_host else None,
        **{name: getattr(pool, name) for name in pool.NAMES.split()},
    )
