"""Tensors and arrays in other processes. PyTorch's cases pass on the native allocator too."""

import pytest
from helpers import ROOT, output, python

PROGRAMS = ROOT / "tests/gpu/programs"


@pytest.mark.parametrize("mode", ["exported", "moved"])
def test_what_torch_multiprocessing_promises(shared, mode):
    if not shared and mode == "moved":
        pytest.skip("the native allocator has one way")
    print(output(python(PROGRAMS / "ipc.py", mode if shared else "native", "kernels")))


def test_cupy_and_numba_arrays_are_shared(shared):
    if not shared:
        pytest.skip("only unipool does this")
    pytest.importorskip("cupy")
    pytest.importorskip("numba.cuda")
    output(python(PROGRAMS / "ipc_arrays.py"))
