import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
FAKE_DRIVER = {"LD_LIBRARY_PATH": str(ROOT / ".cache/fake_libraries")}  # tools/test puts it there
FAKE_DRIVER_LIBRARY = ROOT / ".cache/fake_libraries/libcuda.so.1"
MiB = 1 << 20
GiB = 1 << 30


def torch_on_fake_driver(version="2.16.0"):
    """Variables under which that real PyTorch wheel imports and starts, after tools/test --all.

    Kernels do nothing. Copies, such as clone(), work, and the driver checks their order.
    """
    runtime = ROOT / f".cache/fake_libraries/torch-{version}"
    return {
        "LD_LIBRARY_PATH": f"{runtime}:{FAKE_DRIVER['LD_LIBRARY_PATH']}",
        "PYTHONPATH": str(ROOT / ".cache/torch" / version),
        "UNIPOOL_BUILD_DIR": str(runtime),
    }


def python(*arguments, cwd=None, stdin=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=280,
    )


def program(source, **variables):
    return python("-c", textwrap.dedent(source), **variables)


def command(*arguments, **variables):
    return python("-m", "unipool", *arguments, **variables)


def output(result):
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return result.stdout


PLUGIN_HOST = """#include <dlfcn.h>
    int run(const char *path, unsigned long size) {
      int (*work)(unsigned long) = dlsym(dlopen(path, RTLD_NOW), "work");
      return work(size);
    }"""


def build_library(path, source, *flags):
    words = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, *flags]
    subprocess.run(words, input=source, text=True, check=True)
    return path


def driver(name, *arguments):
    """Calls whichever driver is loaded, as a library that knows nothing of unipool would."""
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def use_device(device=0):
    context = ctypes.c_void_p()
    driver("cuInit", 0)
    driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    driver("cuCtxSetCurrent", context)


def default_pool():
    pool = ctypes.c_void_p()
    driver("cuDeviceGetDefaultMemPool", ctypes.byref(pool), 0)
    return pool


def driver_threshold(handle=None):
    pool = default_pool() if handle is None else ctypes.c_void_p(handle)
    value = ctypes.c_uint64()
    driver("cuMemPoolGetAttribute", pool, 4, ctypes.byref(value))
    return value.value


class XlaAllocator:
    """The driver calls of TensorFlow's and JAX's stream-ordered allocator, in their order."""

    def __init__(self, threshold):
        use_device()
        self.pool, self.stream = default_pool(), ctypes.c_void_p()
        driver("cuMemPoolSetAttribute", self.pool, 4, ctypes.byref(ctypes.c_uint64(threshold)))
        driver("cuStreamCreate", ctypes.byref(self.stream), 1)

    def allocate(self, size):
        ptr = ctypes.c_uint64()
        driver(
            "cuMemAllocFromPoolAsync",
            ctypes.byref(ptr),
            ctypes.c_size_t(size),
            self.pool,
            self.stream,
        )
        return ptr.value

    def free(self, address):
        driver("cuMemFreeAsync", ctypes.c_uint64(address), self.stream)
        driver("cuStreamSynchronize", self.stream)
