"""Imports in the package go one way."""

import ast
import graphlib
from collections import defaultdict
from importlib.util import resolve_name

from helpers import ROOT, output, program

SOURCE = ROOT / "lib/python"
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.glob("unipool/**/*.py*")
    if path.suffix in (".py", ".pyi")
}


def imported_by(path):
    """Wherever the statement stands, in a function or under a condition too."""
    package = ".".join(path.parent.relative_to(SOURCE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield inner if (inner := f"{module}.{alias.name}") in FILES else module


def import_graph():
    graph = {name: set(imported_by(path)) & FILES.keys() for name, path in FILES.items()}
    # frameworks.adapter() imports these by name.
    graph["unipool.frameworks"] |= {
        name for name in FILES if name.startswith("unipool.frameworks.")
    }
    return graph


def test_the_modules_have_no_import_circle():
    order = list(graphlib.TopologicalSorter(import_graph()).static_order())  # it names a circle
    assert order.index("unipool._core") < order.index("unipool.frameworks.cupy")


def test_the_subpackages_have_no_import_circle():
    def part(module):
        return ".".join(module.split(".")[:2])

    graph = defaultdict(set)
    for name, imported in import_graph().items():
        graph[part(name)] |= set(map(part, imported)) - {part(name)}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    for feature in ("intercept", "interop", "ipc", "pinned"):
        assert order.index(f"unipool.{feature}") < order.index("unipool.frameworks")


def test_importing_the_package_loads_only_the_binding():
    source = """
        import __future__, ctypes, os, sys
        before = set(sys.modules)
        import unipool
        print(*sorted(set(sys.modules) - before))
        """
    assert output(program(source)).split() == ["unipool", "unipool._core"]
