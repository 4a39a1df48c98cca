"""This process holds the GPU, and others ask for it. The control is one with neighbours off."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import MiB, command, output, program
from native_rule import Gate

import unipool

pytestmark = [pytest.mark.isolated(UNIPOOL_NEIGHBOURS="on"), pytest.mark.usefixtures("gpu")]

ASKER = """
import sys, unipool
from unipool import _core

for line in sys.stdin:
    size, neighbours = line.split()
    unipool.install(neighbours=neighbours)
    try:
        _core.free(_core.allocate(int(size), 0, None), None)
        print("fits", flush=True)
    except MemoryError as error:
        print(error, flush=True)
"""


@pytest.fixture
def ask():
    """Has a process with no framework allocate, and then leave the memory idle."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ASKER], **pipes) as asker:

        def ask(size, neighbours="on"):
            print(int(size), neighbours, file=asker.stdin, flush=True)
            return asker.stdout.readline().strip()

        yield ask


def start():
    torch = pytest.importorskip("torch")

    def fill(size, value=1):
        return torch.full((int(size) // 4,), value, dtype=torch.int32, device="cuda")

    fill(4)
    return torch, unipool.stats().device_total, fill


def trial(case):
    """The cases share one process, since each costs seconds to start."""
    print(case)
    unipool.trim()


def test_a_process_that_works_captures_or_is_busy_gives_what_is_idle(ask):
    torch, total, fill = start()
    assert ask(1) == "fits"
    kept = fill(0.15 * total, 7)
    assert kept[-1] == 7

    trial("taking turns")
    fill(0.6 * total)
    assert "out of memory" in ask(0.6 * total, "off")
    for lap in range(3):
        assert ask(0.6 * total) == "fits"
        assert fill(0.6 * total, lap)[-1] == lap

    trial("in a capture")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    kept[:8] * 2 + 1  # loads the kernels
    fill(0.6 * total)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        graph.capture_begin()
        doubled = kept[:8] * 2
        answers = ask(0.6 * total, "off"), ask(0.6 * total)
        result = doubled + 1
        graph.capture_end()
    graph.replay()
    assert "out of memory" in answers[0]
    assert (answers[1], result.tolist()) == ("fits", [15] * 8)

    trial("busy, with work queued on the freed memory")
    source = fill(0.6 * total, 9)
    last = source[-8:].clone().fill_(0)
    kept[:8].fill_(7)  # loads the kernel
    with Gate(0, longest=15) as gate:
        last.copy_(source[-8:])
        del source
        assert f"Process {os.getpid()} (" in ask(0.6 * total)
        kept[:8].fill_(7)
        assert gate.holds(), "a launch was held up until the queued work had finished"
    assert last.tolist() == [9] * 8
    assert ask(0.6 * total) == "fits"

    trial("in a loop that waits for each step")
    fill(0.6 * total)
    with ThreadPoolExecutor() as threads:
        answer, step = threads.submit(ask, 0.6 * total), 0
        while not answer.done():
            step += 1
            data = fill(256 * MiB, step)
            torch.cuda._sleep(20_000_000)
            assert (data + data)[-1].item() == 2 * step
            time.sleep(0.002)
    assert answer.result() == "fits"
    assert (kept[0].item(), kept[-1].item()) == (7, 7)


def test_a_newcomer_finds_no_room_even_for_its_context(ask):
    _, _, fill = start()
    fill(unipool.stats().device_free - 128 * MiB)
    assert "starting the device" in ask(1, "off")
    assert ask(1) == "fits"
    fill(unipool.stats().device_free - 128 * MiB)
    job = """
        import unipool
        unipool.install()
        import torch
        data = torch.ones(64, 64, device="cuda")
        print((data @ data).max().item())
        """
    assert output(program(job)) == "64.0\n"


def test_top_trim_and_idle_release(ask, soon):
    _, total, fill = start()
    kept = fill(64 * MiB)
    fill(0.7 * total)
    print(output(command("top")))
    gpu = json.loads(output(command("top", "--json")))["cards"][0]
    (ours,) = (process for process in gpu["processes"] if process["pid"] == os.getpid())
    assert ours["frameworks"] == {"torch": kept.nbytes}
    assert ours["idle"] == pytest.approx(0.7 * total, abs=128 * MiB)
    assert 0 < gpu["other"] < 0.1 * total
    assert "released" in output(command("trim", os.getpid()))
    assert unipool.stats().reserved <= 160 * MiB

    fill(0.7 * total)
    assert "out of memory" in ask(0.7 * total, "off")
    unipool.install(idle_release="500ms")
    # The process goes on allocating other memory meanwhile.
    assert soon(lambda: fill(4, 3).item() == 3 and unipool.stats().reserved < 0.1 * total)
    assert ask(0.7 * total, "off") == "fits"
