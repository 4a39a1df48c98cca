"""Tensors and arrays in other processes. PyTorch's cases pass on the native allocator too."""

import pytest
from helpers import ROOT, output, python

PROGRAMS = ROOT / "tests/gpu/programs"


@pytest.mark.parametrize("pool", ["auto", "mapped", "plain"])
def test_what_torch_multiprocessing_promises(shared, pool):
    if not shared and pool != "auto":
        pytest.skip("the native allocator has one way")
    print(output(python(PROGRAMS / "ipc.py", pool if shared else "native", "kernels")))


def test_a_trainer_on_the_pool_sends_its_weights(shared):
    cases = [
        "a_captured_weight_is_updated_in_place_after_a_large_temporary",
        "what_a_trainer_keeps_does_not_grow",
        "a_tensor_that_the_pool_cannot_send_is_refused_and_unharmed",
    ]
    print(output(python(PROGRAMS / "ipc_weights.py", "unipool" if shared else "native", *cases)))


@pytest.mark.parametrize("pool", ["auto", "mapped"])
def test_cupy_and_numba_arrays_are_shared(shared, pool):
    if not shared:
        pytest.skip("only unipool does this")
    pytest.importorskip("cupy")
    pytest.importorskip("numba.cuda")
    output(python(PROGRAMS / "ipc_arrays.py", UNIPOOL_POOL=pool))
