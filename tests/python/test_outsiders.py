"""Code that allocates by itself gets the memory that the frameworks have freed, with no option."""

import gc
import importlib
import logging
import os
import sysconfig
from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_size_t, c_void_p
from functools import partial

import pytest
from helpers import (
    PLUGIN_HOST,
    ROOT,
    STAND_IN,
    STAND_IN_DRIVER,
    build_library,
    driver,
    output,
    program,
    torch_stand_in,
    use_device,
)
from outsider_helpers import (
    CARD,
    LINKS_DRIVER,
    LINKS_RUNTIME,
    LOOKS_UP_DRIVER,
    RUNTIME,
    WANTED,
    cache_is_small,
    fill_the_cache,
)
from versions import on_each

import unipool

pytestmark = pytest.mark.isolated(**STAND_IN)


@pytest.mark.parametrize("source", [LINKS_DRIVER, LOOKS_UP_DRIVER], ids=["linked", "looked_up"])
@pytest.mark.parametrize("loaded", ["first", "before_the_frees", "last"])
def test_an_unknown_library_is_served_untouched(tmp_path, source, loaded, caplog):
    caplog.set_level(logging.INFO, "unipool")
    path = build_library(tmp_path / "libsolver.so", source, STAND_IN_DRIVER)
    work = CDLL(path).work if loaded == "first" else None
    unipool.install()
    work = CDLL(path).work if loaded == "before_the_frees" else work
    fill_the_cache()
    assert (work or CDLL(path).work)() == 0
    assert cache_is_small() and "solver" not in unipool.stats().frameworks
    assert str(path) in caplog.text


def test_a_library_that_c_code_loads_after_the_frees_is_served(tmp_path):
    unipool.install()
    host = CDLL(build_library(tmp_path / "libhost.so", PLUGIN_HOST))
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    fill_the_cache()
    assert not cache_is_small()
    assert host.run(bytes(path), 0) == 0


def test_a_library_that_allocates_in_its_constructor_is_served(tmp_path):
    source = f"""{LOOKS_UP_DRIVER}
        int got = -1;
        __attribute__((constructor)) static void start(void) {{ got = work(); }}"""
    unipool.install()
    fill_the_cache()
    assert c_int.in_dll(CDLL(build_library(tmp_path / "libsolver.so", source)), "got").value == 0


@pytest.mark.parametrize("name", ["libcufft.so.12", "libcudart.so.99"])
def test_a_toolkit_library_that_c_code_loads_and_starts_is_served(tmp_path, name):
    unipool.install()
    host = CDLL(build_library(tmp_path / "libhost.so", PLUGIN_HOST))
    path = build_library(tmp_path / name, RUNTIME + LINKS_RUNTIME)
    fill_the_cache()
    assert host.run(bytes(path), 0) == 0
    assert not cache_is_small()


def test_a_library_without_the_c_runtimes_start_files_is_served(tmp_path):
    unipool.install()
    fill_the_cache()
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER, "-nostartfiles")
    assert CDLL(path).work() == 0


def test_a_forked_child_that_has_loaded_the_driver_serves_a_library_without_start_files(tmp_path):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER, "-nostartfiles")
    source = f"""import ctypes, os, unipool; unipool.install()
if not os.fork():
    unipool.stats(), ctypes.CDLL("{path}"), print(unipool.stats().cache_limit, flush=True)
    os._exit(0)
os.wait()"""
    assert output(program(source)) == f"{CARD * 3 // 100}\n"


def test_a_library_that_an_empty_entry_of_the_search_path_finds_is_seen(tmp_path):
    build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    source = f"""import ctypes, os, unipool; unipool.install(); os.chdir('{tmp_path}')
ctypes.CDLL("libsolver.so"); print(unipool.stats().cache_limit)"""
    search_path = f"{STAND_IN['LD_LIBRARY_PATH']}:"
    assert output(program(source, LD_LIBRARY_PATH=search_path)) == f"{CARD * 3 // 100}\n"


def test_an_extension_that_is_imported_after_the_frees_is_served(tmp_path, monkeypatch):
    source = f"""#include <Python.h>
        {LOOKS_UP_DRIVER}
        static int run(PyObject *self) {{ return PyModule_AddIntConstant(self, "got", work()); }}
        static PyModuleDef_Slot slots[] = {{{{Py_mod_exec, run}}, {{0}}}};
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "solver", .m_slots = slots}};
        PyObject *PyInit_solver(void) {{ return PyModuleDef_Init(&module); }}"""
    build_library(tmp_path / "solver.so", source, f"-I{sysconfig.get_path('include')}")
    monkeypatch.syspath_prepend(tmp_path)
    unipool.install()
    fill_the_cache()
    assert not cache_is_small()
    assert importlib.import_module("solver").got == 0


