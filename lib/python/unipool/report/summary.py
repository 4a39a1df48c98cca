"""A report in at most ten lines, for the terminal."""

from .._format import format_bytes, printable
from .advice import advise
from .findings import Findings

_LINES = 10
_MOST_NAMED = {"framework": 4, "kind": 4, "module": 3, "line": 2}


def summarize(findings: Findings, page: str) -> str:
    timeline = findings.timeline
    peak = f"{format_bytes(findings.peak)} live at {timeline.seconds[findings.at_peak]:.2f} s"
    if any(timeline.held):
        peak += f"; the pool held at most {format_bytes(max(timeline.held))}"
    if findings.capacity:
        peak += f" of {format_bytes(findings.capacity)}"
    rows = [("peak", peak)]
    for by, most in _MOST_NAMED.items():
        if named := findings.largest(by)[:most]:
            rows.append((by, ", ".join(f"{name} {format_bytes(size)}" for name, size in named)))
    if failure := findings.failure:
        earlier = f", after {failure.count - 1} more" if failure.count > 1 else ""
        rows.append(("failed", f"a request for {format_bytes(failure.size)}{earlier}"))
    rows += [("advice", advice) for advice in advise(findings)]
    lines = [
        f"unipool: {'; '.join(filter(None, [findings.title, findings.remarks]))}",
        *(f"  {name:<10} {text}" for name, text in [*rows[: _LINES - 2], ("page", page)]),
    ]
    return "".join(f"{printable(line)}\n" for line in lines)
