"""Code that is not routed gets the memory that the frameworks have freed."""

import importlib
import sys
import sysconfig
import time
from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_size_t, c_void_p
from functools import partial

import pytest
from helpers import FAKE_DRIVER_LIBRARY, PLUGIN_HOST, build_library, output, program
from retry_helpers import (
    FULL_CACHE,
    LINKS_DRIVER,
    LINKS_RUNTIME,
    LOOKS_UP_DRIVER,
    RUNTIME,
    WANTED,
    fill_the_cache,
)

import unipool

pytestmark = pytest.mark.isolated(**FULL_CACHE)
each_way = pytest.mark.parametrize(
    "source", [LINKS_DRIVER, LOOKS_UP_DRIVER], ids=["linked", "looked_up"]
)


@each_way
@pytest.mark.parametrize("cache", ["auto", "100%"])
def test_an_unknown_library_soon_gets_freed_memory_without_asking(tmp_path, source, cache):
    unipool.install(cache=cache)
    solver = CDLL(build_library(tmp_path / "libsolver.so", source, FAKE_DRIVER_LIBRARY))
    fill_the_cache()
    deadline = time.monotonic() + 10
    while solver.work() != 0:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert "solver" not in unipool.stats().frameworks


@each_way
@pytest.mark.parametrize("first", [False, True])
def test_a_listed_library_is_retried(tmp_path, source, first):
    path = build_library(tmp_path / "libcufft.so.12", source, FAKE_DRIVER_LIBRARY)
    toolkit = CDLL(path) if first else None
    unipool.install()
    toolkit = toolkit or CDLL(path)
    fill_the_cache()
    assert toolkit.work() == 0
    assert "cufft" not in unipool.stats().frameworks


@pytest.mark.parametrize(("route", "listed"), [("auto", False), ("off", True)])
def test_other_libraries_are_left_untouched(tmp_path, route, listed):
    source = """#include <dlfcn.h>
        void *lookup(void) { return dlsym; }"""
    unipool.install()
    unipool.install(route=route)
    library = CDLL(build_library(tmp_path / ("libcufft.so" if listed else "libsolver.so"), source))
    library.lookup.restype = c_void_p
    assert library.lookup() == c_void_p.from_buffer(CDLL(None).dlsym).value


def test_a_listed_library_that_an_extension_brings_is_retried(tmp_path, monkeypatch):
    toolkit = build_library(tmp_path / "libcublas.so.99", LOOKS_UP_DRIVER)
    source = """#include <Python.h>
        int work(void);
        static PyObject *run(PyObject *self, PyObject *none) { return PyLong_FromLong(work()); }
        static PyMethodDef methods[] = {{"work", run, METH_NOARGS}, {0}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "solver", .m_methods = methods};
        PyObject *PyInit_solver(void) { return PyModuleDef_Init(&module); }"""
    build_library(tmp_path / "solver.so", source, toolkit, f"-I{sysconfig.get_path('include')}")
    monkeypatch.syspath_prepend(tmp_path)
    unipool.install()
    solver = importlib.import_module("solver")
    fill_the_cache()
    assert solver.work() == 0


def test_a_listed_library_that_c_code_loads_is_retried_after_pythons_next_load(tmp_path):
    unipool.install()
    source = f"{PLUGIN_HOST} void load(const char *path) {{ dlopen(path, RTLD_NOW); }}"
    host = CDLL(build_library(tmp_path / "libhost.so", source))
    host.load(path := bytes(build_library(tmp_path / "libnccl.so.2", LOOKS_UP_DRIVER)))
    CDLL(build_library(tmp_path / "libplain.so", "int plain;"))
    fill_the_cache()
    assert host.run(path, 0) == 0


def test_a_listed_library_is_retried_in_a_forked_child(tmp_path):
    path = build_library(tmp_path / "libcufft.so.12", LOOKS_UP_DRIVER)
    source = f"""import ctypes, os, sys, unipool
sys.path += {sys.path}
from retry_helpers import fill_the_cache
unipool.install()
if not os.fork():
    toolkit = ctypes.CDLL("{path}")
    fill_the_cache()
    os._exit(toolkit.work())
print(os.wait()[1])"""
    assert output(program(source)) == "0\n"


def test_a_library_in_the_folder_of_cupys_runtime_is_retried(tmp_path):
    """The real one does not start on the fake driver."""
    (folder := tmp_path / "cupy_backends").mkdir()
    unipool.install()
    runtime = CDLL(build_library(folder / "runtime.so", LOOKS_UP_DRIVER))
    fill_the_cache()
    assert runtime.work() == 0


