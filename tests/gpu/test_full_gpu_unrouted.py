"""Code that is not routed gets what PyTorch has freed, while PyTorch's weights stay.

The frameworks' own allocators fail these. The control is the same call while the memory is in use.
"""

from ctypes import c_size_t

import pytest
from helpers import MiB
from native_rule import Gate
from torch_helpers import block

import unipool


def load_weights(torch):
    """Also gives a size that fits beside them once, and not twice."""
    total = unipool.stats().device_total
    return block(torch, total // 5), total * 6 // 10


@pytest.mark.parametrize("percent", [2, 40], ids=["cached", "too large for the cache"])
def test_an_unknown_library_gets_memory_once_its_work_has_finished(
    gpu, torch, load_stranger, soon, percent
):
    """The program neither synchronizes nor calls unipool after the free."""
    work = load_stranger().work
    assert work(c_size_t(MiB)) == 0  # starts its runtime
    size = unipool.stats().device_total * percent // 100
    _weights = block(torch, unipool.stats().device_free - size * 3 // 2)
    tensor = block(torch, size)
    with Gate(0, longest=5):
        del tensor
        assert work(c_size_t(size)) == 2
    assert soon(lambda: work(c_size_t(size)) == 0)


def test_cupys_own_calls_are_retried(gpu, torch, cupy):
    runtime = cupy.cuda.runtime
    _weights, size = load_weights(torch)
    tensor = block(torch, size)
    with pytest.raises(runtime.CUDARuntimeError):
        runtime.malloc(size)
    del tensor
    floats = cupy.cuda.texture.ChannelFormatDescriptor(
        32, 0, 0, 0, runtime.cudaChannelFormatKindFloat
    )
    for allocate in (
        lambda: cupy.cuda.MemoryPool().malloc(size),
        lambda: cupy.cuda.texture.CUDAarray(floats, 2048, 2048, size // (16 * MiB)),
        lambda: cupy.cuda.malloc_async(size),  # last, since the default pool may keep it
    ):
        tensor = block(torch, size)
        with Gate(0, longest=0.1):  # so that the first try fails
            del tensor
            assert allocate().ptr
        runtime.deviceSynchronize()


@pytest.mark.isolated
def test_cupy_that_started_first_gets_memory_after_a_synchronization(take_gpu):
    import cupy
    import torch

    take_gpu()
    cupy.empty(1)
    unipool.install()
    _weights, size = load_weights(torch)
    block(torch, size)
    torch.cuda.synchronize()
    assert cupy.cuda.runtime.malloc(size)
