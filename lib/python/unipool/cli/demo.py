"""`unipool demo`: the frameworks take turns at using most of the device."""

import importlib
import time

from .. import _core, frameworks, install
from .._format import format_bytes
from . import child

SHARE = 0.65
LAPS = 3


def take_turns(names: list[str], size: int, shared: bool) -> list[tuple[str, bool, str]]:
    """Each framework's name, whether it got its memory, and the text to print."""
    if shared:
        install()
    outcomes = {}
    for name in names * LAPS:
        try:
            importlib.import_module(frameworks.MODULES[name])
            fill = frameworks.adapter(name).fill
            start = time.perf_counter()
            fill(size)
            took = time.perf_counter() - start
            outcomes[name] = (name, True, f"filled and freed in {took * 1e3:.0f} ms")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            outcomes[name] = (name, False, f"FAILED  {cause[:110]}")
            break
    return list(outcomes.values())


def main() -> int:
    try:
        gpu, total, _ = _core.describe_device(0)
    except _core.Error as error:
        print(f"The demo needs an NVIDIA GPU, and this machine has none to use ({error}).")
        return 0
    names = list(filter(child.is_installed, ("torch", "cupy", "jax", "tensorflow")))
    if len(names) < 2:
        print("The demo needs at least two of torch, cupy, jax and tensorflow to be installed.")
        return 0
    size = int(total * SHARE)
    print(
        f"{gpu}: {', '.join(names)} each fill and free {format_bytes(size)} ({SHARE:.0%}) in turn."
    )
    for shared in (False, True):
        print(f"\n{'With' if shared else 'Without'} unipool:", flush=True)
        try:
            outcomes = child.call(take_turns, names, size, shared)
        except _core.Error as error:
            outcomes = [("all", False, f"FAILED  {error}")]
        for name, _, text in outcomes:
            print(f"  {name:<11}{text}")
    return 0 if all(worked for _, worked, _ in outcomes) else 1
