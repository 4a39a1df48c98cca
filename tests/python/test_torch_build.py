"""The first-use build. A script fakes the compiler, except against real headers."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, build_library

from unipool._torch_build import (
    SECONDS_A_FAILURE_COUNTS,
    SOURCE,
    BuildError,
    Torch,
    source_arguments,
)

# A rank's first use, or with an argument the command. The variables stand for another machine.
BUILD = """
import ctypes, os, sys
from pathlib import Path
from unipool import _torch_build, cli
torch = _torch_build.Torch(Path("site/torch").absolute(), "2.11.0", "commit", True)
_torch_build.Torch.installed = lambda: torch
_torch_build.PREBUILT = Path("package").absolute()
if "LIBC" in os.environ:
    os.confstr = lambda _: os.environ["LIBC"]
if "LIBSTDCXX" in os.environ:
    ctypes.CDLL(os.environ["LIBSTDCXX"])
sys.exit(cli.main()) if sys.argv[1:] else print(_torch_build.find_or_build(torch))
"""
COMPILER = """#!/bin/sh
echo run >> runs
while [ "$1" != -o ]; do shift; done
printf half > "$2"; sleep "${DELAY:-0.1}"; cp "${OUTPUT:-whole.so}" "$2"
"""
FAULTS = [("absent.so", "does not compile"), ("unloadable.so", "undefined symbol: newer_runtime")]


def obey_modes():
    """Root gives up CAP_DAC_OVERRIDE for the program that it starts next."""
    drop_from_bounding_set, override = 24, 1
    ctypes.CDLL(None).prctl(drop_from_bounding_set, override, 0, 0, 0)


@pytest.fixture
def build(tmp_path):
    headers = tmp_path / "site/nvidia/cuda_runtime/include"
    headers.mkdir(parents=True)
    (headers / "cuda_runtime_api.h").touch()
    (tmp_path / "compiler").write_text(COMPILER)
    (tmp_path / "compiler").chmod(0o755)
    build_library(tmp_path / "whole.so", "int whole(void) { return 1; }")
    build_library(tmp_path / "unloadable.so", "extern int newer_runtime; int *p = &newer_runtime;")
    base = {
        "CXX": "./compiler",
        "HOME": str(tmp_path / "my home"),
        "XDG_CACHE_HOME": "",
        "TMPDIR": str(tmp_path),
    }

    def start(*arguments, **variables):
        return subprocess.Popen(
            [sys.executable, "-c", BUILD, *arguments],
            cwd=tmp_path,
            env=os.environ | base | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=obey_modes,
        )

    return start


def built(process):
    printed, errors = process.communicate()
    assert process.returncode == 0, errors
    assert b"whole" in Path(printed.strip()).read_bytes()
    return Path(printed.strip()), errors


def refused(process):
    printed, errors = process.communicate()
    assert (process.returncode, printed) == (1, "")
    return errors.splitlines()[-1]


def runs(folder):
    return (folder / "runs").read_text().count("run")


def test_eight_ranks_build_once_and_one_says_so(build, tmp_path):
    paths, messages = zip(*map(built, [build() for _ in range(8)]), strict=True)
    assert set(paths) == {built(build())[0]}
    assert runs(tmp_path) == 1
    assert "".join(messages).count("compiling once for torch 2.11.0") == 1


@pytest.mark.parametrize(("output", "cause"), FAULTS)
def test_eight_ranks_fail_once_and_the_command_tries_again(build, tmp_path, output, cause):
    folder = {"UNIPOOL_BUILD_DIR": str(tmp_path / "shared")}
    for rank in [build(OUTPUT=output, **folder) for _ in range(8)]:
        assert cause in refused(rank)
    assert runs(tmp_path) == 1
    assert cause in refused(build("build", OUTPUT=output, **folder))
    assert built(build("build", **folder))[0] == built(build(**folder))[0]
    assert runs(tmp_path) == 3


def test_a_failure_counts_only_briefly_and_against_its_compiler(build, tmp_path):
    refused(build(OUTPUT="absent.so"))
    (log,) = tmp_path.glob("my home/.cache/unipool/*.log")
    assert "absent.so" in log.read_text()
    built(build(CXX="./compiler -other"))[0].unlink()
    assert str(log) in refused(build())
    os.utime(log, (0, time.time() - SECONDS_A_FAILURE_COUNTS - 1))
    built(build())


def test_machines_that_share_a_home_each_have_a_build_for_their_runtimes(build, tmp_path):
    machines = [{"LIBC": "glibc 2.28"}, {"LIBC": "glibc 2.39"}]
    for version in ("25", "33"):
        runtime = build_library(tmp_path / f"libstdc++.so.6.0.{version}", "")
        machines.append({"LIBC": "glibc 2.28", "LIBSTDCXX": str(runtime)})
    paths = {built(build(**machine))[0] for machine in machines * 2}
    assert len(paths) == runs(tmp_path) == 4


def test_an_images_build_serves_other_runtimes_if_it_loads(build, tmp_path):
    path = built(build("build", LIBC="glibc 2.28"))[0]
    assert built(build(LIBC="glibc 2.39", CXX="absent"))[0] == path


@pytest.mark.parametrize("arguments", [[], ["build"]])
def test_what_does_not_load_is_built_again(build, tmp_path, arguments):
    path = built(build(*arguments))[0]
    for content in (b"", path.read_bytes()[:2000], (tmp_path / "unloadable.so").read_bytes()):
        path.write_bytes(content)
        assert built(build(*arguments))[0] == path
    assert runs(tmp_path) == 4


def test_eight_ranks_pass_over_a_bad_build_in_a_read_only_home(build, tmp_path):
    path = built(build())[0]
    path.write_bytes((tmp_path / "unloadable.so").read_bytes())
    for each in (*path.parent.iterdir(), path.parent):
        each.chmod(0o555)
    if not subprocess.run(["test", "-w", path], preexec_fn=obey_modes).returncode:
        pytest.skip("modes do not bind this user")
    for rank in [build(OUTPUT="absent.so") for _ in range(8)]:
        assert "does not compile" in refused(rank)
    assert runs(tmp_path) == 2
    (log,) = tmp_path.glob("unipool-*/*.log")
    log.unlink()
    folders = {built(rank)[0].parent for rank in [build() for _ in range(8)]}
    assert (folders, runs(tmp_path)) == ({log.parent}, 3)


def test_a_killed_build_leaves_nothing_in_the_way(build, tmp_path):
    victim = build(DELAY="60")
    while not list(tmp_path.glob("my home/.cache/unipool/*/*.so")):
        assert victim.poll() is None
        time.sleep(0.02)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert built(build())[0].parent == tmp_path / "my home/.cache/unipool"


def test_a_read_only_home_falls_back_to_a_folder_that_only_we_can_write(build, tmp_path):
    folder = built(build(HOME="/proc/nobody"))[0].parent
    assert folder == tmp_path / f"unipool-{os.getuid()}"
    folder.chmod(0o777)
    assert "UNIPOOL_BUILD_DIR" in build(HOME="/proc/nobody").communicate()[1]


@pytest.mark.parametrize(("compiler", "advice"), [("false", ".log"), ("absent", "install g++")])
def test_a_failure_says_what_to_do(build, compiler, advice):
    assert advice in build(CXX=compiler).communicate()[1].splitlines()[-1]


def test_each_torch_build_has_its_own_binary():
    builds = [
        ("2.6.0", "a", True),
        ("2.6.0", "a", False),
        ("2.6.0", "b", True),
        ("2.7.0", "a", True),
    ]
    assert len({Torch(ROOT, *build).file_name() for build in builds}) == 4
    with pytest.raises(BuildError, match="not supported"):
        Torch(ROOT, "2.5.1", "a", True).compile_flags()


@pytest.mark.parametrize("site", sorted(ROOT.glob(".cache/torch/*")), ids=lambda site: site.name)
def test_the_subclass_compiles_against_a_wheels_headers_with_no_toolkit(site, tmp_path):
    flags = Torch(site / "torch", site.name, "", True).compile_flags()
    assert f"-isystem{site}" in flags[-2]
    checks = ["-fsyntax-only", "-Wall", "-Werror", "-MD", "-MF", tmp_path / "headers"]
    command = ["c++", *flags, *checks, *source_arguments()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, [line for line in result.stderr.splitlines() if "error" in line]
    assert (
        str(SOURCE / "lib/frameworks/torch/crt/host_defines.h")
        in (tmp_path / "headers").read_text()
    )
