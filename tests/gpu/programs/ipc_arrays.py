"""A receiver that never installs unipool reads and writes a CuPy array and a Numba array."""

import multiprocessing
import time

import cupy
import numpy
from numba import cuda


def receive(connection):
    array, other = connection.recv()
    seen = int(array.min()), array.shape, other.copy_to_host().tolist()
    array += 1
    other.copy_to_device(numpy.array([8, 9]))
    cupy.cuda.Device().synchronize()
    connection.send(seen)


if __name__ == "__main__":
    import unipool
    from unipool.ipc.arrays import shareable

    unipool.install()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=receive, args=(theirs,), daemon=True)
    receiver.start()
    theirs.close()
    whole, other = cupy.zeros((1024, 1024), "int32"), cuda.to_device(numpy.arange(4))
    for _ in range(1000):
        whole += 1
    ours.send((shareable(whole[1:, ::-2]), shareable(other[2:])))
    assert ours.recv() == (1000, (1023, 512), [2, 3])
    assert whole[:2, :2].tolist() == [[1000, 1000], [1000, 1001]]
    assert other.copy_to_host().tolist() == [0, 1, 8, 9]
    del whole
    receiver.join()
    assert receiver.exitcode == 0
    deadline = time.monotonic() + 10
    while unipool.stats().frameworks["cupy"] >= 4 << 20:
        assert time.monotonic() < deadline, "the array outlived its receiver"
        time.sleep(0.01)
