"""`unipool doctor`: what works on this machine, and for what does not, why and what to do."""

import contextlib
import importlib
import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import _core, _devices, _options, frameworks, install
from .._format import format_bytes
from ..intercept import routing
from . import child

Finding = dict[str, Any]


def _problem(cause: str, remedy: str) -> Finding:
    return {"ok": False, "cause": cause, "remedy": remedy}


def _route_status(name: str) -> Finding:
    return {"routed": not routing.obstacles[name], "why_not": routing.obstacles[name]}


def probe_libraries() -> list[Finding]:
    """Whether each library other than the frameworks can be routed. None of them is started."""
    install()
    modules = list(filter(routing.is_module, routing.named(_options.get("route"))))
    for module in (f"{routing.BINDINGS}.driver", *modules):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    return [{"name": name, **_route_status(name)} for name in routing.obstacles]


def _check_libraries(found: list[Finding]) -> list[Finding]:
    try:
        libraries: list[Finding] = child.call(probe_libraries, timeout=300)
    except _core.Error as error:
        return [{"name": "libraries", "routed": False, "why_not": str(error)}]
    runtime: Finding = next((each.pop("runtime") for each in found if "runtime" in each), {})
    return [each | runtime if each["name"] == routing.RUNTIME else each for each in libraries]


def probe_source() -> Finding:
    install()
    pool = _core.pool_stats(0)
    return {"ok": True, "name": pool.source.decode(), "reason": pool.source_reason.decode()}


def _check_source() -> Finding:
    try:
        found: Finding = child.call(probe_source, timeout=300)
    except _core.Error as error:
        return _problem(str(error), "correct or unset UNIPOOL_POOL, and check that GPU 0 has room")
    return found


def _is_in_pool(name: str, address: int, device: int) -> bool:
    pool = _core.pool_stats(device)
    if _core.describe_driver()[0] < 11030 or pool.source != b"pool":
        return pool.allocated > 0 or name in frameworks.unrouted_usage(device)
    return _core.pool_of(address) == _core.pool_handle(device)


def probe(name: str) -> Finding:
    """Makes one real allocation, and asks the driver which pool it is in."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", _core.SharingWarning)
        install()
        module = frameworks.MODULES[name]
        importlib.import_module(module)
        found: Finding = {"version": str(sys.modules[module.partition(".")[0]].__version__)}
        _array, address = frameworks.adapter(name).fill(1 << 20)
    if name in routing.obstacles:
        found |= _route_status(name)
    if name == "torch":  # it loads the shared CUDA runtime, and has started it by now
        routing.confirm(routing.RUNTIME)
        found["runtime"] = _route_status(routing.RUNTIME)
    if problem := frameworks.problems.get(name):
        return found | _problem(problem.cause, problem.remedy)
    # A framework's own settings can hide device 0 from it.
    if not any(_is_in_pool(name, address, device) for device in _devices.in_use()):
        return found | _problem(
            "its memory is outside the shared pool", "remove any other choice of allocator"
        )
    for warning in caught:
        if warning.category is _core.SharingWarning:
            return found | _problem(str(warning.message), "run `unipool build`") | {"shared": True}
    return found | {"ok": True, "shared": True}


def _check_framework(name: str) -> Finding:
    try:
        found = child.call(probe, name, timeout=300)
    except _core.Error as error:
        remedy = f"install a build of {name} that works with this GPU, or add it to UNIPOOL_EXCLUDE"
        found = _problem(str(error), remedy)
    return {"name": name, "shared": False, **found}


def _check_device(index: int) -> Finding:
    name, total, pools = _core.describe_device(index)
    found = {"index": index, "name": name, "total": total, "pools": pools, "ok": True}
    if pools:
        return found
    return found | _problem(
        "it has no memory pools, so only torch, CuPy and Numba share a cache on it",
        "use a GPU that has them; some vGPU profiles and Maxwell GPUs do not",
    )


def examine() -> Finding:
    report: Finding = {
        "version": _core.__version__,
        "library": _core.path(),
        "devices": [],
        "frameworks": [],
        "libraries": [],
    }
    try:
        values = {name: _options.get(name) for name in _options.names()}
        _options.apply({"trace": ""})  # or the checks would overwrite the user's last trace
        report["options"] = {"ok": True, "values": values}
    except ValueError as error:
        report["options"] = _problem(str(error), "correct or unset the variable")
    try:
        version, count = _core.describe_driver()
        report["driver"] = {"ok": True, "cuda": f"{version // 1000}.{version % 1000 // 10}"}
        report["devices"] = [_check_device(index) for index in range(count)]
    except _core.Error as error:
        remedy = "install an NVIDIA driver for CUDA 11.2 or later, and check CUDA_VISIBLE_DEVICES"
        report["driver"] = _problem(str(error), remedy)
    if report["driver"]["ok"] and report["options"]["ok"]:
        report["source"] = _check_source()
        # thinc allocates nothing of its own.
        skipped = _options.excluded() | {"thinc"}
        names = [
            name for name in frameworks.MODULES if name not in skipped and child.is_installed(name)
        ]
        with ThreadPoolExecutor(3) as workers:
            report["frameworks"] = list(workers.map(_check_framework, names))
        report["libraries"] = _check_libraries(report["frameworks"])
    parts = [report["driver"], report["options"], *report["devices"], *report["frameworks"]]
    parts += [report["source"]] if "source" in report else []
    return {"ok": all(part["ok"] for part in parts), **report}


def _show(subject: str, finding: Finding, good_news: str) -> None:
    if finding["ok"]:
        print(f"ok  {subject:<12}{good_news}")
    else:
        print(f"NO  {subject:<12}{finding['cause']}\n{'':<16}Remedy: {finding['remedy']}")


def _how_routed(finding: Finding) -> str:
    return "routed" if finding["routed"] else f"not routed: {finding['why_not']}"


def main(as_json: bool) -> int:
    report = examine()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(f"unipool {report['version']} at {report['library']}")
        _show("driver", report["driver"], f"CUDA {report['driver'].get('cuda')}")
        for gpu in report["devices"]:
            _show(
                f"GPU {gpu['index']}",
                gpu,
                f"{gpu['name']}, {format_bytes(gpu['total'])}, with pools",
            )
        if source := report.get("source"):
            _show("source", source, f"{source.get('name')}, since {source.get('reason')}")
        values = report["options"].get("values", {})
        _show("options", report["options"], " ".join(f"{k}={v}" for k, v in values.items() if v))
        for framework in report["frameworks"]:
            news = f"{framework.get('version')} allocates from the shared pool"
            if "routed" in framework:
                news += f", and is {_how_routed(framework)}"
            _show(framework["name"], framework, news)
        for library in report["libraries"]:
            mark = "ok" if library["routed"] else "--"
            print(f"{mark}  {library['name']:<11} is {_how_routed(library)}")
    return 0 if report["ok"] else 1
