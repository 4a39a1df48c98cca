"""A pool's use over time and at its peak, from this process's profile or from a stored trace."""

import ctypes
from collections import Counter
from collections.abc import Iterable, Iterator
from ctypes import c_size_t, c_uint64
from dataclasses import dataclass
from typing import NamedTuple

from .. import _core, _devices
from . import holders, models, profile, replay, trace

# As in the core's timeline.h.
MOST_POINTS = 8192
_MOST_OWNERS = 16


@dataclass(frozen=True)
class Timeline:
    """Each point is the fullest moment of its period, but the last, which is the end."""

    seconds: list[float]
    live: list[int]
    held: list[int]
    device: list[int]
    """The use of the whole device. Empty where that is not known."""
    by_framework: dict[str, list[int]]
    by_kind: dict[str, list[int]]
    """Empty where no kind is known. Otherwise it adds up to `live`, as `by_framework` does."""


class _Point(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("moment", "nanoseconds", "live", "held", "device")),
        ("owners", c_uint64 * _MOST_OWNERS),
        ("kinds", c_uint64 * len(models.KINDS)),
    )


def _series(names: Iterable[str], rows: Iterable[Iterable[int]]) -> dict[str, list[int]]:
    columns = zip(names, zip(*rows, strict=True), strict=False)
    return {name: list(column) for name, column in columns if any(column)}


def timeline(device: int | str | None = None) -> Timeline:
    """Since `profile` was set. reset_peaks() does not change it."""
    number = _devices.pool_number(device)
    profile.check_started("a timeline")
    models.survey_all()
    room, count = (_Point * MOST_POINTS)(), c_size_t()
    _core.check(_core.library.unipool_adapter_read_timeline(number, room, ctypes.byref(count)))
    points = room[: count.value]
    owners = [owner.name.decode() for owner in _core.owners(number)]
    by_kind = _series(models.KINDS, (point.kinds for point in points))
    return Timeline(
        seconds=[point.nanoseconds / 1e9 for point in points],
        live=[point.live for point in points],
        held=[point.held for point in points],
        device=[] if number == _core.HOST else [point.device for point in points],
        by_framework=_series(owners, (point.owners for point in points)),
        by_kind=by_kind if by_kind.keys() - {"other"} else {},
    )


class _Moment(NamedTuple):
    seconds: float
    live: int
    held: int
    by_framework: dict[str, int]


def _fuller(first: _Moment, second: _Moment) -> _Moment:
    kept = second if second.live > first.live else first
    return kept._replace(held=max(first.held, second.held))


def _noting(events: Iterable[trace.Event], moments: list[_Moment]) -> Iterator[trace.Event]:
    """Passes the events on. What was taken without unipool counts as live, as in `plot`."""
    owners, unrouted = Counter[str](), ""
    by_origin = Counter[trace.Origin]()
    began = None
    live = held = outside = 0
    now = period = closes_at = 0.0
    for event in events:
        yield event
        seconds, kind, size, origin, _, _, _, reserved = event
        began = seconds if began is None else began
        if period and seconds - began > now + period and live != moments[-1].live:
            moments.append(_Moment(now, live, held, dict(owners)))  # what stays during a pause
        now = seconds - began
        if kind == trace.SAMPLE:
            owners[unrouted] -= outside
            live -= outside
            unrouted, outside, held = origin.owner, size, reserved
        elif kind == trace.FAILURE:
            size = 0
        else:
            if kind == trace.FREE:
                size = -min(size, by_origin[origin])  # a log can start after an allocation
            by_origin[origin] += size
        owners[origin.owner] += size
        live += size
        if now >= closes_at:
            if len(moments) >= MOST_POINTS - 4:
                moments[:] = list(map(_fuller, moments[::2], [*moments[1::2], moments[-1]]))
                period = now / len(moments)
            moments.append(_Moment(now, live, held, dict(owners)))
            closes_at = now + period
        elif live > moments[-1].live or held > moments[-1].held:
            moments[-1] = _fuller(moments[-1], _Moment(now, live, held, dict(owners)))
    moments.append(_Moment(now, live, held, dict(owners)))


def of_trace(events: Iterable[trace.Event]) -> tuple[Timeline, holders.Holders]:
    """Also gives the peak's holders. A trace has no modules, kinds or use of the device."""
    moments: list[_Moment] = []
    found = []
    for (owner, tag, lines), share in replay.shares(_noting(events, moments)).items():
        file, line, function = lines[0] if lines else (None, None, None)
        size, count, callers = share.at_peak, share.blocks_at_peak, lines[1:]
        found.append(holders.Holder(owner, tag or None, file, line, function, size, count, callers))
    names = list(moments[-1].by_framework)
    rows = ([moment.by_framework.get(name, 0) for name in names] for moment in moments)
    return Timeline(
        seconds=[moment.seconds for moment in moments],
        live=[moment.live for moment in moments],
        held=[moment.held for moment in moments],
        device=[],
        by_framework=_series(names, rows),
        by_kind={},
    ), holders.merged(found)
