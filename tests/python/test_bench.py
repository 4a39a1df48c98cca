"""The benchmark's own workings. Its targets are for a real GPU, and are not tested here."""

import lzma

import pytest
from helpers import FAKE_DRIVER, ROOT, MiB, output, program, python, torch_on_fake_driver


@pytest.fixture
def bench(tmp_path):
    saved = ("--json", tmp_path / "results.json")
    return lambda *words: python("-m", "tools.bench", *saved, *words, cwd=ROOT, **FAKE_DRIVER)


def test_the_recordings_can_be_read():
    source = """
    from tools.bench import recorded
    print(*(recorded.read(path).peak >> 30 for path in recorded.find([recorded.FOLDER]).values()))
    """
    assert set(output(program(source, cwd=ROOT)).split()) == {"7", "8"}


def test_fit_finds_the_room_that_a_gap_costs(tmp_path):
    variables = torch_on_fake_driver()
    if not (ROOT / variables["UNIPOOL_BUILD_DIR"]).exists():
        pytest.skip("needs tools/test --all")
    # The native allocator cannot release the first segment, of which 100 MiB stay live.
    job = f"+ {400 * MiB}\n- 0\n+ {100 * MiB}\n+ {400 * MiB}\n.\n"
    (tmp_path / "gap.txt.xz").write_bytes(lzma.compress(job.encode()))
    (tmp_path / "wide.txt").write_text(job.replace(str(100 * MiB), str(200 * MiB)))
    source = f"""
    from pathlib import Path
    from tools.bench.workloads import fit
    for name in "wide.txt", "gap.txt.xz":
        figures = fit.measure(Path("{tmp_path}", name))()
        print(*(figures[key] / 2**20 for key in (("room", "live_bytes"), "room", "held")))
    """
    lines = output(program(source, cwd=ROOT, **variables)).splitlines()
    assert lines == ["600.0 824.0 800.0", "500.0 inf 800.0"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.csv", "", "has no recordings"),
        ("job.txt", "+ 8\n- 0\n- 0\n.\n", "job.txt:3 is not"),
        ("job.txt", "+ many\n", "job.txt:1 is not"),
        ("job.txt", "+ 8\n", "has no whole step"),
        ("job.txt.xz", "+ 8\n.\n", "cannot be read"),
        ("gpt.txt", "+ 8\n.\n", "have the same name"),
    ],
)
def test_a_bad_recording_is_refused_at_the_start(bench, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    result = bench("fit", "--recordings", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def verdicts(medians):
    source = f"from math import inf; from tools.bench import report; print(report.table({medians}))"
    return [" ".join(line.split()) for line in output(program(source, cwd=ROOT)).splitlines()]


def test_a_verdict_is_against_the_best_peer_and_needs_them_all():
    step = {"unipool": 96, "native": 110, "expandable_segments": 98, "cudaMallocAsync": 120}
    medians = {"launch_bound_step": step, "generation": {"unipool": 1, "native": 2}}
    assert verdicts(medians) == ["launch-bound step 0.9796 must 0.97 aim 0.9 MISSED"]


@pytest.mark.parametrize(
    ("held", "verdict"),
    [
        ((100, 110, 120), "met"),
        ((100, 110, 130), "MISSED"),
        ((100, 115, 120), "MISSED"),
        ((100, 110, None), "INCOMPLETE"),
    ],
)
def test_several_jobs_are_judged_by_the_median_and_the_worst(held, verdict):
    medians = {
        f"fit_{job}_held": {"live_bytes": 100} | ({"unipool": size} if size else {})
        for job, size in enumerate(held)
    }
    (line,) = verdicts(medians)
    assert f"median 1.11 must 1.22 {verdict}, worst " in line


def test_samples_are_compared_within_their_turn():
    source = """
    from tools.bench.results import Results
    results = Results("gpu", None)
    for ours, theirs in (9, 10), (18, 20), (90, 30), (36, 40), (45, 50):
        results.add("step", "unipool", ours)
        results.add("step", "native", theirs)
    medians = results.medians()["step"]
    print(medians["unipool"] / medians["native"])
    """
    assert float(output(program(source, cwd=ROOT))) == pytest.approx(0.9)


@pytest.mark.parametrize(("ours", "verdict"), [(9, "met"), (float("inf"), "MISSED")])
def test_a_contender_that_does_not_fit_loses(ours, verdict):
    times = {"native": float("inf"), "expandable_segments": 10, "cudaMallocAsync": 11}
    (line,) = verdicts({"steps_gpt_ahead": times | {"unipool": ours}})
    assert f" {verdict}," in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--jobs", "GPT, lorra"), "lorra is in none of these groups' jobs: convolution"),
        (("--without", "unipool"), "unipool is none of"),
        (("--also", "UNIPOOL_CACHE=off"), "is not 'NAME:VARIABLE=VALUE"),
        (("--also", "twin", "--also", "twin"), "a name of its own"),
    ],
)
def test_a_mistaken_argument_is_refused(bench, words, message):
    result = bench(*words)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_variant_has_its_variables_to_itself(tmp_path):
    source = """
    from tools.bench import contenders, worker
    for variables in (("COLOUR", "red"),), ():
        worker.Worker(contenders.Contender("any", "jax", "", variables)).ask("worker.started")
    """
    (tmp_path / "jax.py").write_text("import os; print(os.environ['COLOUR'], flush=True)")
    result = program(source, cwd=ROOT, PYTHONPATH=str(tmp_path), COLOUR="blue", **FAKE_DRIVER)
    assert output(result).split() == ["red", "blue"]


def test_a_worker_that_fails_or_dies_costs_only_that_row(tmp_path):
    source = f"""
    from pathlib import Path
    from tools.bench import contenders, results, turns, worker
    bench = turns.Bench(results.Results("gpu", Path("{tmp_path}/results.json")), 0, 1)
    team = [worker.Worker(contenders.Contender(name, "jax")) for name in ("first", "second")]
    bench.compare("broken", team[:1], 3, "timing.timed")
    team[1].stop()
    print(*bench.tell("next", team, "gpu.is_usable").values())
    """
    (tmp_path / "jax.py").touch()
    failure, after = output(
        program(source, cwd=ROOT, PYTHONPATH=str(tmp_path), **FAKE_DRIVER)
    ).splitlines()
    assert failure.startswith("broken: first failed: TypeError")
    assert after == "True True"
