"""A request that is out of memory, or a trim, waits for the GPU without stopping Python."""

import ctypes
import os
import signal
import threading
import time
from ctypes import c_size_t, c_void_p

import pytest
from cupy_on_fake_driver import import_cupy, new_stream
from helpers import FAKE_DRIVER, ROOT, MiB, driver, torch_on_fake_driver, use_device
from native_rule import Gate

import unipool
from unipool import _core, pinned

MOST = 1200 * MiB  # of 2048


def cupy_array():
    cupy = import_cupy()
    return lambda: cupy.empty(MOST, "uint8")


def torch_tensor():
    import torch

    torch.empty(1, device="cuda")
    return lambda: torch.empty(MOST, dtype=torch.uint8, device="cuda")


def torch_storage():
    """Unlike a tensor, a storage is allocated with the GIL held."""
    import torch

    torch.empty(1, device="cuda")
    return lambda: torch.UntypedStorage(MOST, device="cuda")


def trim():
    """The host pool has a wait of its own, which the same Ctrl-C must prevent."""
    use_device()
    _core.library.unipool_adapter_host_drop(ctypes.c_void_p(pinned.allocate(MiB, 0, 0)))
    return unipool.trim


with_torch = [
    pytest.mark.isolated(**torch_on_fake_driver()),
    pytest.mark.skipif(
        not (ROOT / ".cache/torch/2.16.0").exists(), reason="tools/setup --all downloads PyTorch"
    ),
]
isolated = pytest.mark.isolated(**FAKE_DRIVER)
each_caller = pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(cupy_array, marks=isolated),
        pytest.param(torch_tensor, marks=with_torch),
        pytest.param(torch_storage, marks=with_torch),
        pytest.param(trim, marks=isolated),
    ],
)


def free_behind_a_gate(longest=20):
    """Frees most of the device on a stream that has yet to write to it."""
    use_device()
    stream = new_stream()
    address = _core.allocate(MOST, _core.owner("solver"), stream)
    gate = Gate(stream, longest)
    driver("fake_cuda_kernel", c_void_p(address), None, c_size_t(MOST), c_void_p(stream))
    _core.free(address, stream)
    return gate


@each_caller
def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(prepare):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    unipool.install()
    wait = prepare()
    with free_behind_a_gate() as gate:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
        assert gate.holds()

        held = []
        threading.Timer(0.3, lambda: (held.append(gate.holds()), gate.open())).start()
        wait()
        assert held == [True]


@isolated
def test_a_long_wait_is_reported_once_and_goes_on(capfd):
    unipool.install()
    start = time.monotonic()
    free_behind_a_gate(longest=32)
    assert _core.allocate(MOST, _core.owner("torch"), 0)
    assert time.monotonic() - start > 30
    (line,) = capfd.readouterr().err.splitlines()
    assert "has waited 30 s" in line and "UNIPOOL_WAIT" in line
