"""`unipool report`: the report of a stored trace."""

import os
from collections.abc import Iterator

from .. import _report_files
from .._format import format_bytes, format_line
from ..profiler import replay, timeline, trace
from . import page
from .findings import Failure, Findings
from .summary import summarize


def _failure(event: trace.Event, count: int) -> Failure:
    _, _, size, origin, *_ = event
    line = f" from {format_line(*origin.lines[0])}" if origin.lines else ""
    return Failure(size, f"{origin.owner} asked for {format_bytes(size)}{line}.", count)


def main(path: str, output: str, device: int | None) -> None:
    _report_files.check(output)
    source = replay.Source(path, device)
    failure: Failure | None = None

    def events() -> Iterator[trace.Event]:
        """Read once, since the trace may be long, still growing, or a pipe."""
        nonlocal failure
        for event in source.events():
            if event[1] == trace.FAILURE:
                failure = _failure(event, failure.count + 1 if failure else 1)
            yield event

    over_time, at_peak = timeline.of_trace(events())
    findings = Findings(
        title=f"{os.path.basename(path)}, {source.name}",
        timeline=over_time,
        holders={"line": at_peak},
        failure=failure,
    )
    print(summarize(findings, _report_files.write(output, page.render(findings))), end="")
    source.mention_others()
