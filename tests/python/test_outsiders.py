"""Code that allocates by itself gets the memory that the frameworks have freed, with no option."""

import importlib
import logging
import os
import resource
import shutil
import sys
import sysconfig
import time
from contextlib import nullcontext
from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_size_t, c_void_p
from types import ModuleType

import pytest
from helpers import (
    PLUGIN_HOST,
    ROOT,
    STAND_IN,
    STAND_IN_DRIVER,
    MiB,
    build_library,
    driver,
    output,
    program,
    torch_stand_in,
    use_device,
)
from versions import on_each

import unipool
from unipool import _core

CARD = 2048 * MiB
WANTED = CARD * 6 // 10
pytestmark = pytest.mark.isolated(**STAND_IN)

LINKS_DRIVER = f"""int cuMemAlloc_v2(void *, unsigned long);
    int work(void) {{ void *ptr; return cuMemAlloc_v2(&ptr, {WANTED}); }}"""
# As a static runtime does.
LOOKS_UP_DRIVER = f"""#include <dlfcn.h>
    int work(void) {{
      int (*find)(const char *, void *, int, long, void *), (*take)(void *, long, void *);
      find = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
      find("cuMemAllocAsync", &take, 12000, 0, 0);
      void *ptr;
      return take(&ptr, {WANTED}, 0);
    }}"""
RUNTIME = """#include <dlfcn.h>
    static int (*take)(void *, unsigned long);
    void start(void) { if (!take) take = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2"); }
    int cudaMalloc(void *ptr, unsigned long size) { return start(), take(ptr, size); }"""
LINKS_RUNTIME = f"""int cudaMalloc(void *, unsigned long);
    int work(void) {{ void *ptr; return cudaMalloc(&ptr, {WANTED}); }}"""


def fill_the_cache():
    """The weights keep the pool from being nearly empty, which would give everything back."""
    use_device()
    _core.allocate(CARD // 5, 0, 0)
    _core.free(_core.allocate(WANTED, 0, 0), 0)
    driver("cuCtxSynchronize")


def cache_is_small():
    return unipool.stats().cache_limit == CARD * 3 // 100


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


def test_constructors_run_in_their_own_order(tmp_path):
    def link(name, *needed):
        source = f"""#include <stdio.h>
            __attribute__((constructor)) static void start(void) {{ puts("{name}"); }}"""
        return build_library(tmp_path / name, source, "-Wl,--no-as-needed", *needed)

    top = link("libtop.so", link("libcufft.so.12"), link("libcudart.so.99"), link("libbase.so"))
    load = f"import ctypes; ctypes.CDLL('{top}')"
    assert output(program(f"import unipool; unipool.install(); {load}")) == output(program(load))


def test_a_load_outlasts_a_callback_that_needs_the_gil(tmp_path):
    unipool.install()
    fill_the_cache()
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    callback = CFUNCTYPE(None, c_void_p)(lambda _: time.sleep(0.2))
    driver("cuLaunchHostFunc", None, callback, None)
    assert CDLL(path).work() == 0


@pytest.mark.parametrize("name", ["libplain.so", "libavutil.so"])
def test_a_load_suits_a_small_stack_and_leaves_no_error_and_is_not_cancelled(tmp_path, name):
    source = """#include <dlfcn.h>
        #include <limits.h>
        #include <pthread.h>
        static void *load(void *path) {
          pthread_cancel(pthread_self());
          return dlopen(path, RTLD_NOW) && !dlerror() ? path : 0;
        }
        int run(char *path) {
          pthread_t thread;
          pthread_attr_t small;
          void *result = 0;
          pthread_attr_init(&small);
          pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
          pthread_create(&thread, &small, load, path);
          return !pthread_join(thread, &result) && result == path;
        }"""
    host = build_library(tmp_path / "libhost.so", source, "-pthread", "-Wl,-z,now")
    path = bytes(build_library(tmp_path / name, "int plain;"))
    run = f"unipool.install(); print(ctypes.CDLL('{host}').run({path}))"
    assert output(program(f"import ctypes, unipool; {run}", LD_LIBRARY_PATH="")) == "1\n"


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


def test_a_forked_child_that_has_loaded_the_driver_serves_a_library_without_start_files(tmp_path):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER, "-nostartfiles")
    source = f"""import ctypes, os, unipool; unipool.install()
if not os.fork():
    unipool.stats(), ctypes.CDLL("{path}"), print(unipool.stats().cache_limit, flush=True)
    os._exit(0)
os.wait()"""
    assert output(program(source)) == f"{CARD * 3 // 100}\n"


@pytest.mark.parametrize("name", ["libplain.so", "libnccl.so.2", "libcudart.so.99"])
def test_a_load_in_a_fork_handler_does_not_wait_for_its_own_fork(tmp_path, name):
    """The host replaces the C library's sleep, and counts the calls."""
    path = build_library(tmp_path / name, RUNTIME)
    rewritten = build_library(tmp_path / "libcufft.so.12", RUNTIME)
    source = f"""#include <dlfcn.h>
        #include <pthread.h>
        #include <unistd.h>
        int sleeps;
        int nanosleep(const struct timespec *time, struct timespec *left) {{ return sleeps++, 0; }}
        static void load(void) {{ alarm(20), dlopen("{path}", RTLD_NOW); }}
        __attribute__((constructor)) static void start(void) {{ pthread_atfork(0, 0, load); }}"""
    host = build_library(tmp_path / "libhost.so", source, "-pthread")
    source = f"""import ctypes, os, unipool; unipool.install(); ctypes.CDLL("{rewritten}")
sleeps = ctypes.c_int.in_dll(ctypes.CDLL("{host}"), "sleeps")
before = sleeps.value
if not os.fork():
    os._exit(sleeps.value > before)
print(os.wait()[1])"""
    assert output(program(source, LD_PRELOAD=str(host))) == "0\n"


def test_a_library_that_an_empty_entry_of_the_search_path_finds_is_seen(tmp_path):
    build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    source = f"""import ctypes, os, unipool; unipool.install(); os.chdir('{tmp_path}')
ctypes.CDLL("libsolver.so"); print(unipool.stats().cache_limit)"""
    search_path = f"{STAND_IN['LD_LIBRARY_PATH']}:"
    assert output(program(source, LD_LIBRARY_PATH=search_path)) == f"{CARD * 3 // 100}\n"


@pytest.mark.parametrize("installed_before", [False, True])
def test_a_library_in_a_refused_route_is_served(tmp_path, installed_before):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    if installed_before:
        unipool.install()
    with pytest.raises(ValueError):
        unipool.install(route=[path, "typo"])
    unipool.install()
    fill_the_cache()
    assert CDLL(path).work() == 0


def test_what_a_named_library_brings_with_it_is_served(tmp_path):
    brought = build_library(tmp_path / "libhelper.so", LOOKS_UP_DRIVER)
    named = build_library(tmp_path / "libsolver.so", RUNTIME, "-Wl,--no-as-needed", brought)
    unipool.install()
    fill_the_cache()
    _core.check(_core.library.unipool_route(bytes(named)))
    assert cache_is_small()


@pytest.mark.parametrize("order", [1, -1])
def test_a_named_library_may_bring_another_named_one(tmp_path, order):
    brought = build_library(tmp_path / "libhelper.so", LOOKS_UP_DRIVER)
    named = build_library(tmp_path / "libsolver.so", RUNTIME, "-Wl,--no-as-needed", brought)
    unipool.install()
    unipool.install(route=[named, brought][::order])
    assert not cache_is_small()


@pytest.mark.parametrize("refused", [False, True])
def test_the_runtime_follows_the_options_in_force(tmp_path, refused):
    runtime = build_library(tmp_path / "libcudart.so.99", RUNTIME)
    named = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER, "-Wl,--no-as-needed", runtime)
    unipool.install()
    with pytest.raises(ValueError) if refused else nullcontext():
        unipool.install(route="typo" if refused else named, exclude="cudart")
    use_device()
    assert CDLL(runtime).cudaMalloc(byref(c_void_p()), c_size_t(MiB)) == 0
    assert ("cudart" in unipool.stats().frameworks) == refused


@pytest.mark.parametrize("options", [{"route": "off"}, {"exclude": "cudart"}])
def test_a_refused_install_does_not_route_the_runtime(tmp_path, options):
    runtime = build_library(tmp_path / "libcudart.so.99", RUNTIME)
    named = build_library(tmp_path / "libsolver.so", "int plain;", "-Wl,--no-as-needed", runtime)
    unipool.install(**options)
    with pytest.raises(ValueError, match="typo"):
        unipool.install(route=[named, "typo"], exclude="none")
    use_device()
    assert CDLL(runtime).cudaMalloc(byref(c_void_p()), c_size_t(MiB)) == 0
    assert "cudart" not in unipool.stats().frameworks


def test_what_a_named_library_brings_is_not_read_again_for_each_of_the_rest(tmp_path):
    def faults_with(count):
        """Each reading maps the file afresh."""
        (folder := tmp_path / str(count)).mkdir()
        brought = [shutil.copy(plain, folder / f"libplain{each}.so") for each in range(count)]
        named = build_library(folder / "libsolver.so", RUNTIME, "-Wl,--no-as-needed", *brought)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        unipool.install(route=named)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    plain = build_library(tmp_path / "libplain.so", "int plain;")
    unipool.install()
    assert faults_with(80) < 6 * faults_with(20)


def test_a_named_library_whose_file_is_gone_leaves_the_cache_its_room(tmp_path):
    CDLL(path := build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER))
    os.remove(path)
    unipool.install(route="solver")
    assert not cache_is_small()


def test_a_later_library_with_a_routed_ones_name_is_served(tmp_path):
    CDLL(build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER))
    unipool.install(route="solver")
    fill_the_cache()
    assert CDLL(build_library(tmp_path / "libsolver-cuda.so", LOOKS_UP_DRIVER)).work() == 0


def test_a_routed_library_stays_routed_when_it_is_examined_again(tmp_path):
    unipool.install()
    use_device()
    toolkit = CDLL(path := build_library(tmp_path / "libcufft.so.12", LOOKS_UP_DRIVER))
    _core.check(_core.library.unipool_route(bytes(path)))
    broken = build_library(tmp_path / "libbroken.so", "int lost(); int f() { return lost(); }")
    for _ in range(5):  # the loader counts these, and lists none
        with pytest.raises(OSError):
            CDLL(broken)
    CDLL(build_library(tmp_path / "libplain.so", "int plain;"))
    assert toolkit.work() == 0 and unipool.stats().frameworks["cufft"] >= WANTED


def test_a_named_package_may_load_its_libraries_through_cffi_or_later(tmp_path, monkeypatch):
    (folder := tmp_path / "solver").mkdir()
    path = build_library(folder / "libwork.so", LOOKS_UP_DRIVER)
    (folder / "__init__.py").write_text(f"import cffi; work = cffi.FFI().dlopen('{path}')")
    monkeypatch.syspath_prepend(tmp_path)
    use_device()
    importlib.import_module("_cffi_backend")
    unipool.install(route="solver")
    importlib.import_module("solver")
    fill_the_cache()
    assert CDLL(build_library(folder / "liblater.so", LOOKS_UP_DRIVER)).work() == 0
    assert not cache_is_small()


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


def test_lazy_modules_and_stubs_are_not_woken(tmp_path):
    class Sleeper(ModuleType):
        def __getattribute__(self, name):
            woken.append(name)
            raise ImportError(name)

    woken = []
    unipool.install()
    sys.modules.update(triton=Sleeper("triton"), jaxlib=object(), llvmlite=None)
    CDLL(build_library(tmp_path / "libplain.so", "int plain;"))
    del sys.modules["triton"]
    assert not woken and not cache_is_small()


def test_ctypes_works_while_python_shuts_down():
    source = """import ctypes, os, unipool
class Handle:
    def __del__(self, libc=ctypes.CDLL(None)): libc.puts(b"closed")
unipool.install()
os.handle = Handle()"""
    assert output(program(source)) == "closed\n"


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


def test_ctypes_is_served_with_routing_off():
    unipool.install(route="off")
    fill_the_cache()
    driver("cuMemAlloc_v2", byref(c_void_p()), c_size_t(WANTED))


@pytest.mark.parametrize("installed_before", [False, True])
def test_a_named_library_leaves_the_cache_its_room(tmp_path, installed_before):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    if installed_before:
        unipool.install()
    unipool.install(route=[path, build_library(tmp_path / "libother.so", LOOKS_UP_DRIVER)])
    fill_the_cache()
    assert CDLL(path).work() == 0
    assert not cache_is_small()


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
