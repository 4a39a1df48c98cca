"""The report's page in a real browser, where there is one."""

import importlib

import pytest
from helpers import ROOT, MiB

from unipool import _report_files
from unipool.profiler.holders import Holder, Holders
from unipool.profiler.timeline import Timeline
from unipool.report import page
from unipool.report.findings import Failure, Findings

NAMES = [
    "</script><script>ran=1</script>",
    "<img src=x onerror='ran=1'><!--",
    "<b>&amp;</b><br>%{y} @PLOTLY@ $x$",
]
POINTS, PEAK_AT = 8000, 4321


def long_job():
    layers = {name: [(1 + at % 7) * MiB for at in range(POINTS)] for name in NAMES}
    for sizes in layers.values():
        sizes[PEAK_AT] = 10 * MiB
    live = [sum(sizes) for sizes in zip(*layers.values(), strict=True)]
    holders = Holders(
        Holder("torch", None, name, 1, "f", 10 * MiB, 1, module=name, kind=name) for name in NAMES
    )
    held = [32 * MiB] * POINTS
    return Findings(
        title=NAMES[0],
        timeline=Timeline(list(range(POINTS)), live, held, held, {"torch": live}, layers),
        holders=dict.fromkeys(("kind", "module", "line"), holders),
        failure=Failure(1, NAMES[1], 1),
    )


@pytest.fixture
def browser(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    module = importlib.import_module("bench.browser")
    if not module.PROGRAM:
        pytest.skip("there is no chromium")
    with module.Browser() as started:
        yield started


def test_it_draws_zooms_and_shows_names_as_text_with_no_network(tmp_path, browser):
    def texts(selector):
        return browser.evaluate(
            f"[...document.querySelectorAll('{selector}')].map(each => each.textContent)"
        )

    def mouse(kind, share, clicks=1):
        box = browser.evaluate("find('.nsewdrag').getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2}
        button = {"button": "left", "clickCount": clicks} if clicks else {}
        browser.call("Input.dispatchMouseEvent", type=f"mouse{kind}", **place, **button)

    def drawn():
        return browser.evaluate("find('#timeline').data.find(each => each.name == 'live')")

    _report_files.write(str(path := tmp_path / "page.html"), page.render(long_job()))
    browser.open(path)
    assert (texts("h1"), texts("#failure p")) == (NAMES[:1], NAMES[1:2])
    assert sorted(texts("td:last-child")) == sorted(NAMES)
    assert set(NAMES) <= set(texts("#flame .slicetext"))
    legend = [name.removesuffix("…") for name in texts(".infolayer .legendtext")]
    assert legend == ["device", "held", *(name[:32] for name in reversed(NAMES))]
    whole = drawn()
    assert len(whole["x"]) < POINTS / 4 and whole["x"][whole["y"].index(30)] == PEAK_AT

    mouse("Moved", 0.3, clicks=0)
    assert any(NAMES[2][:32] in text for text in texts(".hoverlayer text"))
    for kind, share in (("Pressed", 0.5), ("Moved", 0.53), ("Moved", 0.56), ("Released", 0.56)):
        mouse(kind, share)
    browser.evaluate("find('#stack-by').lastChild.click()")
    near = drawn()["x"]
    assert PEAK_AT in near and near == list(range(near[0], near[-1] + 1)) and len(near) < 600
    assert texts(".infolayer .legendtext") == ["device", "held", "torch"]
    browser.evaluate("Plotly.relayout('timeline', {'xaxis.autorange': true}) && 0")
    assert drawn()["x"] == whole["x"]
    browser.evaluate("find('#peak-by').lastChild.click()")
    assert sorted(texts("td:last-child")) == sorted(f"{name}:1 in f" for name in NAMES)

    assert browser.evaluate("window.ran") is None
    happened = [(event["method"], event["params"]) for event in browser.events]
    assert not [each for each in happened if each[0].endswith(("exceptionThrown", "entryAdded"))]
    asked = [each["request"]["url"] for name, each in happened if name.endswith("WillBeSent")]
    assert asked == [path.as_uri()]
