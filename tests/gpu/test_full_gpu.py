"""Scenarios that need the whole GPU, so nothing else may run beside them."""

import importlib

import pytest
from helpers import GiB, MiB, XlaAllocator, driver_threshold, output, program

import unipool
from unipool import _core, frameworks

pytestmark = pytest.mark.usefixtures("gpu")
isolated = pytest.mark.isolated


def start(*names):
    modules = [importlib.import_module(name) for name in names]
    return unipool.stats().device_total, *modules


def fill(name, size):
    return frameworks.adapter(name).fill(int(size))[0]


def test_three_frameworks_take_turns_in_the_same_memory():
    names = ["torch", "cupy", "jax"]
    total, *_ = start(*names)
    unipool.reset_peaks()
    for name in names * 5:
        fill(name, 0.7 * total)
    assert 0.7 <= unipool.stats().reserved_peak / total < 0.72


@pytest.mark.isolated(UNIPOOL_POOL="default")
def test_tensorflows_driver_calls_take_turns_with_torch():
    total, torch = start("torch")
    tensorflow = XlaAllocator(threshold=0)
    frameworks.adapter("_xla").share_unrouted("tensorflow", [0])
    assert driver_threshold() == unipool.stats().release_threshold
    for _ in range(3):
        fill("torch", 0.7 * total)
        torch.cuda.synchronize()  # a library that is not routed has the memory at once after this
        address = tensorflow.allocate(int(0.7 * total))
        assert _core.pool_of(address) == unipool.pool_handle()
        with pytest.raises(RuntimeError, match=r"tensorflow\+other \d"):
            fill("torch", 0.7 * total)
        tensorflow.free(address)


def test_halving_until_it_fits():
    total, torch, cupy = start("torch", "cupy")
    held = fill("cupy", total // 10)
    for name, error in (
        ("torch", torch.OutOfMemoryError),
        ("cupy", cupy.cuda.memory.OutOfMemoryError),
    ):
        reserved = unipool.stats().reserved
        for size in (2 * total, total):
            with pytest.raises(error, match=r"total capacity of.*cupy \d"):
                fill(name, size)
        assert unipool.stats().reserved <= reserved
        assert float(fill(name, total // 2)[-1]) == 1
    del held


@isolated
def test_what_torch_computes_as_available_is_right_while_cupy_holds_memory():
    total, torch, _ = start("torch", "cupy")
    own = fill("torch", 0.1 * total)
    fill("torch", 0.7 * total)
    held = fill("cupy", 0.4 * total)
    cuda = torch.cuda
    available = cuda.mem_get_info()[0] + cuda.memory_reserved() - cuda.memory_allocated()
    assert cuda.memory_allocated() == pytest.approx(own.nbytes, abs=512)
    assert available == pytest.approx(total - own.nbytes - held.nbytes, abs=GiB)
    fill("torch", available - 128 * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        fill("torch", available + 128 * MiB)


@isolated
def test_libraries_start_after_the_pool_was_full():
    _, torch, cupy = start("torch", "cupy")
    tensors = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            tensors.append(torch.empty(64 * MiB, dtype=torch.uint8, device="cuda"))
    tensors.clear()
    torch.cuda.synchronize()
    data = torch.ones(1, 1, 64, 64, device="cuda")
    assert (data @ data).max() == 64
    assert torch.nn.functional.conv2d(data, data[..., :3, :3]).max() == 9
    assert torch.fft.fft2(data).abs().max() == 4096
    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(data)
    assert data.max() == 1
    distributed.destroy_process_group()
    cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(GiB))


def test_running_ahead_of_a_slow_side_stream():
    total, torch = start("torch")
    side, results = torch.cuda.Stream(), []
    for step in range(12):
        data = torch.full((total // 20,), float(step), device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            results.append(data[-1].clone())
        data.record_stream(side)
    torch.cuda.synchronize()
    assert [result.item() for result in results] == list(range(12))


def test_an_idle_process_makes_room_for_one_without_unipool(options, soon):
    options(idle_release="300ms")
    total, _ = start("torch")
    kept = fill("torch", MiB)
    fill("torch", 0.8 * total)
    assert soon(lambda: unipool.stats().device_free > 0.8 * total)
    output(program(f"import cupy; cupy.empty({int(0.7 * total)}, 'uint8')"))
    assert kept.all()


def test_an_oversized_batch_spills_and_later_ones_do_not(options, soon, capfd):
    options(spill="2GiB")
    _, torch = start("torch")
    weights = torch.randn(1024, 1024, device="cuda")

    def step(rows):
        return (torch.ones(rows, 1024, device="cuda") @ weights)[-1].cpu()

    expected = step(200_000)
    unipool.trim()
    ballast = torch.empty(unipool.stats().device_free - GiB, dtype=torch.uint8, device="cuda")
    torch.testing.assert_close(step(200_000), expected)
    assert "spilling" in capfd.readouterr().err
    step(1000)
    assert unipool.stats().spills == 1
    assert soon(lambda: unipool.stats().spilled == 0)
    del ballast