def test_a_library_whose_file_is_gone_is_served(tmp_path):
    solver = CDLL(path := build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER))
    os.remove(path)
    unipool.install()
    fill_the_cache()
    assert solver.work() == 0


@pytest.mark.parametrize("source", [LINKS_DRIVER, LOOKS_UP_DRIVER], ids=["linked", "looked_up"])
def test_a_toolkit_library_is_served_beside_a_full_cache(tmp_path, source):
    unipool.install()
    fill_the_cache()
    assert CDLL(build_library(tmp_path / "libcufft.so.12", source, STAND_IN_DRIVER)).work() == 0
    assert not cache_is_small() and "cufft" not in unipool.stats().frameworks


@pytest.mark.parametrize("route", ["auto", "off"])
def test_a_toolkit_library_that_cannot_be_retried_is_served(tmp_path, route):
    toolkit = CDLL(build_library(tmp_path / "libcufft.so.12", RUNTIME))
    if route == "auto":
        use_device()
        toolkit.start()
    allocate = toolkit.cudaMalloc
    unipool.install(route=route)
    fill_the_cache()
    assert allocate(byref(c_void_p()), c_size_t(WANTED)) == 0


def test_a_library_that_is_only_loaded_is_seen_where_it_lay(tmp_path, monkeypatch):
    unipool.install()
    monkeypatch.chdir(tmp_path)
    plain = CDLL(f"./{build_library('libplain.so', 'int work(void) { return 7; }')}")
    monkeypatch.chdir("/")
    assert plain.work() == 7 and not cache_is_small()
    CDLL(build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER))
    assert cache_is_small()


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("cuMemAlloc_v2", [c_size_t(WANTED)]),
        ("cuMemAllocAsync", [c_size_t(WANTED), None]),
        ("cuMemAllocAsync_ptsz", [c_size_t(WANTED), None]),
        ("cuMemAllocPitch_v2", [byref(c_size_t()), c_size_t(1024), c_size_t(WANTED // 1024), 4]),
    ],
)
def test_ctypes_is_served_beside_a_full_cache_until_the_card_is_full(call, arguments):
    unipool.install()
    fill_the_cache()
    allocate = getattr(CDLL("libcuda.so.1"), call)
    assert allocate(byref(c_void_p()), *arguments) == 0
    assert allocate(byref(c_void_p()), *arguments) == 2
    assert not cache_is_small()


def test_a_kernel_that_ctypes_launches_finds_room_for_its_stack():
    unipool.install()
    fill_the_cache()
    launch = CDLL("libcuda.so.1").cuLaunchCooperativeKernel
    assert launch((c_size_t * 3)(WANTED), *[1] * 7, None, None) == 0
    assert not cache_is_small()


def test_without_routing_the_lookup_of_a_launch_leaves_the_cache_its_room():
    unipool.install(route="off")
    assert CDLL("libcuda.so.1").cuLaunchCooperativeKernel
    assert not cache_is_small()


@pytest.mark.parametrize("through_ctypes", [False, True])
@pytest.mark.parametrize("started", ["first", "later", "excluded"])
def test_users_of_the_shared_runtime_are_served(tmp_path, started, through_ctypes):
    runtime = build_library(tmp_path / "libcudart.so.99", RUNTIME)
    solver = build_library(tmp_path / "libsolver.so", LINKS_RUNTIME, runtime)
    if started == "first":
        use_device()
        CDLL(runtime).start()
    unipool.install(exclude="cudart" if started == "excluded" else None)
    fill_the_cache()
    if through_ctypes:
        assert CDLL(runtime).cudaMalloc(byref(c_void_p()), c_size_t(WANTED)) == 0
    else:
        assert CDLL(solver).work() == 0
    assert cache_is_small() == (started != "later")


@pytest.mark.parametrize("route", ["auto", "off"])
def test_a_function_that_ctypes_looked_up_first_is_served(route):
    allocate = CDLL("libcuda.so.1")["cuMemAlloc_v2"]
    unipool.install(route=route)
    fill_the_cache()
    assert allocate(byref(c_void_p()), c_size_t(WANTED)) == 0
    assert cache_is_small() == (route == "off")


def test_cffi_is_served_beside_a_full_cache():
    unipool.install()
    ffi = importlib.import_module("cffi").FFI()
    ffi.cdef("int cuMemAlloc_v2(void **, size_t);")
    fill_the_cache()
    assert ffi.dlopen("libcuda.so.1").cuMemAlloc_v2(ffi.new("void **"), WANTED) == 0
    assert not cache_is_small()


def cffis_driver(kind, tmp_path, monkeypatch):
    ffi = importlib.import_module("cffi").FFI()
    ffi.cdef("int cuMemAlloc_v2(void **, size_t); int cuMemGetInfo_v2(void *, void *);")
    if kind == "generated":
        ffi.set_source("solver", None)
        ffi.compile(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        ffi = importlib.import_module("solver").ffi
    return ffi, ffi.dlopen("libcuda.so.1")


@pytest.mark.parametrize("kind", ["cdef", "generated"])
@pytest.mark.parametrize("first", ["cuMemAlloc_v2", "cuMemGetInfo_v2"])
def test_a_function_that_cffi_looked_up_first_is_served(kind, first, tmp_path, monkeypatch):
    ffi, cuda = cffis_driver(kind, tmp_path, monkeypatch)
    getattr(cuda, first)
    unipool.install()
    fill_the_cache()
    assert cuda.cuMemAlloc_v2(ffi.new("void **"), WANTED) == 0
    assert cache_is_small() == (first == "cuMemAlloc_v2")


def test_cffi_is_served_in_a_runtime_that_is_not_routed(tmp_path):
    ffi = importlib.import_module("cffi").FFI()
    ffi.cdef("void start(void); int cudaMalloc(void **, size_t);")
    runtime = ffi.dlopen(str(build_library(tmp_path / "libcudart.so.99", RUNTIME)))
    use_device()
    runtime.start()
    unipool.install()
    fill_the_cache()
    assert not cache_is_small()
    assert runtime.cudaMalloc(ffi.new("void **"), WANTED) == 0


@pytest.mark.parametrize("first", [False, True])
def test_a_ctypes_prototype_is_served(first):
    look_up = partial(CFUNCTYPE(c_int, c_void_p, c_size_t), ("cuMemAlloc_v2", CDLL("libcuda.so.1")))
    allocate = look_up() if first else None
    unipool.install()
    fill_the_cache()
    assert (allocate or look_up())(byref(c_void_p()), WANTED) == 0
    assert not cache_is_small()


def test_a_function_in_a_librarys_constant_table_is_left_alone(tmp_path):
    source = "static int seven(void) { return 7; } int (*const table)(void) = seven;"
    seven = CFUNCTYPE(c_int).in_dll(CDLL(build_library(tmp_path / "libtable.so", source)), "table")
    unipool.install()
    assert seven() == 7


def test_a_function_that_was_frozen_first_is_served():
    allocate = CDLL("libcuda.so.1").cuMemAlloc_v2
    gc.freeze()
    unipool.install()
    fill_the_cache()
    assert allocate(byref(c_void_p()), c_size_t(WANTED)) == 0


def test_a_freeze_before_the_driver_is_loaded_leaves_the_cache_its_room():
    source = "import ctypes, gc; gc.freeze(); import unipool; unipool.install()"
    assert output(program(f"{source}; print(unipool.stats().cache_limit)")) == f"{CARD}\n"


def test_ctypes_is_served_with_routing_off():
    unipool.install(route="off")
    fill_the_cache()
    driver("cuMemAlloc_v2", byref(c_void_p()), c_size_t(WANTED))


@on_each("", "jax-*", "numba-*", "rmm-*", "cupy-*", "onnxruntime-*")
def test_the_frameworks_own_libraries_leave_the_cache_its_room(release, caplog):
    caplog.set_level(logging.INFO, "unipool")
    unipool.install()
    name = release.name.partition("-")[0] if release else "cupy"
    pytest.importorskip({"numba": "numba.cuda"}.get(name, name))
    assert not caplog.text and not cache_is_small()


@pytest.mark.skipif(not (ROOT / ".cache/torch/2.16.0").exists(), reason="needs tools/test --all")
def test_pytorchs_own_libraries_leave_the_cache_its_room():
    source = """import unipool; unipool.install(); import torch; torch.cuda.init()
print(unipool.stats().cache_limit)"""
    assert output(program(source, **torch_stand_in())) == f"{CARD}\n"
