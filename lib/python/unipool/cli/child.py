"""Runs a function in a fresh Python, where a framework can crash or hold memory without harm."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from .. import _core
from .._imports import MODULES

_MARK = "unipool-result:"
_PROGRAM = f"""
import importlib, json, sys
function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
print("\\n{_MARK}" + json.dumps(function(*json.loads(sys.argv[3]))), flush=True)
"""


def is_installed(framework: str) -> bool:
    return importlib.util.find_spec(MODULES[framework].partition(".")[0]) is not None


def call(function: Callable[..., Any], *arguments: object, timeout: float = 600) -> Any:
    command = [
        sys.executable,
        "-c",
        _PROGRAM,
        function.__module__,
        function.__name__,
        json.dumps(arguments),
    ]
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            env=os.environ | {"UNIPOOL_TRACE": ""},
        )
    except subprocess.TimeoutExpired:
        raise _core.Error(f"no answer within {timeout:.0f} s") from None
    for line in result.stdout.splitlines():
        if line.startswith(_MARK):
            return json.loads(line.removeprefix(_MARK))
    last_line = (result.stderr.strip().splitlines() or ["no message"])[-1]
    raise _core.Error(f"the process ended with status {result.returncode}: {last_line}")
