"""GPU 0 as the driver sees it, so that every contender is measured in the same way."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p

PAGE = 2 << 20  # the driver rounds an allocation up to these


@functools.cache
def _driver() -> ctypes.CDLL:
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    driver.cuCtxSetCurrent(context)
    return driver


def call(name: str, *arguments: object) -> None:
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def is_usable() -> bool:
    return not _driver().cuCtxSynchronize()


def free_bytes() -> int:
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


class Ballast:
    """Memory that is taken behind every allocator's back, until the end of a `with`."""

    def __init__(self) -> None:
        self.blocks: list[c_uint64] = []

    def take(self, size: int) -> None:
        call("cuMemAlloc_v2", byref(block := c_uint64()), c_size_t(size))
        self.blocks.append(block)

    def give_one(self) -> bool:
        if not self.blocks:
            return False
        call("cuMemFree_v2", self.blocks.pop())
        return True

    def __enter__(self) -> "Ballast":
        return self

    def __exit__(self, *_: object) -> None:
        while self.give_one():
            pass


@contextlib.contextmanager
def leaving(room: float) -> Iterator[None]:
    """Takes all of the GPU but `room` bytes."""
    size = (free_bytes() - int(room)) // PAGE * PAGE
    if size <= 0:
        raise RuntimeError(f"the GPU has less than {room / 2**30:.1f} GiB free")
    with Ballast() as ballast:
        ballast.take(size)
        yield


class Meter:
    """What the GPU's free memory fell by, during this process's turns only."""

    def __init__(self) -> None:
        self.held = self.peak = 0
        self.resume()

    def resume(self) -> None:
        self._free = free_bytes()

    def look(self) -> None:
        before, self._free = self._free, free_bytes()
        self.held += before - self._free
        self.peak = max(self.peak, self.held)