@pytest.mark.parametrize("through_ctypes", [False, True])
def test_a_shared_runtime_that_python_loads_is_routed(tmp_path, through_ctypes):
    runtime = build_library(tmp_path / "libcudart.so.99", RUNTIME)
    solver = build_library(tmp_path / "libsolver.so", LINKS_RUNTIME, runtime)
    unipool.install()
    if through_ctypes:
        work = partial(CDLL(runtime).cudaMalloc, byref(c_void_p()), c_size_t(WANTED))
    else:
        work = CDLL(solver).work
    fill_the_cache()
    assert work() == 0 and unipool.stats().frameworks["cudart"] == WANTED


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("cuMemAlloc_v2", [c_size_t(WANTED)]),
        ("cuMemAllocAsync", [c_size_t(WANTED), None]),
        ("cuMemAllocAsync_ptsz", [c_size_t(WANTED), None]),
        ("cuMemAllocPitch_v2", [byref(c_size_t()), c_size_t(1024), c_size_t(WANTED // 1024), 4]),
    ],
)
def test_ctypes_is_retried_until_the_device_is_full(call, arguments):
    unipool.install()
    allocate = getattr(CDLL("libcuda.so.1"), call)
    fill_the_cache()
    assert allocate(byref(c_void_p()), *arguments) == 0
    assert allocate(byref(c_void_p()), *arguments) == 2


def test_a_kernel_that_ctypes_launches_finds_room_for_its_stack():
    unipool.install()
    launch = CDLL("libcuda.so.1").cuLaunchCooperativeKernel
    fill_the_cache()
    assert launch((c_size_t * 3)(WANTED), *[1] * 7, None, None) == 0


def test_a_function_that_ctypes_looked_up_first_is_retried():
    allocate = CDLL("libcuda.so.1")["cuMemAlloc_v2"]
    unipool.install()
    fill_the_cache()
    assert allocate(byref(c_void_p()), c_size_t(WANTED)) == 0


@pytest.mark.parametrize("first", [False, True])
def test_a_ctypes_prototype_is_retried(first):
    look_up = partial(CFUNCTYPE(c_int, c_void_p, c_size_t), ("cuMemAlloc_v2", CDLL("libcuda.so.1")))
    allocate = look_up() if first else None
    unipool.install()
    allocate = allocate or look_up()
    fill_the_cache()
    assert allocate(byref(c_void_p()), WANTED) == 0


def test_a_function_in_a_librarys_constant_table_is_left_alone(tmp_path):
    source = "static int seven(void) { return 7; } int (*const table)(void) = seven;"
    seven = CFUNCTYPE(c_int).in_dll(CDLL(build_library(tmp_path / "libtable.so", source)), "table")
    unipool.install()
    assert seven() == 7


@pytest.mark.parametrize("kind", ["cdef", "generated"])
def test_cffi_is_retried(kind, tmp_path, monkeypatch):
    unipool.install()
    ffi = importlib.import_module("cffi").FFI()
    ffi.cdef("int cuMemAlloc_v2(void **, size_t);")
    if kind == "generated":
        ffi.set_source("solver", None)
        ffi.compile(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        ffi = importlib.import_module("solver").ffi
    cuda, ptr = ffi.dlopen("libcuda.so.1"), ffi.new("void **")
    fill_the_cache()
    assert cuda.cuMemAlloc_v2(ptr, WANTED) == 0


def test_ctypes_works_beside_a_thread_that_walks_the_loaders_list():
    source = """import ctypes, faulthandler, threading, time, unipool
faulthandler.dump_traceback_later(20, exit=True)
unipool.install()
inside, libc = threading.Event(), ctypes.CDLL(None)
def visit(*_):
    inside.set(), time.sleep(0.2), ctypes.CDLL("libc.so.6")  # as threadpoolctl does
    return 1
callback = ctypes.CFUNCTYPE(ctypes.c_int)(visit)
threading.Thread(target=libc.dl_iterate_phdr, args=(callback, None)).start()
inside.wait()
print(ctypes.CDLL("libc.so.6").abs(-1))"""
    assert output(program(source)) == "1\n"


@pytest.mark.parametrize("install", ["", "import unipool; unipool.install()"])
def test_ctypes_works_in_a_child_that_was_forked_during_a_walk(install):
    source = f"""import ctypes, os, signal, threading
{install}
inside, forked, libc = threading.Event(), threading.Event(), ctypes.CDLL(None)
callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: inside.set() or forked.wait())
threading.Thread(target=libc.dl_iterate_phdr, args=(callback, None)).start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    os._exit(ctypes.CDLL("libc.so.6").abs(0))
forked.set()
print(os.wait()[1])"""
    assert output(program(source)) == "0\n"


def test_ctypes_works_while_python_shuts_down():
    source = """import ctypes, os, unipool
class Handle:
    def __del__(self, libc=ctypes.CDLL(None)): libc.puts(b"closed")
unipool.install()
os.handle = Handle()"""
    assert output(program(source)) == "closed\n"
