"""Examining libraries does not disturb the program that loads them."""

import os
import sys
import threading
import time
from ctypes import CDLL, CFUNCTYPE, c_void_p
from types import ModuleType

import pytest
from helpers import (
    STAND_IN,
    build_library,
    driver,
    output,
    program,
)
from outsider_helpers import LOOKS_UP_DRIVER, RUNTIME, cache_is_small, fill_the_cache

import unipool

pytestmark = pytest.mark.isolated(**STAND_IN)


def test_constructors_run_in_their_own_order(tmp_path):
    def link(name, *needed):
        source = f"""#include <stdio.h>
            __attribute__((constructor)) static void start(void) {{ puts("{name}"); }}"""
        return build_library(tmp_path / name, source, "-Wl,--no-as-needed", *needed)

    top = link("libtop.so", link("libcufft.so.12"), link("libcudart.so.99"), link("libbase.so"))
    load = f"import ctypes; ctypes.CDLL('{top}')"
    assert output(program(f"import unipool; unipool.install(); {load}")) == output(program(load))


def test_a_load_does_not_wait_for_ever_for_a_busy_device(tmp_path):
    unipool.install()
    fill_the_cache()
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    opened = threading.Event()
    hold = CFUNCTYPE(None, c_void_p)(lambda _: opened.wait(20))
    driver("cuLaunchHostFunc", None, hold, None)
    start = time.monotonic()
    CDLL(path)
    assert time.monotonic() - start < 15 and cache_is_small()
    opened.set()
    driver("cuCtxSynchronize")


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


@pytest.mark.parametrize("install", ["", "import unipool; unipool.install()"])
@pytest.mark.parametrize("name", ["libcudnn.so.9", "libcudart.so.99"])
def test_a_fork_may_wait_for_a_thread_that_is_loading(tmp_path, name, install):
    """The host holds a mutex around its loads, and takes it before a fork."""
    path = build_library(tmp_path / name, RUNTIME)
    source = f"""#include <dlfcn.h>
        #include <pthread.h>
        static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        _Atomic int loading, forking;
        static void take(void) {{ forking = 1, pthread_mutex_lock(&mutex); }}
        static void give(void) {{ pthread_mutex_unlock(&mutex); }}
        __attribute__((constructor)) static void start(void) {{ pthread_atfork(take, give, give); }}
        void load(void) {{
          pthread_mutex_lock(&mutex), loading = 1;
          while (!forking) {{}}
          dlopen("{path}", RTLD_NOW), give();
        }}"""
    host = build_library(tmp_path / "libhost.so", source, "-pthread")
    source = f"""import ctypes, os, signal, threading
host = ctypes.CDLL("{host}")
{install}
signal.alarm(30)
threading.Thread(target=host.load).start()
while not ctypes.c_int.in_dll(host, "loading").value:
    pass
if not os.fork():
    os._exit(0)
print(os.wait()[1])"""
    assert output(program(source)) == "0\n"


def test_a_load_in_a_fork_handler_makes_no_driver_call(tmp_path):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    source = f"""#include <dlfcn.h>
        #include <pthread.h>
        static void load(void) {{ dlopen("{path}", RTLD_NOW); }}
        __attribute__((constructor)) static void start(void) {{ pthread_atfork(0, 0, load); }}"""
    unipool.install()
    CDLL(build_library(tmp_path / "libhost.so", source, "-pthread"))
    fill_the_cache()
    calls = CDLL("libcuda.so.1").fake_cuda_calls
    before = calls(None)
    if not (child := os.fork()):
        os._exit(calls(None) > before)
    assert os.waitpid(child, 0)[1] == 0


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
