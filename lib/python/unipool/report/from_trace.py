"""`unipool report`: the report of a stored trace."""

import os

from .._format import format_bytes, format_line
from ..profiler import replay, timeline, trace
from . import page, request
from .findings import DEPTHS, Failure, Findings
from .summary import summarize


def _last_failure(source: replay.Source) -> Failure | None:
    count, last = 0, None
    for event in source.events():
        if event[1] == trace.FAILURE:
            count, last = count + 1, event
    if not last:
        return None
    _, _, size, origin, *_ = last
    line = f" from {format_line(*origin.lines[0])}" if origin.lines else ""
    message = f"{origin.owner} asked for {format_bytes(size)}{line}."
    return Failure(size, message, count)


def main(path: str, output: str, device: int | None) -> None:
    request.check(output)
    source = replay.Source(path, device)
    failure = _last_failure(source)
    findings = Findings(
        title=f"{os.path.basename(path)}, {source.name}",
        timeline=timeline.timeline_of(path, source.device),
        holders={"line": timeline.peak_of(path, source.device, depth=DEPTHS["line"])},
        failure=failure,
    )
    print(summarize(findings, request.write(output, page.render(findings))), end="")
    source.mention_others()
