"""What the out-of-memory message says of other processes, idle memory and the last exception."""

import json
import re
import sys
from pathlib import Path

import pytest
from helpers import FAKE_DRIVER, MiB, command, output, python
from neighbour_helpers import PRELUDE

NAME = Path(sys.executable).name
PLAIN = """(
    (cuda := ctypes.CDLL("libcuda.so.1")).cuInit(0),
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0),
    cuda.cuCtxSetCurrent(context),
    cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t({})),
)""".replace("\n", "")


def test_it_names_each_other_process_once_with_its_whole_use(start):
    stranger, neighbour, ours = start(), start(), start()
    assert not any(stranger(PLAIN.format(900 * MiB)))
    neighbour(f"take({512 * MiB}), {PLAIN.format(100 * MiB)}")
    ours(f"take({64 * MiB}), {PLAIN.format(10 * MiB)}")
    said = (
        f"This process uses 74.00 MiB in all. Process {stranger.pid} ({NAME}) uses 900.00 MiB. "
        f"Process {neighbour.pid} ({NAME}) uses 612.00 MiB"
    )
    # An error waits only briefly for the figures, and the host may be crowded.
    pool = "; its pool holds 512.00 MiB, of which 0 bytes is idle. To see"
    assert any(said + pool in ours.use() for _ in range(20))
    ours("unipool.install(neighbours=False)")
    assert said + ". To see" in ours.use()
    late = start(FAKE_CUDA_CONTEXT_MIB="600", UNIPOOL_NEIGHBOURS="off").use(1)
    assert f"Process {stranger.pid} ({NAME}) uses 900.00 MiB." in late


def test_in_a_container_it_does_not_name_the_hosts_process_ids(start):
    other = start(UNIPOOL_NEIGHBOURS="off")
    other(f"take({1024 * MiB})")
    message = start(FAKE_NVML_PID_OFFSET="1").use()
    assert f"lists this one too. Process {other.pid + 1} uses 1024.00 MiB." in message


@pytest.mark.parametrize("pool", ["auto", "mapped"])
def test_gaps_get_their_remedy_only_if_they_are_in_the_way(start, pool):
    job = start(UNIPOOL_POOL=pool)
    job(f"[_core.free(each, 0) for each in [take({MiB}) for _ in range(1920)][::2]]")
    message = job.use(512 * MiB)
    assert "torch 960.00 MiB, idle 960.00 MiB. 960.00 MiB of the idle memory lies in" in message
    assert "allocate long-lived arrays first" in message and "busy" not in message
    assert ("try UNIPOOL_POOL=mapped" in message) == (pool != "mapped")
    assert "lies in gaps between live blocks. Contexts" in job.use(1500 * MiB)
    assert "gaps" not in job.use(4096 * MiB)


@pytest.mark.parametrize("pool", ["auto", "mapped"])
def test_busy_memory_is_told_from_gaps(start, pool):
    job = start(UNIPOOL_WAIT="50ms", UNIPOOL_POOL=pool)
    job(f"(block := take({1024 * MiB}, 'cupy'))")
    job(PLAIN.format(1))
    assert not job("cuda.cuLaunchHostFunc(None, ctypes.CDLL(None).sleep, 60)")
    job("_core.free(block, 0)")
    message = job.use()
    assert "1024.00 MiB of the idle memory is still busy with queued work: synchronize" in message
    assert "gaps" not in message


def test_idle_is_the_same_in_top_stats_and_the_message(start):
    job = start(UNIPOOL_CACHE="100MiB")
    job(f"[_core.free(each, 0) for each in [take({8 * MiB}) for _ in range(8)][::2]]")
    job(f"use({64 * MiB}), use({256 * MiB}), take({40 * MiB}, 'cupy')")
    (shown,) = json.loads(output(command("top", "--json")))["cards"][0]["processes"]
    idle = shown["held"] - 72 * MiB
    assert shown["idle"] == job("unipool.stats().idle") == idle
    assert 0 < job("unipool.stats().cached") < idle
    for text in (job("repr(unipool.stats())"), job.use(4096 * MiB)):
        assert re.search(rf"idle +{idle // MiB}.00 MiB", text), text


SHELL = f"""{PRELUDE}
import gc, weakref
unipool.install()

class Array:
    def __init__(self, megabytes):
        self.nbytes = megabytes << 20
        weakref.finalize(self, _core.free, take(self.nbytes), 0)
    def __dlpack_device__(self):
        return 2, 0

def step(model):
    activations = {{"layers": [Array(400), Array(300)]}}
    try:
        raise KeyError
    except KeyError:
        raise ValueError

model = [Array(500)]
"""


@pytest.mark.parametrize("shell", ["-i", "-m IPython --simple-prompt --HistoryManager.enabled=0"])
def test_at_a_prompt_it_says_what_only_the_last_traceback_holds(tmp_path, shell):
    (tmp_path / "cells.py").write_text(SHELL)
    ask = f"print('<' + use({1000 * MiB}) + '>')"
    cells = ["from cells import *", "step(model)", ask, "1/0", "gc.collect()", ask]
    cells += ["more = Array(1200)", "1/0", ask]
    variables = FAKE_DRIVER | {"IPYTHONDIR": str(tmp_path), "UNIPOOL_NEIGHBOURS": "off"}
    result = python(*shell.split(), cwd=tmp_path, stdin="\n".join(cells) + "\n", **variables)
    held, dropped, innocent = re.findall(r"<((?:CUDA|fits).*)>", output(result))
    assert "the last exception (ValueError) keeps 700.00 MiB of arrays alive. This" in held
    assert dropped == "fits"
    assert "out of memory" in innocent and "traceback" not in innocent
