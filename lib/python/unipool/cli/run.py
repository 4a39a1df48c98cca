"""`unipool run`: becomes the command, with variables that install the pool in every Python."""

import argparse
import os
import shutil
import signal
import sys

from .. import _core, _options

USAGE = "unipool run [--OPTION VALUE ...] (command | script.py | -m module) [arguments ...]"

_SWITCH_WORDS = (*_core.ON_WORDS, *_core.OFF_WORDS)
_PATHS = ("trace", "report", "build_dir")
_HELP = {
    "limit": "the most that the pool may hand out, as in 20G or 80%%",
    "sites": "record the line of each allocation",
    "trace": "record every allocation in this file, for `unipool plot` and `unipool report`",
    "report": "explain the job's memory at exit, in a page; default: memory.html",
}
# As in a shell.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _needs_no_value(option: str) -> bool:
    return option == "report" or _options.is_switch(option)


def _is_value(option: str, word: str) -> bool:
    """Whether `word` belongs to the flag before it, rather than to the command."""
    if option == "report":
        return word.lower().endswith(".html") or word.lower() in _SWITCH_WORDS
    return (
        word.lower() in (*_SWITCH_WORDS, "auto") if _options.is_switch(option) else word[:2] != "--"
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    parser.epilog = "Each flag sets the variable of the same name, such as UNIPOOL_LIMIT."
    for option in _options.names():
        value = "PATH" if option in _PATHS else "on|off" if _options.is_switch(option) else "VALUE"
        optional = {"nargs": "?", "const": "on"} if _needs_no_value(option) else {}
        parser.add_argument(_flag(option), metavar=value, help=_HELP.get(option), **optional)  # type: ignore[arg-type]


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our flags, each joined to its value, and the command. Flags with one dash are Python's."""
    options = {_flag(option): option for option in _options.names()}
    flags, rest = [], list(words)
    while rest and (rest[0].startswith("--") or rest[0] == "-h"):
        if (word := rest.pop(0)) == "--":
            break
        if word in ("--help", "-h"):
            return [word], []
        typed, has_value, value = word.partition("=")
        if (flag := typed.replace("_", "-")) not in options:
            import difflib

            near = difflib.get_close_matches(flag[2:], [each[2:] for each in options], 1)
            hint = f"did you mean --{near[0]}?" if near else "see `unipool run --help`"
            raise ValueError(f"run has no flag {typed!r}; {hint}")
        if not has_value and rest and _is_value(options[flag], rest[0]):
            has_value, value = "=", rest.pop(0)
        if not has_value and not _needs_no_value(options[flag]):
            raise ValueError(f"{flag} needs a value")
        flags.append(flag + has_value + value)
    return flags, rest


def _is_for_python(word: str) -> bool:
    """A script needs no suffix, so any file that is not plainly a program counts as one."""
    if word.startswith("-") or os.path.exists(os.path.join(word, "__main__.py")):
        return True
    if not os.path.isfile(word):
        return os.path.exists(word) and not os.path.isdir(word)  # a pipe
    if word.endswith((".py", ".pyz", ".sh")):
        return not word.endswith(".sh")
    with open(word, "rb") as file:
        first = file.readline(256)
    if first.startswith(b"#!") and b"python" in first:
        return not os.access(word, os.X_OK)
    return not first.startswith((b"#!", b"\x7fELF"))


def _find(word: str) -> str | None:
    return os.path.abspath(word) if os.path.isfile(word) else shutil.which(word)


def _export(values: dict[str, str]) -> None:
    """Children inherit only variables. The core reads them once, so they are set first."""
    os.environ.update({f"UNIPOOL_{option.upper()}": value for option, value in values.items()})
    for option in ("trace", "build_dir"):
        # Absolute, so that a child in another folder writes to the same place.
        if path := _options.get(option):
            os.environ[f"UNIPOOL_{option.upper()}"] = os.path.abspath(os.path.expanduser(path))
    _options.apply({"trace": os.environ.get("UNIPOOL_TRACE")})
    if report := _options.get("report"):
        os.environ["UNIPOOL_REPORT"] = report
    startup = os.path.join(_core.PACKAGE, "cli", "startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [startup, os.environ.get("PYTHONPATH")])
    )


def main(arguments: argparse.Namespace, command: list[str]) -> int:
    """Returns only if the command cannot be started."""
    if command in ([], ["-m"]):
        raise ValueError(f"name a script, a command, or a module with -m: {USAGE}")
    if _is_for_python(command[0]):
        command = [sys.executable, *command]
    if not (program := _find(command[0])):
        hint = "; the name of a report ends in .html" if arguments.report == "on" else ""
        hint = hint if command[1:] and _find(command[1]) else ""
        print(f"unipool: there is no command or script {command[0]!r}{hint}", file=sys.stderr)
        return _NOT_FOUND
    given = {option: getattr(arguments, option) for option in _options.names()}
    _export({option: value for option, value in given.items() if value is not None})
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # A Python finds its environment from its first word.
        os.execv(program, [program, *command[1:]])
    except OSError as error:
        print(f"unipool: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN
