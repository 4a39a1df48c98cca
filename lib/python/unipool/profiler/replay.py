"""One device's part of a trace, and who held how much of it, for `plot` and `export`."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from . import trace


def _name(device: int | None) -> str:
    return "Host" if device == trace.HOST else f"GPU {device}"


def check_output(path: str, output: str) -> None:
    if os.path.exists(output) and os.path.samefile(path, output):
        raise ValueError(f"the output would replace the trace {path}")


@dataclass
class Source:
    """A trace's events for one device. With no `device`, its first GPU, or else the host."""

    path: str
    device: int | None
    others: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return _name(self.device)

    def events(self, progress: Callable[[int], object] = lambda _: None) -> Iterator[trace.Event]:
        found = False
        for event in trace.read(self.path, progress):
            if self.device is None and event[4] != trace.HOST:
                self.device = event[4]
            if event[4] == self.device:
                found = True
                yield event
            else:
                self.others.add(event[4])
        if self.device is None and self.others:
            self.device = self.others.pop()
            yield from self.events(progress)
        elif not found:
            raise ValueError(f"{self.path} has no rows{self._hint()}")

    def _hint(self) -> str:
        if self.others:
            return f" for {self.name}; it has {', '.join(map(_name, sorted(self.others)))}"
        stem, extension = map(glob.escape, os.path.splitext(self.path))
        siblings = sorted(glob.glob(f"{stem}.[0-9]*{extension}"))
        return f"; other processes wrote {', '.join(siblings)}" if siblings else ""

    def mention_others(self) -> None:
        for other in sorted(self.others):
            if other == trace.HOST:
                print("The trace also has pinned host memory: add --device host.")
            else:
                print(f"The trace also has GPU {other}: add --device {other}.")


@dataclass(slots=True)
class Share:
    at_peak: int = 0
    at_end: int = 0
    allocated: int = 0
    allocations: int = 0
    blocks_at_peak: int = 0
    blocks_at_end: int = 0


def shares(events: Iterable[trace.Event]) -> dict[trace.Origin, Share]:
    found: dict[trace.Origin, Share] = defaultdict(Share)
    since_peak: dict[int, Share] = {}  # only these need a new figure at the next peak
    unrouted = Share()
    total = peak = 0
    for _, kind, size, origin, *_ in events:
        if kind == trace.FAILURE:
            continue
        share = since_peak[id(found[origin])] = found[origin]
        if kind == trace.ALLOCATE:
            share.allocated += size
            share.allocations += 1
            share.blocks_at_end += size > 0
        elif kind == trace.FREE:
            size = -min(size, share.at_end)  # a log can start after an allocation
            share.blocks_at_end -= size < 0 < share.blocks_at_end
        else:
            total -= unrouted.at_end
            unrouted.at_end, since_peak[id(unrouted)] = 0, unrouted
            unrouted = share
        share.at_end += size
        total += size
        if total > peak:
            peak = total
            for changed in since_peak.values():
                changed.at_peak, changed.blocks_at_peak = changed.at_end, changed.blocks_at_end
            since_peak.clear()
    return {origin: share for origin, share in found.items() if share != Share()}
