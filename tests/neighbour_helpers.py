"""A process that allocates on the fake driver when a test tells it to."""

import ast
import os
import subprocess
import sys

from helpers import MiB

MOST = 1400 * MiB  # of 2048

PRELUDE = """
import ctypes, os, signal, sys, time, unipool
from unipool import _core

signal.signal(signal.SIGPIPE, signal.SIG_DFL)

def take(size, owner="torch"):
    return _core.allocate(size, _core.owner(owner), 0)

def use(size):
    try:
        return _core.free(take(size), 0) or "fits"
    except MemoryError as error:
        return str(error)
"""
PROCESS = f"""{PRELUDE}
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class Process:
    def __init__(self, *arguments, **variables):
        self.child = subprocess.Popen(
            [sys.executable, "-c", PROCESS, *arguments],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.pid = self.child.pid

    def __call__(self, expression):
        print(expression, file=self.child.stdin, flush=True)
        return ast.literal_eval(self.child.stdout.readline())

    def use(self, size=MOST):
        return self(f"use({size})")

    def reserved(self):
        return self("_core.pool_stats(0).reserved")

    def kill(self):
        self.child.kill()
        self.child.wait()
