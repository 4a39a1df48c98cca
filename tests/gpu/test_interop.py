"""An array is borrowed and dropped while the borrower's read of it is queued behind slow work.

With --native the reads are expected to be wrong, which is the control.
"""

import contextlib
import itertools
import os
import warnings

import numpy
import pytest

COUNT = 1 << 22
ROUNDS = 4
CYCLES = 30_000_000  # some milliseconds, in which the lender has long written its next array


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.own, self.side = self.torch.cuda.Stream(), self.torch.cuda.Stream()
        self.ways = [self.torch.from_dlpack, lambda x: self.torch.as_tensor(x, device="cuda")]

    def make(self, value):
        with self.torch.cuda.stream(self.own):
            array = self.torch.full((COUNT,), value, device="cuda")
        self.own.synchronize()
        return array

    def read_late(self, array, aside):
        with self.torch.cuda.stream(self.side if aside else None):
            self.torch.cuda._sleep(CYCLES)
            return array[-4:].clone()

    def value(self, result):
        self.torch.cuda.synchronize()
        return result[0].item()


class CuPy:
    def __init__(self):
        self.cupy = cupy = pytest.importorskip("cupy")
        self.own, self.side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self.ways = [cupy.from_dlpack, cupy.asarray]
        self.spin = cupy.RawKernel(
            'extern "C" __global__ void spin() {'
            f" for (long long end = clock64() + {CYCLES}; clock64() < end;) {{}} }}",
            "spin",
        )

    def make(self, value):
        with self.own:
            array = self.cupy.full(COUNT, value, "float32")
        self.own.synchronize()
        return array

    def read_late(self, array, aside):
        with self.side if aside else contextlib.nullcontext():
            self.spin((1,), (1,), ())
            return array[-4:].copy()

    def value(self, result):
        self.cupy.cuda.Device().synchronize()
        return float(result[0])


