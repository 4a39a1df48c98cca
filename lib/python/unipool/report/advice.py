"""Advice that follows from a report's figures, the most weighty first."""

import bisect
import itertools
from collections.abc import Iterator

from .._format import format_bytes
from .findings import Findings

# A kind's share of the peak from which it is worth a remedy, its verb, and that remedy.
_KINDS = {
    "activations": (0.3, "are", "try gradient checkpointing, or smaller batches"),
    "optimizer state": (0.3, "is", "try an 8-bit optimizer, LoRA, or sharding with FSDP"),
    "gradients": (0.3, "are", "try freezing layers, LoRA, or sharding with FSDP"),
    "parameters": (0.5, "are", "try a narrower type, quantizing, or sharding with FSDP"),
    "temporaries": (0.3, "are", "try the largest operation in chunks, or torch.compile"),
    "graphs": (0.2, "are", "capture fewer shapes, or let the graphs share a pool"),
}
_NOTABLE_SHARE = 0.1
_LEAST_GAPS = 256 << 20  # a few granules, which any pool has
_LEAST_OUTSIDE = 2 << 30  # more than a context and its libraries
_PERIODS = 6

Weighed = Iterator[tuple[float, str]]


def _kinds(findings: Findings) -> Weighed:
    sizes = findings.largest("kind")
    total = sum(size for _, size in sizes)
    for kind, size in sizes:
        if kind in _KINDS and size >= _KINDS[kind][0] * total:
            _, verb, remedy = _KINDS[kind]
            said = f"{kind.capitalize()} {verb} {size / total:.0%} of the peak"
            yield size, f"{said}. To need less, {remedy}."


def _gaps(findings: Findings) -> Weighed:
    lost = findings.timeline.held[findings.at_peak] - findings.peak
    if lost >= max(_LEAST_GAPS, _NOTABLE_SHARE * findings.peak):
        remedy = "try pool=mapped, or allocate" if findings.may_map else "allocate"
        said = f"{format_bytes(lost)} was idle at the peak, in gaps or cached for other streams"
        yield lost, f"{said}: {remedy} long-lived arrays first."


def _growth(findings: Findings) -> Weighed:
    """The first period is left out, since a job loads its model there."""
    seconds, live = findings.timeline.seconds, findings.timeline.live
    start = next((at for at, size in zip(seconds, live, strict=True) if size), seconds[-1])
    period = (seconds[-1] - start) / _PERIODS
    edges = [bisect.bisect(seconds, start + period * number) for number in range(1, _PERIODS + 1)]
    highs = [max(live[first:end], default=0) for first, end in itertools.pairwise(edges)]
    grown = highs[-1] - highs[0]
    steady = all(b - a > grown / (4 * _PERIODS) for a, b in itertools.pairwise(highs))
    if highs[0] and steady and grown >= _NOTABLE_SHARE * findings.peak:
        said = f"Live memory rose steadily, from {format_bytes(highs[0])}"
        remedy = "if the steps are alike, look for a leak among the peak's lines"
        yield grown, f"{said} to {format_bytes(highs[-1])}: {remedy}."


def _device(findings: Findings) -> Weighed:
    timeline, at = findings.timeline, findings.at_peak
    outside = timeline.device[at] - timeline.held[at] if timeline.device else 0
    if outside - findings.beyond_limit >= max(_LEAST_OUTSIDE, _NOTABLE_SHARE * findings.capacity):
        said = f"{format_bytes(outside)} of the device was in use outside the pool at the peak"
        yield outside, f"{said}: look for other processes with nvidia-smi or `unipool top`."
    elif (
        not (findings.failure or findings.ending)
        and findings.peak <= (held := max(timeline.held))  # or some of it was spilled
        and 2 * held < findings.capacity
    ):
        share = f"{held / findings.capacity:.0%} of {format_bytes(findings.capacity)}"
        yield 0, f"The pool held at most {share}, so a larger job would fit."


def advise(findings: Findings) -> list[str]:
    found = [each for rule in (_kinds, _gaps, _growth, _device) for each in rule(findings)]
    advice = [text for _, text in sorted(found, reverse=True)]
    if findings.failure and 0 < findings.capacity < findings.failure.size:
        size = format_bytes(findings.failure.size)
        advice.insert(0, f"The request for {size} could never fit: check its shape, or split it.")
    return advice or ["Nothing stands out in these figures."]
