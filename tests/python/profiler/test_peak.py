"""The peak's holders and the timeline, of this process and of a stored trace."""

import random
from collections import Counter
from pathlib import Path

import pytest
from helpers import FAKE_DRIVER, MiB, output, program, use_device

import unipool
from unipool import _core
from unipool.profiler import replay, timeline, trace

isolated = pytest.mark.isolated(**FAKE_DRIVER)
DATA = Path(__file__).parents[1] / "data"


def take(size, owner="c"):
    use_device()
    return _core.allocate(size, _core.owner(owner), 0)


def stored(path, device=None):
    return timeline.of_trace(replay.Source(str(path), device).events())


def sums(series):
    return list(map(sum, zip(*series.values(), strict=True)))


@isolated
def test_the_peak_needs_the_option_and_counts_what_was_live_before_it():
    take(100)
    for asked in ({"at": "peak"}, {"by": "module"}, {"by": "kind"}):
        with pytest.raises(unipool.Error, match="UNIPOOL_PROFILE=on"):
            unipool.holders(**asked)
    unipool.install(profile=True)
    for name in ("at", "by"):
        with pytest.raises(ValueError, match=f"{name} is .*, not 'layer'"):
            unipool.holders(**{name: "layer"})
    with unipool.tag("spike"):
        _core.free(take(MiB, "cupy"), 0)
    take(7)
    for by, kind in (("line", None), ("module", None), ("kind", "other")):
        found = unipool.holders(at="peak", by=by)
        assert [(h.framework, h.tag, h.function, h.size, h.module, h.kind) for h in found] == [
            ("cupy", "spike", "take", MiB, None, kind),
            ("c", None, None, 100, None, kind),
        ]
    assert not unipool.holders("host", at="peak")
    unipool.reset_peaks()
    assert unipool.holders(at="peak") == unipool.holders()
    assert max(timeline.timeline().live) == MiB + 100


@isolated
def test_a_long_random_run_keeps_its_peak_and_only_true_points():
    unipool.install(profile=True)
    chance, live, now = random.Random(0), [], Counter()
    states, peak = {(0, 0)}, Counter()
    # The highest point is brief and early, so that it has to outlast the thinning.
    _core.free(take(highest := 500 * MiB, "torch"), 0)
    states.add((highest, 0))
    unipool.reset_peaks()
    for step in range(4 * timeline.MOST_POINTS):
        if live and chance.random() < len(live) / 40:
            address, key, size = live.pop(chance.randrange(len(live)))
            _core.free(address, 0)
            size = -size
        else:
            key = chance.choice(["torch", "cupy"]), chance.choice("ab")
            with unipool.tag(key[1]):
                live.append((take(size := chance.randrange(1, MiB), key[0]), key, size))
        now[key] += size
        states.add((now["torch", "a"] + now["torch", "b"], now["cupy", "a"] + now["cupy", "b"]))
        if now.total() > peak.total():
            peak = +now
        if chance.random() < 0.7:
            _core.check(_core.library.unipool_adapter_sample(0))
        if step % 1000 == 0:
            found = unipool.holders(at="peak", depth=0)
            assert {(h.framework, h.tag): h.size for h in found} == peak
            assert peak.total() == unipool.stats().allocated_peak
            unipool.reset_peaks()
            peak = +now

    drawn = timeline.timeline(0)
    assert timeline.MOST_POINTS / 2 - 4 <= len(drawn.live) <= timeline.MOST_POINTS
    assert (max(drawn.live), drawn.live[-1]) == (highest, now.total())
    assert sums(drawn.by_framework) == drawn.live
    assert set(zip(drawn.by_framework["torch"], drawn.by_framework["cupy"], strict=True)) <= states
    assert drawn.seconds == sorted(drawn.seconds)
    assert all(map(lambda *row: [*row] == sorted(row), drawn.live, drawn.held, drawn.device))
    assert drawn.by_kind == {}


@pytest.mark.parametrize(
    ("name", "at_peak"),
    [
        ("format_1.csv", {"torch": 100 * MiB, "cupy": 3000, "jax+other": 64 * MiB}),
        ("format_2.csv", {"torch": 130 * MiB, "cupy": 20 * MiB}),
    ],
)
def test_a_stored_trace_gives_its_timeline_and_peak(name, at_peak):
    drawn, holders = stored(DATA / name, 0)
    at = drawn.live.index(max(drawn.live))
    assert {name: sizes[at] for name, sizes in drawn.by_framework.items()} == at_peak
    assert sums(drawn.by_framework) == drawn.live
    assert (drawn.device, drawn.by_kind) == ([], {})
    assert drawn.held[at] >= drawn.live[at]
    found = Counter()
    for holder in holders:
        found[holder.framework] += holder.size
    assert found == at_peak


def test_a_traces_peak_has_counts_and_callers_on_any_device():
    path, caller = DATA / "format_2.csv", ("/home/app/train.py", 31, "<module>")
    assert stored(path)[1][1] == unipool.Holder(
        "torch", 'request/=1+1, "a"', "/home/app/model.py", 7, "step", 30 * MiB, 2, (caller,)
    )
    assert stored(path, trace.HOST)[0].live[-1] == 8 * MiB
    drawn, holders = stored(DATA / "rmm.csv")
    assert max(drawn.live) == sum(holder.size for holder in holders) > 0


def test_a_long_trace_is_thinned_and_keeps_its_peak_and_its_pauses(tmp_path):
    rows = ["Time,Action,Pointer,Size,Elapsed"]
    for lap in range(timeline.MOST_POINTS * 2):
        size, at = 5000 if lap == 1234 else 100, 10 * lap
        rows += [f",allocate,0x1,{size},{at}", f",free,0x1,{size},{at + 1}"]
    (path := tmp_path / "long.csv").write_text("\n".join([*rows, ",allocate,0x1,7,9000000\n"]))
    drawn, _ = stored(path)
    assert len(drawn.live) <= timeline.MOST_POINTS
    assert drawn.seconds[drawn.live.index(5000)] == 0.01234
    assert [size for at, size in zip(drawn.seconds, drawn.live, strict=True) if at < 9][-1] == 0


def test_the_variable_starts_it_and_imports_no_framework():
    source = """import sys, unipool
        unipool.install()
        unipool._core.free(unipool._core.allocate(5, 0, 0), 0)
        print(unipool.holders(at="peak", by="kind"), "torch" in sys.modules)"""
    printed = output(
        program(source.replace("\n        ", "\n"), UNIPOOL_PROFILE="on", **FAKE_DRIVER)
    )
    assert " ".join(printed.split()[6:]) == "5 B 1 c other <string>:3 in <module> False"
