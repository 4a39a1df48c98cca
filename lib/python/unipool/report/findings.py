"""What a report is made from, whether it was read in the job or from a trace."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from .._format import format_bytes, format_line
from ..profiler.holders import Holder, Holders
from ..profiler.timeline import Timeline

# Each way to group the peak, with the depth of lines that it needs.
DEPTHS = {"kind": 0, "module": 0, "line": 16}


@dataclass(frozen=True)
class Failure:
    """The last request that ran out of memory."""

    size: int
    message: str
    count: int


@dataclass(frozen=True, kw_only=True)
class Findings:
    title: str
    timeline: Timeline
    holders: dict[str, Holders]
    """The peak, grouped by line, and in the other ways of DEPTHS that are known."""
    failure: Failure | None
    ending: str = ""
    capacity: int = 0
    """The bytes of the device, or the limit if that is less. 0 if unknown."""
    beyond_limit: int = 0
    """The rest of the device, which others may use at no cost to the job."""
    may_map: bool = True
    """Whether `pool=mapped` could be a change."""

    @property
    def peak(self) -> int:
        return max(self.timeline.live)

    @property
    def at_peak(self) -> int:
        return self.timeline.live.index(self.peak)

    @property
    def remarks(self) -> str:
        # The timeline covers the whole job, but the holders forget their peak at a reset.
        size = sum(holder.size for holder in self.holders["line"])
        since = f"the holders are those of the peak since reset_peaks(), {format_bytes(size)}"
        return "; ".join(filter(None, [self.ending, since if size < self.peak else ""]))

    def largest(self, by: str) -> list[tuple[str, int]]:
        """Names and bytes at the peak. Empty if the job has recorded no such names."""
        if by == "framework":
            sizes = {name: each[self.at_peak] for name, each in self.timeline.by_framework.items()}
            return (+Counter(sizes)).most_common()
        name_of = _NAMES[by]
        if not any(map(name_of, self.holders.get(by, ()))):
            return []
        found = Counter[str]()
        for holder in self.holders[by]:
            found[name_of(holder) or unnamed(holder, by)] += holder.size
        return found.most_common()


def lines_of(holder: Holder) -> list[str]:
    """From the one that allocated, outwards. A package's file is named as it is imported."""
    return [format_line(*line).rpartition("/site-packages/")[2] for line in holder._lines()]


def unnamed(holder: Holder, by: str) -> str:
    return f"no {by} ({holder.framework})"


_NAMES: dict[str, Callable[[Holder], str | None]] = {
    "kind": lambda holder: holder.kind,
    "module": lambda holder: holder.module,
    "line": lambda holder: next(iter(lines_of(holder)), None),
}
