"""Has the out-of-memory message say when a shell's last exception is what keeps memory alive."""

import contextlib
import functools
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import _core, _shortage
from ._format import format_bytes

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's, for device and managed memory
_NOTABLE_PART = 10  # of the live memory


def _frames_of(error: BaseException) -> list[FrameType]:
    """Also of the exceptions that led to it."""
    errors, frames = [error], dict[FrameType, None]()
    for each in errors:
        for cause in (each.__cause__, each.__context__):
            if cause is not None and id(cause) not in map(id, errors):
                errors.append(cause)
        entry = each.__traceback__
        while entry:
            frames[entry.tb_frame] = None
            entry = entry.tb_next
    return list(frames)


def _dying_with(frames: list[FrameType]) -> dict[int, Any]:
    """The objects, by ID, that only `frames` keep alive. Those in a cycle are missed."""
    dying: dict[int, Any] = {id(frame): frame for frame in frames}
    lost = Counter[int]()
    queue: list[object] = list(frames)
    while queue:
        referents = gc.get_referents(queue.pop())
        lost.update(map(id, referents))
        # The last is measured as the others are, to count the references that this function holds.
        distinct = [*{id(each): each for each in referents}.values(), object()]
        del referents
        *counts, ours = [sys.getrefcount(distinct[index]) for index in range(len(distinct))]
        for index, count in enumerate(counts):
            if (key := id(distinct[index])) not in dying and count - ours <= lost[key]:
                dying[key] = distinct[index]
                queue.append(distinct[index])
        del distinct
    return dying


def _arrays(error: BaseException, device: int) -> Iterator[tuple[int, bool]]:
    """Each array's bytes, and whether it has an autograd graph, whose own tensors are hidden."""
    for each in _dying_with(_frames_of(error)).values():
        if hasattr(type(each), "__dlpack_device__"):
            with contextlib.suppress(Exception):  # it may be sparse, deleted or on several devices
                kind, index = each.__dlpack_device__()
                if kind in _CUDA_DEVICE_TYPES and index == device:
                    is_view = getattr(each, "_base", getattr(each, "base", None)) is not None
                    yield 0 if is_view else each.nbytes, bool(getattr(each, "grad_fn", None))


def _note(device: int, size: int) -> str:
    if not isinstance(error := getattr(sys, "last_value", None), BaseException):
        return ""
    arrays = list(_arrays(error, device))
    held, has_graph = sum(size for size, _ in arrays), any(graph for _, graph in arrays)
    notable = min(size, _core.pool_stats(device).allocated // _NOTABLE_PART)
    if held <= notable and not has_graph:
        return ""
    graph = ", and the activations that their autograd graph has saved" if has_graph else ""
    return (
        f"The traceback of the last exception ({type(error).__name__}) keeps {format_bytes(held)} "
        f"of arrays alive{graph}. This error's will take its place: before you try again, "
        "run `1/0` to drop it, and then `gc.collect()`."
    )


def _on_shortage(device: int, size: int) -> None:
    note = _note(device, size).encode(errors="replace")
    _core.library.unipool_adapter_note_shortage(device, note)


@functools.cache
def watch() -> None:
    _shortage.Registration(_on_shortage)
