"""Sizes and tables, for a terminal and for a notebook."""

import contextlib
import html
import os
from collections.abc import Sequence

Row = Sequence[str]


def unit_for(size: float) -> tuple[str, int]:
    """The name and the bytes of the largest unit that `size` fills."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return units[power], 1024**power


def format_bytes(size: float) -> str:
    name, unit = unit_for(size)
    return f"{size / unit:.{2 if unit > 1 else 0}f} {name}"


def printable(text: str) -> str:
    """Escapes newlines and control characters, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_line(file: str, line: int, function: str) -> str:
    with contextlib.suppress(FileNotFoundError):  # the current folder has been deleted
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line} in {function}"


def as_html(head: Row, *body: Row) -> str:
    def row(cells: Row, tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

    rows = row(head, "th") + "".join(row(cells, "td") for cells in body)
    # The classes stop a notebook from rendering text between dollar signs as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'
