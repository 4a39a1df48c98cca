"""The first-use build. A script fakes the compiler, except against real headers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT

from unipool._torch_build import SOURCE, BuildError, Torch, source_arguments

BUILD = """
from pathlib import Path
from unipool._torch_build import Torch, find_or_build
print(find_or_build(Torch(Path("site/torch").absolute(), "2.11.0", "commit", True)))
"""
COMPILER = """#!/bin/sh
echo run >> runs
while [ "$1" != -o ]; do shift; done
printf half > "$2"; sleep "${DELAY:-0.3}"; printf whole > "$2"
"""


@pytest.fixture
def build(tmp_path):
    headers = tmp_path / "site/nvidia/cuda_runtime/include"
    headers.mkdir(parents=True)
    (headers / "cuda_runtime_api.h").touch()
    (tmp_path / "compiler").write_text(COMPILER)
    (tmp_path / "compiler").chmod(0o755)
    base = {
        "CXX": "./compiler",
        "HOME": str(tmp_path / "my home"),
        "XDG_CACHE_HOME": "",
        "TMPDIR": str(tmp_path),
    }

    def start(**variables):
        return subprocess.Popen(
            [sys.executable, "-c", BUILD],
            cwd=tmp_path,
            env=os.environ | base | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    return start


def built(process):
    printed, errors = process.communicate()
    assert Path(printed.strip()).read_text() == "whole", errors
    return Path(printed.strip()), errors


def test_eight_ranks_build_once_and_one_says_so(build, tmp_path):
    paths, messages = zip(*map(built, [build() for _ in range(8)]), strict=True)
    assert set(paths) == {built(build())[0]}
    assert (tmp_path / "runs").read_text() == "run\n"
    assert "".join(messages).count("compiling once for torch 2.11.0") == 1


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
