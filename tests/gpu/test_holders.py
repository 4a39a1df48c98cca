"""The lines that hold memory, with real kernels. With --native the programs run, unexamined."""

import re
import runpy
import sys
import time

import pytest
from helpers import ROOT, MiB

import unipool

isolated = pytest.mark.isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
LEAKS = ROOT / "docs/examples/leaks.py"


def here():
    return sys._getframe(1).f_lineno


def line_with(text):
    return 1 + [text in line for line in LEAKS.read_text().splitlines()].index(True)


@isolated
def test_three_leaks_are_named_by_holders_the_error_and_the_plot(shared, torch, tmp_path, capsys):
    if shared:
        unipool.install(sites=True, trace=tmp_path / "trace.csv")
    program = runpy.run_path(str(LEAKS))
    assert float(program["states"][-1][0, 0]) == 0.5**31
    if not shared:
        return
    leaks = [
        ("torch", line_with("outputs.append"), 48 * MiB),
        ("cupy", line_with("spectra.append"), 32 * MiB),
        ("jax", line_with("states.append"), 16 * MiB),
    ]
    grown = unipool.holders() - program["before"]
    # Rounded, since JAX frees its scalars a little late.
    assert [(h.framework, h.file, h.line, h.function, round(h.size / MiB)) for h in grown[:3]] == [
        (name, str(LEAKS), line, "step", 30 * size // MiB) for name, line, size in leaks
    ]

    too_much = 2 * unipool.stats().device_total
    named = ".*".join(f"by {name} at [^;]*leaks.py:{line} in step" for name, line, _ in leaks)
    with pytest.raises(torch.OutOfMemoryError, match=named):
        torch.empty(too_much, dtype=torch.uint8, device="cuda")
    with pytest.raises(MemoryError, match=named):
        program["cupy"].empty(too_much, "uint8")

    unipool.install(trace=False)
    capsys.readouterr()
    plot = pytest.importorskip("unipool.profiler.plot")
    plot.main(str(tmp_path / "trace.csv"), str(tmp_path / "leaks.png"), 0, "line")
    printed = capsys.readouterr().out.splitlines()[1:4]
    assert [re.findall(r"leaks.py:(\d+) in step \((\w+)\)", row) for row in printed] == [
        [(str(line), name)] for name, line, _ in leaks
    ]


@isolated
def test_backward_lends_its_line_and_tag_to_autograds_thread(shared, torch):
    if shared:
        unipool.install(sites=True)
    weights = torch.ones(MiB, device="cuda", requires_grad=True)
    kept = []

    def keep(gradient):
        kept.extend([gradient.repeat(2), here()])

    weights.register_hook(keep)
    with unipool.tag("forward"):
        loss = (weights * weights).sum()
    with unipool.tag("backward"):
        loss.backward(), (line := here())
    assert float(weights.grad[0]) == 2
    if shared:
        found = {(h.size, h.file, h.line) for h in unipool.holders() if h.tag == "backward"}
        assert found == {(4 * MiB, __file__, line), (8 * MiB, __file__, kept[1])}


@isolated
def test_a_cache_in_one_framework_gives_way_to_each_other_framework(shared, torch, cupy):
    jnp = pytest.importorskip("jax.numpy")
    size = torch.cuda.get_device_properties(0).total_memory // 200 // MiB * MiB
    makers = [
        lambda: torch.ones(size, dtype=torch.uint8, device="cuda"),
        lambda: cupy.ones(size, "uint8"),
        lambda: jnp.ones(size, "uint8"),
    ]
    if shared:
        unipool.install(limit=size * 3 // 2)
    cache = []
    with unipool.on_shortage(lambda *_: cache.clear()):
        for make in makers:
            cache.append(makers[0]())
            assert int(make()[-1]) == 1
            assert len(cache) == 0 or not shared
    if shared:
        assert unipool.stats().failures == 0
        deadline = time.monotonic() + 10
        while unipool.stats().allocated >= size and time.monotonic() < deadline:
            time.sleep(0.01)  # JAX frees on a thread of its own
        available = unipool.stats().available
        assert available >= size
        torch.empty(available, dtype=torch.uint8, device="cuda")
