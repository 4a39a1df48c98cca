"""How the libraries that `route` names, and those that they bring, are examined."""

import importlib
import os
import resource
import shutil
import sys
from contextlib import nullcontext
from ctypes import CDLL, byref, c_size_t, c_void_p

import pytest
from helpers import (
    STAND_IN,
    MiB,
    build_library,
    output,
    program,
    use_device,
)
from outsider_helpers import (
    LINKS_RUNTIME,
    LOOKS_UP_DRIVER,
    RUNTIME,
    WANTED,
    cache_is_small,
    fill_the_cache,
)

import unipool
from unipool import _core

pytestmark = pytest.mark.isolated(**STAND_IN)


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


def test_a_library_in_a_refused_route_is_served_in_a_child_that_installs(tmp_path):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    source = f"""import contextlib, ctypes, os, unipool, unipool._stats
from outsider_helpers import fill_the_cache
unipool.install()
ctypes.CDLL("libcuda.so.1")
with contextlib.suppress(ValueError):
    unipool.install(route=["{path}", "typo"])
if not os.fork():
    unipool.install()
    fill_the_cache()
    os._exit(ctypes.CDLL("{path}").work())
print(os.wait()[1])"""
    assert output(program(source, PYTHONPATH=os.pathsep.join(sys.path))) == "0\n"


@pytest.mark.parametrize("exclude", ["none", "cudart"])
def test_a_library_whose_constructor_starts_the_runtime_is_served_unnamed(tmp_path, exclude):
    runtime = build_library(tmp_path / "libcudart.so.99", RUNTIME)
    source = f"""{LINKS_RUNTIME}
        void start(void);
        __attribute__((constructor)) static void begin(void) {{ start(); }}"""
    unipool.install(exclude=exclude)
    solver = CDLL(build_library(tmp_path / "libsolver.so", source, runtime))
    fill_the_cache()
    assert solver.work() == 0
    assert cache_is_small() == (exclude == "cudart")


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


@pytest.mark.parametrize("sites", [False, True])
@pytest.mark.parametrize("refused", [False, True])
def test_the_runtime_follows_the_options_in_force(tmp_path, refused, sites):
    runtime = build_library(tmp_path / "libcudart.so.99", RUNTIME)
    named = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER, "-Wl,--no-as-needed", runtime)
    unipool.install()
    with pytest.raises(ValueError) if refused else nullcontext():
        unipool.install(route="typo" if refused else named, exclude="cudart", sites=sites)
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


@pytest.mark.parametrize("sites", [False, True])
@pytest.mark.parametrize("installed_before", [False, True])
def test_a_named_library_leaves_the_cache_its_room(tmp_path, installed_before, sites):
    path = build_library(tmp_path / "libsolver.so", LOOKS_UP_DRIVER)
    if installed_before:
        unipool.install()
    other = build_library(tmp_path / "libother.so", LOOKS_UP_DRIVER)
    unipool.install(route=[path, other], sites=sites)
    fill_the_cache()
    assert CDLL(path).work() == 0
    assert not cache_is_small()
