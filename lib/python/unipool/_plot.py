"""`unipool plot`: live bytes by framework, under the pool's reserved bytes."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from matplotlib.figure import Figure
from tqdm import tqdm

from . import _trace
from ._stats import format_bytes, unit_for

COLUMNS = 2000  # enough to draw, however long the trace
MOST_FAILURES_DRAWN = 500


@dataclass
class Moment:
    seconds: float
    total: int
    held: dict[str, int]
    reserved: int


@dataclass
class Timeline:
    """Each slice of time keeps its fullest moment and its last, so that no peak is lost."""

    device: int | None
    moments: list[Moment] = field(default_factory=list)
    failures: list[tuple[float, int, str]] = field(default_factory=list)
    failure_count: int = 0
    reserved_peak: int = 0
    other_devices: set[int] = field(default_factory=set)

    def peak(self) -> Moment:
        return max(self.moments, key=lambda moment: moment.total)

    def _thin(self, width: float) -> None:
        slices: dict[int, list[Moment]] = {}
        for moment in self.moments:
            slices.setdefault(int(moment.seconds / width), []).append(moment)
        self.moments = [
            kept
            for group in slices.values()
            for kept in (max(group, key=lambda m: m.total), group[-1])
        ]

    def add(self, events: Iterable[_trace.Event]) -> None:
        held: dict[str, int] = {}
        fullest = Moment(0, -1, {}, 0)
        outsider, start, width = "", None, 1e-6
        total = reserved = 0
        now = slice_end = 0.0
        for seconds, kind, size, owner, device, _, _, sampled in events:
            if device != self.device:
                if self.device is not None:
                    self.other_devices.add(device)
                    continue
                self.device = device
            if start is None:
                start = seconds
            elif seconds - start > slice_end:
                self.moments += [fullest, Moment(now, total, held.copy(), reserved)]
                fullest = Moment(0, -1, {}, 0)
                while len(self.moments) > 4 * COLUMNS:
                    width = max(2 * width, now / COLUMNS)
                    self._thin(width)
                slice_end = seconds - start + width
            now = seconds - start

            if kind == _trace.ALLOCATE:
                held[owner] = held.get(owner, 0) + size
                total += size
            elif kind == _trace.FREE:
                if size := min(size, held.get(owner, 0)):  # a log can start after an allocation
                    held[owner] -= size
                    total -= size
            elif kind == _trace.SAMPLE:
                total += size - held.pop(outsider, 0)
                outsider, reserved, held[owner] = owner, sampled, size
                self.reserved_peak = max(self.reserved_peak, reserved)
            else:
                self.failure_count += 1
                if len(self.failures) < MOST_FAILURES_DRAWN:
                    self.failures.append((now, size, owner))
            if total > fullest.total:
                fullest = Moment(now, total, held.copy(), reserved)
        if start is not None:
            self.moments += [fullest, Moment(now, total, held, reserved)]


def read(path: str, device: int | None) -> Timeline:
    timeline = Timeline(device)
    with tqdm(
        total=os.path.getsize(path), unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        timeline.add(_trace.read(path, lambda done: bar.update(done - bar.n)))
    if timeline.moments:
        return timeline
    stem, extension = os.path.splitext(path)
    hint = ""
    if timeline.other_devices:
        hint = (
            f" for GPU {device}; it has GPU {', '.join(map(str, sorted(timeline.other_devices)))}"
        )
    elif siblings := sorted(glob.glob(f"{glob.escape(stem)}.[0-9]*{glob.escape(extension)}")):
        hint = f"; other processes wrote {', '.join(siblings)}"
    raise ValueError(f"{path} has no rows{hint}")


def _plain(name: str) -> str:
    return name.replace("$", r"\$")  # or matplotlib would read it as a formula


def draw(timeline: Timeline, output: str) -> None:
    moments, peak = timeline.moments, timeline.peak()
    unit_name, unit = unit_for(max(peak.total, timeline.reserved_peak))
    times = [moment.seconds for moment in moments]
    owners = list({name: None for moment in moments for name, size in moment.held.items() if size})

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    if owners:
        layers = [[moment.held.get(name, 0) / unit for moment in moments] for name in owners]
        axes.stackplot(times, layers, labels=map(_plain, owners), step="post", linewidth=0)
    if timeline.reserved_peak:
        # Samples lag the rows by a few milliseconds.
        line = [max(moment.reserved, moment.total) / unit for moment in moments]
        axes.step(times, line, where="post", color="black", linewidth=1.2, label="pool reserved")
    if timeline.failures:
        at = [seconds for seconds, _, _ in timeline.failures]
        axes.vlines(
            at,
            0,
            1,
            transform=axes.get_xaxis_transform(),
            colors="black",
            linestyles="dashed",
            label="out of memory",
        )
    axes.set(xlabel="seconds", ylabel=unit_name, ylim=(0, None))
    axes.set_title(f"GPU {timeline.device}: peak {format_bytes(peak.total)}", loc="left")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(output, dpi=110)


def main(path: str, output: str, device: int | None) -> int:
    if os.path.exists(output) and os.path.samefile(path, output):
        raise ValueError(f"the picture would replace the trace {path}")
    timeline = read(path, device)
    peak = timeline.peak()
    print(f"GPU {timeline.device}: peak {format_bytes(peak.total)} at {peak.seconds:.3f} s")
    for name, size in sorted(peak.held.items(), key=lambda item: -item[1]):
        if size:
            print(f"  {name:<20}{format_bytes(size):>12}")
    if timeline.reserved_peak:
        print(f"The pool reserved at most {format_bytes(timeline.reserved_peak)}.")
    if timeline.failures:
        seconds, size, owner = timeline.failures[0]
        print(
            f"Failed requests: {timeline.failure_count}. "
            f"The first: {format_bytes(size)} for {owner}, at {seconds:.3f} s."
        )
    for other in sorted(timeline.other_devices):
        print(f"The trace also has GPU {other}: add --device {other}.")
    draw(timeline, output)
    print(f"Wrote {output}")
    return 0
