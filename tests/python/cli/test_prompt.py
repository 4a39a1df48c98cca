"""By default, a process gives its idle memory only while it waits at a prompt."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import time

import pytest
from helpers import output, program
from neighbour_helpers import MOST, PRELUDE


def test_a_script_gets_no_thread_to_watch_for_a_prompt(by_default):
    source = """
        import os, sys, unipool
        unipool.install()
        assert "IPython" not in sys.modules
        import IPython
        unipool.install()
        print(len(os.listdir("/proc/self/task")))
        """
    assert output(program(source)) == "1\n"


def test_looking_for_the_prompt_keeps_no_array_alive(by_default):
    source = """
        import gc, sys, threading, weakref
        from unipool import _prompt
        def step():
            activations = set()
            look = threading.Thread(target=_prompt._is_waiting)
            look.start()
            look.join()
            return weakref.ref(activations)
        gc.disable()
        sys.ps1 = ">>> "
        print(step()())
        """
    assert output(program(source)) == "None\n"


JOB = f"""{PRELUDE}
import asyncio, pathlib

def step():
    assert use({MOST}) == "fits"
    pathlib.Path("stepped").touch()

def train():
    step()
    while os.path.exists("stepped"):
        time.sleep(0.02)

async def train_async():
    step()
    while os.path.exists("stepped"):
        await asyncio.sleep(0.02)
"""


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Onlooker:
    """A second process, which wants the memory that JOB leaves idle."""

    def __init__(self, process, folder):
        self.process, self.stepped = process, folder / "stepped"

    def is_refused(self):
        soon(self.stepped.exists)
        time.sleep(0.6)  # a prompt would have been noticed by now
        assert "out of memory" in self.process.use()
        self.stepped.unlink()

    def is_served(self):
        soon(lambda: self.process.use() == "fits")
        self.process("unipool.trim()")


@pytest.fixture
def onlooker(start, by_default, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "script.py").write_text("from job import *; unipool.install(); train()")
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    return Onlooker(start(), tmp_path)


@pytest.fixture
def kernel(onlooker, tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_jupyter_kernel_gives_only_while_nothing_runs(kernel, onlooker):
    kernel.execute("from job import *; unipool.install(); train()")
    onlooker.is_refused()
    onlooker.is_served()
    kernel.execute("step(); input()", allow_stdin=True)
    kernel.get_stdin_msg(timeout=60)
    onlooker.is_refused()
    kernel.input("")
    onlooker.is_served()
    for cell in (
        "%run script.py",
        "await train_async()",
        "task = asyncio.create_task(train_async())",
        "import threading; threading.Thread(target=train, daemon=True).start()",
    ):
        print(cell)
        kernel.execute(cell)
        onlooker.is_refused()
        onlooker.is_served()


def test_a_kernels_children_are_jobs(kernel, onlooker):
    kernel.execute("from job import *; unipool.install(); import multiprocessing")
    for method in ("fork", "spawn"):
        run = "exec, args=('import script', {})"
        kernel.execute(f"multiprocessing.get_context('{method}').Process(target={run}).start()")
        onlooker.is_refused()
        onlooker.is_served()


@contextlib.contextmanager
def terminal(*arguments):
    """Runs Python on a pty, and gives a function that types a line."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def type_line(line):
        while select.select([ours], [], [], 0)[0]:
            print(os.read(ours, 4096).decode(errors="replace"))
        os.write(ours, f"{line}\r".encode())

    with subprocess.Popen([sys.executable, *arguments], env=variables, **streams) as shell:
        try:
            yield type_line
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    "shell",
    ["-i script.py", "-m IPython -i script.py", "-q", "-m unipool run -m IPython"],
)
def test_a_terminal_gives_only_at_its_prompt(onlooker, shell):
    with terminal(*shell.split()) as type_line:
        if "unipool run" in shell:
            type_line("from job import *; train()")
        elif "script.py" not in shell:
            type_line("from script import *")
        onlooker.is_refused()
        onlooker.is_served()
        type_line("step(); input()")
        onlooker.is_refused()
        type_line("")
        onlooker.is_served()
