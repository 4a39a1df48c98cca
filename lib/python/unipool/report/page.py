"""A report as one HTML page. The figures and names go in as JSON, which page.js draws."""

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .. import _report_files
from .._format import format_bytes, printable, unit_for
from ..profiler.holders import Holder, Holders
from .advice import advise
from .findings import DEPTHS, Findings, lines_of, unnamed

_MOST_ROWS = 100
_NARROWEST_FLAME = 1 / 500  # of the peak, which is about two pixels

# A holder's place in the flame graph, from the bottom up.
_STACKS: dict[str, Callable[[Holder], list[str]]] = {
    "kind": lambda holder: [holder.kind] if holder.kind else [],
    "module": lambda holder: re.split(r"\.(?!\*)", holder.module) if holder.module else [],
    "line": lambda holder: lines_of(holder)[::-1],
}


def _flame(holders: Holders, by: str) -> dict[str, object]:
    sizes = Counter[tuple[str, ...]]()
    for holder in holders:
        tags = holder.tag.split("/") if holder.tag and by == "line" else []
        stack = ("all", holder.framework, *tags, *_STACKS[by](holder))
        for depth in range(1, len(stack) + 1):
            sizes[stack[:depth]] += holder.size
    shown = [stack for stack, size in sizes.items() if size >= sizes[("all",)] * _NARROWEST_FLAME]
    ids = {stack: str(number) for number, stack in enumerate(shown)}
    return {
        "ids": list(ids.values()),
        "parents": [ids.get(stack[:-1], "") for stack in shown],
        "names": [printable(stack[-1]) for stack in shown],
        "sizes": [sizes[stack] for stack in shown],
        "depth": max(map(len, shown), default=0),
    }


def _rows(findings: Findings, by: str) -> list[tuple[str, int]]:
    named = findings.largest(by)
    if not named:
        sizes = Counter[str]()
        for holder in findings.holders[by]:
            sizes[holder.tag or unnamed(holder, by)] += holder.size
        named = sizes.most_common()
    if rest := named[_MOST_ROWS:]:
        named[_MOST_ROWS:] = [(f"the other {len(rest)}", sum(size for _, size in rest))]
    return [(printable(name), size) for name, size in named]


def _tiles(findings: Findings) -> list[tuple[str, str]]:
    timeline = findings.timeline
    sizes = {
        "live at the peak": findings.peak,
        "held at most": max(timeline.held),
        "used on the device at most": max(timeline.device, default=0),
        "capacity": findings.capacity,
    }
    return [(format_bytes(size), name) for name, size in sizes.items() if size]


def _data(findings: Findings) -> dict[str, object]:
    timeline, failure = findings.timeline, findings.failure
    stacks = {"kind": timeline.by_kind, "framework": timeline.by_framework}
    return {
        "title": printable(findings.title),
        "remarks": printable(findings.remarks),
        "tiles": _tiles(findings),
        "unit": unit_for(max(findings.peak, *timeline.held)),
        "seconds": [round(seconds, 6) for seconds in timeline.seconds],
        "live": timeline.live,
        "held": timeline.held if any(timeline.held) else [],
        "device": timeline.device,
        "stacks": {
            by: [(printable(name), sizes) for name, sizes in layers.items() if any(sizes)]
            for by, layers in stacks.items()
            if layers or by == "framework"
        },
        "peak": {
            by: {"rows": _rows(findings, by), "flame": _flame(findings.holders[by], by)}
            for by in sorted(DEPTHS, key=lambda by: by != "module")
            if by == "line" or findings.largest(by)
        },
        "failure": failure and {"count": failure.count, "message": printable(failure.message)},
        "advice": [printable(advice) for advice in advise(findings)],
    }


def render(findings: Findings) -> str:
    """All but the page's first line."""
    here = Path(__file__).parent
    parts = {
        # With no "<", no name can end the element that it is in.
        "DATA": json.dumps(_data(findings), separators=(",", ":")).replace("<", r"\u003c"),
        "PLOTLY": Path(_report_files.plotly_script()).read_text("utf-8"),
        "SCRIPT": (here / "page.js").read_text("utf-8"),
    }
    template = (here / "page.html").read_text("utf-8")
    return re.sub(r"@([A-Z]+)@", lambda found: parts[found[1]], template)
