"""Calls between the library's object files go one way."""

import graphlib
import subprocess

from helpers import ROOT


def symbols(path, which):
    return subprocess.check_output(["nm", "-gj", which, path], text=True).split()


def test_the_object_files_call_graph_has_no_circle():
    sources = [path for path in ROOT.glob("lib/**/*.c") if "Python.h" not in path.read_text()]
    (built,) = ROOT.glob("build/temp.*")  # by the install in tools/test
    objects = {path: built / path.relative_to(ROOT).with_suffix(".o") for path in sources}
    home = {name: path for path in sources for name in symbols(objects[path], "--defined-only")}
    calls = {
        path: {home[name] for name in symbols(objects[path], "--undefined-only") if name in home}
        for path in sources
    }
    assert sum(map(len, calls.values())) > len(sources)
    graphlib.TopologicalSorter(calls).prepare()
