"""Recorded jobs: the allocations that the models in workloads/models.py made in some steps.

A recording is NAME.txt or NAME.txt.xz, with a line for each event: `+ BYTES` allocates the next
block, counting from 0, `- BLOCK` frees one, and `.` ends a step.
"""

import lzma
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("recordings")


@dataclass(frozen=True)
class Recording:
    events: list[tuple[str, int]]
    peak: int  # the most bytes that are live


def find(folders: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in folders:
        paths = sorted([*folder.glob("*.txt"), *folder.glob("*.txt.xz")])
        if not paths:
            raise ValueError(f"{folder} has no recordings (*.txt or *.txt.xz)")
        for path in paths:
            name = path.name.removesuffix(".xz").removesuffix(".txt").lower()
            if found.setdefault(name, path) != path:
                raise ValueError(f"{found[name]} and {path} have the same name")
    return found


def read(path: Path) -> Recording:
    data = path.read_bytes()
    try:
        lines = (lzma.decompress(data) if path.suffix == ".xz" else data).decode().splitlines()
    except (lzma.LZMAError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    events: list[tuple[str, int]] = []
    sizes: dict[int, int] = {}
    blocks = live = peak = 0
    for place, line in enumerate(lines, 1):
        kind, digits = line[:1], line[1:].strip()
        number = int(digits) if digits.isdecimal() else -1
        if kind == "+" and number >= 0:
            sizes[blocks] = number
            blocks, live = blocks + 1, live + number
            peak = max(peak, live)
        elif kind == "-" and number in sizes:
            live -= sizes.pop(number)
        elif kind != ".":
            raise ValueError(f"{path}:{place} is not `+ BYTES`, `- LIVE_BLOCK` or `.`")
        events.append((kind, number))
    if not peak or (".", -1) not in events:
        raise ValueError(f"{path} has no whole step that allocates")
    return Recording(events, peak)
