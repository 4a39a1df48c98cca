"""`unipool export`: a trace as pprof's profile.proto, with tags above lines above frameworks.

The few fields are encoded here, since a protobuf package would clash with the frameworks' own.
"""

import gzip
import itertools
from collections import defaultdict
from pathlib import Path

from .._format import format_bytes
from . import replay, trace

_VALUES = (
    ("peak_space", "bytes", "at_peak"),
    ("inuse_space", "bytes", "at_end"),
    ("alloc_space", "bytes", "allocated"),
    ("alloc_objects", "count", "allocations"),
)
# The fields of a Profile.
_SAMPLE_TYPE, _SAMPLE, _LOCATION, _FUNCTION, _STRING, _DEFAULT_SAMPLE_TYPE = 1, 2, 4, 5, 6, 14


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, *values: int | bytes) -> bytes:
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for value in values
    )


def _message(*values: int | bytes) -> bytes:
    """With its fields numbered from 1."""
    return b"".join(itertools.starmap(_field, enumerate(values, 1)))


def encode(shares: dict[trace.Origin, replay.Share]) -> bytes:
    strings: dict[str, int] = defaultdict(itertools.count(1).__next__, {"": 0})
    functions: dict[tuple[str, str], int] = defaultdict(itertools.count(1).__next__)
    locations: dict[trace.Line, int] = defaultdict(itertools.count(1).__next__)
    parts = [_field(_SAMPLE_TYPE, _message(strings[a], strings[b])) for a, b, _ in _VALUES]
    for (owner, tag, lines), share in shares.items():
        tags = [("", 0, f"[{name}]") for name in reversed(tag.split("/")) if tag]
        stack = [locations[line] for line in [("", 0, owner), *lines, *tags]]
        values = [getattr(share, name) for _, _, name in _VALUES]
        labels = [
            _message(strings[key], strings[text])
            for key, text in (("framework", owner), ("tag", tag))
            if text
        ]
        parts.append(_field(_SAMPLE, _field(1, *stack) + _field(2, *values) + _field(3, *labels)))
    for (file, line, function), number in locations.items():
        place = _message(functions[file, function], line)
        parts.append(_field(_LOCATION, _field(1, number) + _field(4, place)))
    for (file, function), number in functions.items():
        # With no system name, pprof does not take <module> for a C++ template and strip it.
        parts.append(_field(_FUNCTION, _message(number, strings[function], 0, strings[file])))
    parts.append(_field(_DEFAULT_SAMPLE_TYPE, strings[_VALUES[0][0]]))
    return b"".join(parts) + _field(_STRING, *(text.encode() for text in strings))


def main(path: str, output: str, device: int | None) -> None:
    replay.check_output(path, output)
    source = replay.Source(path, device)
    shares = replay.shares(source.events())
    Path(output).write_bytes(gzip.compress(encode(shares), mtime=0))
    print(f"{source.name}: peak {format_bytes(sum(share.at_peak for share in shares.values()))}")
    source.mention_others()
    print(f"Wrote {output}")
