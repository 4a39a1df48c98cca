"""`unipool plot`: live bytes by framework, tag or line, under the pool's reserved bytes."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from matplotlib.figure import Figure
from tqdm import tqdm

from .._format import format_bytes, format_line, printable, unit_for
from . import replay, trace

COLUMNS = 2000  # enough to draw, however long the trace
MOST_FAILURES_DRAWN = 500
MOST_LAYERS = 10  # matplotlib has that many colours
LONGEST_LABEL = 48  # in the legend, which takes its room from the picture

Label = Callable[[trace.Origin], str]


@dataclass
class Moment:
    seconds: float
    total: int
    held: dict[str, int]
    reserved: int


@dataclass
class Timeline:
    """Each slice of time keeps its fullest moment and its last, so that no peak is lost."""

    source: replay.Source
    moments: list[Moment] = field(default_factory=list)
    failures: list[tuple[float, int, trace.Origin]] = field(default_factory=list)
    failure_count: int = 0
    reserved_peak: int = 0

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

    def add(self, events: Iterable[trace.Event], label: Label) -> None:
        held: dict[str, int] = {}
        fullest = Moment(0, -1, {}, 0)
        unrouted, start, width = "", None, 1e-6
        total = reserved = outside = 0
        now = slice_end = 0.0
        for seconds, kind, size, origin, _, _, _, sampled in events:
            owner = label(origin)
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

            if kind == trace.ALLOCATE:
                held[owner] = held.get(owner, 0) + size
                total += size
            elif kind == trace.FREE:
                if size := min(size, held.get(owner, 0)):  # a log can start after an allocation
                    held[owner] -= size
                    total -= size
            elif kind == trace.SAMPLE:
                if left := held.pop(unrouted, 0) - outside:  # other origins may have its label
                    held[unrouted] = left
                held[owner] = held.get(owner, 0) + size
                total += size - outside
                unrouted, outside, reserved = owner, size, sampled
                self.reserved_peak = max(self.reserved_peak, reserved)
            else:
                self.failure_count += 1
                if len(self.failures) < MOST_FAILURES_DRAWN:
                    self.failures.append((now, size, origin))
            if total > fullest.total:
                fullest = Moment(now, total, held.copy(), reserved)
        if start is not None:
            self.moments += [fullest, Moment(now, total, held, reserved)]


_LABELS: dict[str, Label] = {
    "framework": lambda origin: origin.owner,
    "tag": lambda origin: origin.tag or f"no tag ({origin.owner})",
    "line": lambda origin: (
        f"{format_line(*origin.lines[0]) if origin.lines else 'no line'} ({origin.owner})"
    ),
}


def _layers(events: Iterable[trace.Event], label: Label) -> Label:
    """Keeps the labels that held most at the peak, since there may be thousands."""
    at_peak, ever = Counter[str](), Counter[str]()
    for origin, share in replay.shares(events).items():
        at_peak[label(origin)] += share.at_peak
        ever[label(origin)] += share.allocated
    ranked = sorted(ever, key=lambda name: (-at_peak[name], -ever[name]))
    if len(ranked) <= MOST_LAYERS:
        return label
    kept = set(ranked[: MOST_LAYERS - 1])
    rest = f"the other {len(ranked) - len(kept)}"
    return lambda origin: name if (name := label(origin)) in kept else rest


def read(path: str, device: int | None, by: str = "framework") -> Timeline:
    def events() -> Iterator[trace.Event]:
        size = os.path.getsize(path)
        with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            yield from source.events(lambda done: bar.update(done - bar.n))

    source = replay.Source(path, device)
    label = _LABELS[by] if by == "framework" else _layers(events(), _LABELS[by])
    timeline = Timeline(source)
    timeline.add(events(), functools.cache(label))
    return timeline


def _legend(name: str) -> str:
    """The space keeps matplotlib from hiding a name that begins with an underscore."""
    name = printable(name)
    return f" {name}" if len(name) <= LONGEST_LABEL else f" \u2026{name[-LONGEST_LABEL:]}"


def draw(timeline: Timeline, output: str) -> None:
    moments, peak = timeline.moments, timeline.peak()
    unit_name, unit = unit_for(max(peak.total, timeline.reserved_peak))
    times = [moment.seconds for moment in moments]
    owners = list({name: None for moment in moments for name, size in moment.held.items() if size})

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    if owners:
        layers = [[moment.held.get(name, 0) / unit for moment in moments] for name in owners]
        axes.stackplot(times, layers, labels=map(_legend, owners), step="post", linewidth=0)
    if timeline.reserved_peak:
        # Samples lag the rows by a few milliseconds.
        line = [max(moment.reserved, moment.total) / unit for moment in moments]
        axes.step(times, line, where="post", color="black", linewidth=1.2, label=" pool reserved")
    if timeline.failures:
        at = [seconds for seconds, _, _ in timeline.failures]
        height = axes.get_xaxis_transform()
        axes.vlines(
            at, 0, 1, transform=height, colors="black", linestyles="dashed", label=" out of memory"
        )
    axes.set(xlabel="seconds", ylabel=unit_name, ylim=(0, None))
    axes.set_title(f"{timeline.source.name}: peak {format_bytes(peak.total)}", loc="left")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.savefig(output, dpi=110)


def main(path: str, output: str, device: int | None, by: str) -> None:
    replay.check_output(path, output)
    timeline = read(path, device, by)
    peak = timeline.peak()
    print(f"{timeline.source.name}: peak {format_bytes(peak.total)} at {peak.seconds:.3f} s")
    held = {printable(name): size for name, size in peak.held.items() if size}
    width = max([20, *map(len, held)])
    for name, size in sorted(held.items(), key=lambda item: -item[1]):
        print(f"  {name:<{width}}{format_bytes(size):>12}")
    if by == "line" and all(name.startswith("no line (") for name in held):
        print("To record lines, use: unipool run --sites --trace FILE")
    if timeline.reserved_peak:
        print(f"The pool reserved at most {format_bytes(timeline.reserved_peak)}.")
    if timeline.failures:
        seconds, size, origin = timeline.failures[0]
        line = f" from {printable(format_line(*origin.lines[0]))}" if origin.lines else ""
        print(
            f"Failed requests: {timeline.failure_count}. "
            f"The first: {format_bytes(size)} for {origin.owner}{line}, at {seconds:.3f} s."
        )
    timeline.source.mention_others()
    draw(timeline, output)
    print(f"Wrote {output}")
