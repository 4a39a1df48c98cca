"""The libraries that `route` names, and those that they bring."""

import importlib
from contextlib import nullcontext
from ctypes import CDLL, byref, c_size_t, c_void_p

import pytest
from helpers import MiB, build_library, use_device
from retry_helpers import FULL_CACHE, LOOKS_UP_DRIVER, RUNTIME, WANTED, fill_the_cache

import unipool
from unipool import _core

pytestmark = pytest.mark.isolated(**FULL_CACHE)


@pytest.mark.parametrize("order", [1, -1])
def test_a_named_library_may_bring_another_named_one(tmp_path, order):
    brought = build_library(tmp_path / "libhelper.so", LOOKS_UP_DRIVER)
    named = build_library(tmp_path / "libsolver.so", RUNTIME, "-Wl,--no-as-needed", brought)
    unipool.install()
    unipool.install(route=[named, brought][::order])
    use_device()
    assert CDLL(brought).work() == 0 and unipool.stats().frameworks["helper"] >= WANTED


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


def test_a_listed_library_that_is_named_is_routed(tmp_path):
    path = build_library(tmp_path / "libcufft.so.12", LOOKS_UP_DRIVER)
    unipool.install(route=path)
    use_device()
    assert CDLL(path).work() == 0 and unipool.stats().frameworks["cufft"] >= WANTED


def test_a_routed_library_stays_routed_after_later_loads(tmp_path):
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
    later = CDLL(build_library(folder / "liblater.so", LOOKS_UP_DRIVER))
    fill_the_cache()
    assert later.work() == 0
