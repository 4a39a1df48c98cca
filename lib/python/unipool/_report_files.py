"""The option `report`: what must hold before a job starts, and which file each page goes to."""

import fcntl
import glob
import importlib.util
import os
import time

from . import _core

DEFAULT = "memory.html"

# Every process of a job inherits it, so that a page replaces only those of earlier jobs.
_JOB = "_UNIPOOL_JOB"
_OPENING = "<!DOCTYPE html><!-- unipool report "
# Each launcher's variables for a process's rank, and for the number of ranks, as in choice.c.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


def plotly_script() -> str:
    """Its path. Importing plotly, which imports IPython, would add a second to every job."""
    spec = importlib.util.find_spec("plotly")
    if not (spec and spec.origin):
        raise _core.Error("a report needs plotly; install it with: pip install 'unipool[plot]'")
    return os.path.join(os.path.dirname(spec.origin), "package_data", "plotly.min.js")


def _first_line(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.readline(256)
    except FileNotFoundError:
        return ""


def _own_first_line() -> str:
    job = os.environ.setdefault(_JOB, f"{os.getpid()}.{time.time_ns()}")
    return f"{_OPENING}{job} -->\n"


def check(path: str) -> None:
    """Raises now what would otherwise cost the page at the end."""
    if not path.lower().endswith(".html"):
        raise ValueError(f"the name of a report ends in .html, unlike {path!r}")
    if not os.access(folder := os.path.dirname(path) or ".", os.W_OK) or os.path.isfile(folder):
        raise ValueError(f"cannot write the report {path}: {folder} is not a writable folder")
    if (line := _first_line(path)) and not line.startswith(_OPENING):
        raise ValueError(f"{path} exists and is not a report")
    plotly_script()


def prepare(path: str) -> str:
    """Checks the option, and gives its absolute path, since the job may change its folder."""
    if path.lower() in _core.ON_WORDS:
        path = DEFAULT
    path = os.path.abspath(os.path.expanduser(path))
    check(path)
    _own_first_line()
    return path


def rank() -> str | None:
    for name, count in _RANKS.items():
        if os.environ.get(count, "1") != "1" and os.environ.get(name, "").isdecimal():
            return os.environ[name]
    return None


def with_part(path: str, part: str) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}.{part}{suffix}"


def is_first_of_a_job_without_pages(path: str) -> bool:
    pages = glob.iglob(glob.escape(os.path.splitext(path)[0]) + "*" + path[-len(".html") :])
    is_first = _own_first_line().startswith(f"{_OPENING}{os.getpid()}.")
    return is_first and _own_first_line() not in map(_first_line, pages)


def write(path: str, page: str) -> str:
    """Returns the path, which gains the process ID if the file is not an earlier job's report."""
    with open(path, "a+", encoding="utf-8", errors="replace") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.seek(0)
        line = file.readline(256)
        if not line or (line.startswith(_OPENING) and line != _own_first_line()):
            file.truncate(0)
            file.write(_own_first_line() + page)
            return path
    return write(with_part(path, str(os.getpid())), page)