class Jax:
    def __init__(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax = pytest.importorskip("jax")
        self.ways = [jax.dlpack.from_dlpack, jax.numpy.asarray]
        self.full = jax.jit(lambda value: jax.numpy.full(COUNT, value, "float32"))
        self.square = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
        self.pick = jax.jit(lambda array, zeros: array[-4:] + zeros[0, 0])
        self.zeros = jax.numpy.zeros((4096, 4096), "float32")

    def make(self, value):
        return self.full(value).block_until_ready()

    def read_late(self, array, aside):
        return self.pick(array, self.square(self.square(self.square(self.zeros))))

    def value(self, result):
        return float(numpy.asarray(result)[0])


class Numba:
    def __init__(self):
        self.cuda = cuda = pytest.importorskip("numba.cuda")
        # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 has dropped.
        numpy.row_stack = numpy.vstack
        self.side = cuda.stream()
        self.ways = [lambda kernel_argument: kernel_argument, cuda.as_cuda_array]
        self.results = [cuda.device_array(1, "float32") for _ in range(ROUNDS + 1)]

        @cuda.jit
        def copy_late(result, array):
            for _ in range(40):
                cuda.nanosleep(500_000)
            result[0] = array[array.size - 1]

        self.copy_late = copy_late

    def make(self, value):
        return self.cuda.to_device(numpy.full(COUNT, value, "float32"))

    def read_late(self, array, aside):
        self.results.append(result := self.results.pop(0))
        self.copy_late[1, 1, self.side if aside else 0](result, array)
        return result

    def value(self, result):
        self.cuda.synchronize()
        return float(result.copy_to_host()[0])


def wrong_reads(lender, borrower, borrow, aside, start):
    def read(value):
        return borrower.read_late(borrow(lender.make(float(value))[start:]), aside)

    borrower.value(read(0))  # compiles, and loads the kernels
    results = [read(value) for value in range(1, ROUNDS + 1)]
    return sum(borrower.value(result) != value for value, result in enumerate(results, 1))


@pytest.mark.isolated
@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_every_framework_may_borrow_from_every_other(shared):
    wrong = {}
    for lender, borrower in itertools.permutations([Torch(), CuPy(), Jax(), Numba()], 2):
        for way, borrow in enumerate(borrower.ways):
            if isinstance(lender, Numba) and not way:
                continue  # its arrays have no __dlpack__
            if isinstance(lender, Jax) and isinstance(borrower, Torch) and way:
                continue  # torch.as_tensor refuses a read-only interface
            if isinstance(lender, Jax) and isinstance(borrower, Numba) and not way:
                continue  # JAX refuses the stream that Numba names for a kernel's argument
            for aside, start in [(False, 0), (True, 1024)]:
                case = f"{type(lender).__name__} to {type(borrower).__name__} {way} {aside}"
                try:
                    wrong[case] = wrong_reads(lender, borrower, borrow, aside, start)
                except Exception as error:  # so that one run shows every case
                    wrong[case] = repr(error)
    failed = {case: count for case, count in wrong.items() if count}
    print(len(wrong), "cases; wrong:", *failed.items(), sep="\n")
    assert bool(failed) != shared
    # An error in the control is no sign of a wrong read.
    assert shared or any(isinstance(count, int) for count in failed.values())


@pytest.mark.isolated
def test_an_rmm_buffer_outlasts_a_read_on_a_side_stream(torch):
    """It is so with --native too, where cudaFree waits."""
    rmm = pytest.importorskip("rmm")
    borrower, results = Torch(), []
    for value in range(ROUNDS + 1):
        tensor = torch.as_tensor(rmm.DeviceBuffer(size=COUNT), device="cuda").fill_(value)
        borrower.side.wait_stream(torch.cuda.current_stream())
        results.append(borrower.read_late(tensor, aside=True))
        del tensor
    assert [borrower.value(result) for result in results] == list(range(ROUNDS + 1))


def test_the_legacy_stream_waits_for_a_blocking_one_that_has_been_destroyed(torch, cupy):
    """Borrowing from the legacy stream counts on this, and it is so with --native too."""
    borrower = CuPy()
    results = []
    for value in range(ROUNDS):
        with cupy.cuda.Stream():
            array = cupy.asarray(tensor := torch.full((COUNT,), float(value), device="cuda"))
            results.append(borrower.read_late(array, aside=False))
        del array, tensor
    assert [borrower.value(result) for result in results] == list(range(ROUNDS))


def test_a_loop_that_runs_ahead_of_the_device_holds_a_few_arrays(torch, cupy, shared):
    if not shared:
        pytest.skip("its reads are wrong without unipool")
    own, addresses, means = cupy.cuda.Stream(non_blocking=True), set(), []
    for step in range(60):
        with own:
            array = torch.from_dlpack(cupy.full(4 * COUNT, step, "float32"))
        addresses.add(array.data_ptr())
        torch.cuda._sleep(CYCLES // 10)
        means.append(array.mean())
        del array
    assert torch.stack(means).tolist() == pytest.approx(list(range(60)), rel=1e-3)
    assert len(addresses) <= 8


def test_an_exchange_inside_a_capture_does_not_break_it(torch, cupy):
    values, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    cupy.asarray(values).__iadd__(1)
    with torch.cuda.graph(graph):
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            cupy.asarray(values).__iadd__(1)
        doubled = values * 2
    graph.replay()
    assert doubled[0].item() == 6


def test_torch_compile_traces_round_an_exchange(torch):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def step(x):
        y = torch.from_dlpack(torch.to_dlpack(x + 1))
        return y * 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert step(torch.ones(2)).tolist() == [4, 4]
    assert graphs
    reasons = [*torch._dynamo.utils.counters["graph_break"], *(each.message for each in caught)]
    # The graph breaks at the export, as it does without unipool, and nowhere inside it.
    assert not [each for each in map(str, reasons) if "borrows" in each or "ctypes" in each]


@pytest.mark.isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_converts_a_borrowed_array_once(cupy):
    jnp = pytest.importorskip("jax.numpy")
    wide = cupy.full(256, 2**40, "int64")
    wide.device.synchronize()
    assert float(jnp.asarray(wide, "float32")[0]) == 2**40
