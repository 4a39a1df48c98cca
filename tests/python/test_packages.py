"""What is shipped, used from outside the checkout as its users would."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import FAKE_DRIVER, ROOT, command, output, python

import unipool

PACKAGE = Path(unipool.library_path()).parent
EXAMPLE = ROOT / "docs/examples/c"
SAYS = "1048576 bytes allocated"


def run(*words, cwd=None, **variables):
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, words)]
    return output(subprocess.run(words, cwd=cwd, capture_output=True, text=True))


@pytest.mark.parametrize(
    "library",
    [PACKAGE / "libunipool.so", ROOT / "bazel-bin/lib/libunipool.so"],
    ids=["pip", "bazel"],
)
def test_the_library_exports_the_released_names_and_needs_only_libc(library):
    symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    private = re.compile(r"unipool_adapter_\w+@@UNIPOOL_PRIVATE|UNIPOOL_[\w.]+(@@.*)?")
    released = (Path(__file__).parent / "data/exports.txt").read_text().split()
    assert sorted(name for name in symbols if not private.fullmatch(name)) == released
    dynamic = run("readelf", "-d", library)
    assert "soname: [libunipool.so]" in dynamic
    assert all(
        re.match(r"lib(c|dl|pthread)\.|ld-", name)
        for name in re.findall(r"library: \[(.*)]", dynamic)
    )


@pytest.mark.parametrize("language", [["cc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]])
@pytest.mark.parametrize("streams", ["-DLEGACY", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"])
def test_headers_compile_and_structs_keep_their_layout(language, streams):
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    run(*language, streams, *warnings, f"-I{PACKAGE / 'include'}", ROOT / "tests/consumer/layout.c")


def test_every_version_number_agrees():
    for name in ("pyproject.toml", "MODULE.bazel", "lib/python/unipool/unipool.pc"):
        assert (
            re.search(r"(?i)version\W+([\d.]+)", (ROOT / name).read_text())[1]
            == unipool.__version__
        )


@pytest.mark.parametrize("mode", [[], ["--workspace"]], ids=["bzlmod", "workspace"])
def test_a_bazel_consumer_builds_and_runs_the_example(tmp_path, mode):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    for name in ("MODULE.bazel", "WORKSPACE"):
        (tmp_path / name).write_text((EXAMPLE / name).read_text().replace("../../..", str(ROOT)))
    bazel = [ROOT / "tools/bazel", *mode]
    try:
        run(*bazel, "build", "//:example", cwd=tmp_path)
        assert SAYS in run(tmp_path / "bazel-bin/example", **FAKE_DRIVER)
    finally:
        run(*bazel, "clean", "--expunge", cwd=tmp_path)


def test_a_binary_that_links_the_library_and_runs_python_has_one_pool(tmp_path):
    from sysconfig import get_config_var, get_path

    linked = (ROOT / "bazel-bin/lib").resolve()
    libdir = get_config_var("LIBDIR")
    run(
        "cc",
        ROOT / "tests/consumer/embeds_python.c",
        "-o",
        tmp_path / "binary",
        f"-I{ROOT / 'include'}",
        f"-I{get_path('include')}",
        f"-L{linked}",
        "-lunipool",
        f"-Wl,-rpath,{linked}:{libdir}",
        f"-L{libdir}",
        f"-L{get_config_var('LIBPL')}",
        f"-lpython{get_config_var('LDVERSION')}",
        "-rdynamic",
        *get_config_var("LIBS").split(),
        "-lm",
    )
    printed = run(
        tmp_path / "binary", PYTHONPATH=PACKAGE.parent, PYTHONHOME=sys.base_prefix, **FAKE_DRIVER
    )
    assert printed.split() == ["1000", str(linked / "libunipool.so"), "1", "3000"]


def test_cmake_and_pkg_config_find_the_installed_package(tmp_path):
    folder = output(command("path")).strip()
    run("cmake", "-S", EXAMPLE, "-B", tmp_path, f"-Dunipool_DIR={folder}")
    run("cmake", "--build", tmp_path)
    flags = run("pkg-config", "--cflags", "--libs", "unipool", PKG_CONFIG_PATH=folder).split()
    run("cc", EXAMPLE / "example.c", *flags, "-o", tmp_path / "second")
    for binary in ("example", "second"):
        assert SAYS in run(tmp_path / binary, **FAKE_DRIVER)


def check_that_pip_installs(wanted, folder):
    options = ["--no-index", "--no-build-isolation", "--target", folder]
    output(python("-m", "pip", "install", *options, wanted, CUDA_HOME=""))
    check = "import unipool, unipool._cupy_allocator;"
    check += "print(unipool.library_path(), unipool.stats().device_total)"
    printed = output(python("-c", check, cwd=folder, **FAKE_DRIVER))
    assert printed.split() == [str(folder / "unipool/libunipool.so"), str(2 << 30)]


def test_the_sdist_makes_a_manylinux_abi3_wheel_that_installs_with_the_headers(tmp_path):
    run(ROOT / "tools/build_packages", tmp_path / "dist", PYTHON=sys.executable)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert "-cp310-abi3-manylinux" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert "unipool/include/unipool/unipool.h" in names
    assert sorted(name for name in names if ".so" in name) == [
        "unipool/_cupy_allocator.abi3.so",
        "unipool/_cupy_copies.abi3.so",
        "unipool/_cupy_pinned.abi3.so",
        "unipool/_frames.abi3.so",
        "unipool/libunipool.so",
        "unipool/libunipool_tensorflow.so",
    ]
    assert {"unipool-ipc.pth", "unipool-tensorflow.pth"} <= set(names)
    check_that_pip_installs(wheel, tmp_path / "site")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_pip_installs_it_from_git(tmp_path):
    check_that_pip_installs(f"git+{ROOT.as_uri()}", tmp_path)
