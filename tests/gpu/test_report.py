"""The out-of-memory message and the report, with the real NVML and a real framework."""

import json
import re
import subprocess
import sys

import pytest
from helpers import MiB, command, output, program, python

STRANGER = f"""
import ctypes
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
print(cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t({512 * MiB})), flush=True)
input()
"""
ASK_TOO_MUCH = """
from unipool import _core
try:
    _core.allocate(1 << 40, 0, 0)
except MemoryError as error:
    print(error)
"""


def test_the_message_names_a_process_without_unipool():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", STRANGER], text=True, **pipes) as stranger:
        assert stranger.stdout.readline() == "0\n"
        message = output(program(ASK_TOO_MUCH))
        listed = subprocess.getoutput("nvidia-smi --query-compute-apps=pid --format=csv,noheader")
    print(message, listed, stranger.pid, sep="\n")
    if not re.search(r"^\d+$", listed, re.MULTILINE) and " uses " not in message:
        pytest.skip("NVML lists no processes here")
    uses = re.findall(r"Process (\d+)(?: \(.*?\))? uses ([\d.]+) ([MG])iB", message)
    large = [int(pid) for pid, size, unit in uses if unit == "G" or float(size) >= 512]
    assert large and (stranger.pid in large or str(stranger.pid) not in listed.split())


CELLS = """
import gc, torch, unipool
unipool.install(limit="1GiB")
weights = torch.ones(64 << 20, device="cuda", requires_grad=True)
def step(weights): hidden = weights.exp().exp(); raise ValueError

step(weights)
torch.empty(128 << 20, device="cuda").shape
1/0
gc.collect()
torch.empty(128 << 20, device="cuda").shape
"""


def test_at_a_prompt_the_message_blames_the_last_traceback_and_its_remedy_works():
    pytest.importorskip("torch")
    result = python("-i", stdin=CELLS)
    said = "(ValueError) keeps 256.00 MiB of arrays alive, and the activations"
    assert said in result.stderr and output(result).count("torch.Size") == 1, result.stderr


JOB = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4))).cuda()
for rows in (1 << 12, 1 << 16):
    model(torch.empty(rows, 1024, device="cuda")).sum().backward()
"""


def test_a_job_that_runs_out_of_memory_gets_its_report(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("plotly")
    result = command("run", "--limit", "1G", "--report", sys.executable, "-c", JOB, cwd=tmp_path)
    print(result.stderr[-4000:])
    assert result.returncode == 1 and "Activations are" in result.stderr
    page = (tmp_path / "memory.html").read_text()
    data = json.loads(re.search('application/json">(.*?)</script>', page)[1])
    assert "Tried to allocate 256.00 MiB" in data["failure"]["message"]
    assert dict(data["peak"]["kind"]["rows"])["parameters"] == 16 * MiB
    assert 768 * MiB < max(data["live"]) <= max(data["held"]) <= max(data["device"])
