"""Options as Python values. The table itself is in the C core."""

import ctypes
import os
from collections.abc import Mapping

from . import _prompt
from ._core import OFF_WORDS, check, library
from ._imports import MODULES
from .intercept import routing

library.unipool_adapter_option_name.restype = ctypes.c_char_p
library.unipool_adapter_option_is_on.restype = ctypes.c_bool
library.unipool_adapter_option_is_switch.restype = ctypes.c_bool


def names() -> list[str]:
    found: list[str] = []
    while name := library.unipool_adapter_option_name(len(found)):
        found.append(name.decode())
    return found


def get(name: str) -> str:
    value = ctypes.create_string_buffer(4096)
    check(library.unipool_get_option(name.encode(), value, ctypes.c_size_t(len(value))))
    return os.fsdecode(value.value)


def is_on(name: str) -> bool:
    return bool(library.unipool_adapter_option_is_on(name.encode()))


def is_switch(name: str) -> bool:
    return bool(library.unipool_adapter_option_is_switch(names().index(name)))


def excluded() -> set[str]:
    words = set(get("exclude").lower().replace(",", " ").split())
    return set() if words.issubset(OFF_WORDS) else words


def _set(name: str, value: object) -> None:
    if isinstance(value, list | tuple | set):
        value = ",".join(map(str, value))
    elif isinstance(value, float):
        value = f"{value:f}"
    elif value is False:
        value = "" if name in ("trace", "report", "build_dir") else "off"
    text = os.fsencode(value if isinstance(value, os.PathLike) else str(value))
    text = os.path.expanduser(text)
    if b"\0" in text:
        raise ValueError(f"option {name} cannot contain a NUL character")
    check(library.unipool_set_option(name.encode(), text))


def apply(options: Mapping[str, object]) -> None:
    """Sets all of `options` or none, and checks the variables too."""
    before: dict[str, str] = {}

    def change(name: str, value: object) -> None:
        if value is not None:
            try:
                previous = get(name)
            except ValueError:
                previous = ""
            _set(name, value)
            before.setdefault(name, previous)

    try:
        for name, value in options.items():
            if name != "trace":
                change(name, value)
        for name in names():
            get(name)  # raises for a bad variable
        if unknown := excluded() - {*MODULES, *routing.LIBRARIES}:
            raise ValueError(
                f"UNIPOOL_EXCLUDE (option exclude) names {', '.join(sorted(unknown))}; "
                f"the frameworks are {', '.join(MODULES)}, "
                f"and the libraries {' and '.join(routing.LIBRARIES)}"
            )
        if get("cpu_tensors") == "managed" and get("pool") != "managed":
            raise ValueError("UNIPOOL_CPU_TENSORS=managed (option cpu_tensors) needs pool=managed")
        if get("cpu_tensors") == "pinned" and not is_on("pinned"):
            raise ValueError("UNIPOOL_CPU_TENSORS=pinned (option cpu_tensors) needs pinned=on")
        if report := get("report"):
            from . import _report_files

            change("report", _report_files.prepare(report))
        routing.load_named(get("route"))
        # Last, because opening the trace replaces an older one.
        change("trace", options.get("trace"))
        check(library.unipool_adapter_load_options())
    except Exception:
        for name, previous in before.items():
            _set(name, previous)
        raise
    if get("neighbours").lower() == "auto":
        _prompt.watch()
