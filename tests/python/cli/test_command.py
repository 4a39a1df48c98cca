import json
import os
import signal
import sys

import pytest
from helpers import FAKE_DRIVER, command, output, python

from unipool import _core, _options

INSTALLED = "import sys; print('unipool.frameworks' in sys.modules)"


@pytest.mark.parametrize("how", [["show.py"], ["-m", "show"], ["-u", "show.py"]])
def test_run_is_python(tmp_path, how):
    (tmp_path / "show.py").write_text(
        "import sys; print(__name__, __file__, sys.argv, sys.path, input()); sys.exit(3)"
    )
    words = [*how, "--trace", "a b", "--", "-m", "-h", ""]
    expected = python(*words, cwd=tmp_path, stdin="typed")
    found = command("run", *words, cwd=tmp_path, stdin="typed")
    assert (found.returncode, found.stdout, found.stderr) == (3, expected.stdout, "")


def test_run_dies_of_a_signal_as_python_does():
    assert command("run", "-c", "import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """A command on the path that starts a Python, as torchrun does."""
    path = tmp_path / "bin/launch"
    path.parent.mkdir()
    path.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")
    return path


def test_run_takes_a_command_by_name_or_by_path(tmp_path, launcher):
    (tmp_path / "launch").mkdir()  # a folder of the same name is no program
    source = f"{INSTALLED}; print(sys.argv[1:]); sys.exit(3)"
    for words in (["launch"], ["--", "launch"], ["--sites", "bin/launch"], [sys.executable]):
        found = command("run", *words, "-c", source, "--limit", "a b", cwd=tmp_path)
        assert (found.returncode, found.stdout) == (3, "True\n['--limit', 'a b']\n"), found.stderr


@pytest.mark.parametrize(
    ("name", "first_line", "mode"),
    [
        ("test", "", 0o755),
        ("a.py", "#!/no/python", 0o755),
        ("a", "#!/no/python", 0o644),
        ("app/__main__.py", "", 0o644),
    ],
)
def test_a_script_needs_no_suffix_and_runs_in_our_python(tmp_path, name, first_line, mode):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(f"{first_line}\n{INSTALLED}")
    path.chmod(mode)
    assert output(command("run", name.partition("/")[0], cwd=tmp_path)) == "True\n"


def test_a_command_does_not_inherit_the_signals_that_python_ignores():
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        assert command("run", "sh", "-c", f"ulimit -c 0; kill -{number:d} $$").returncode == -number


def test_every_option_is_a_flag(tmp_path):
    listed = output(command("run", "--help"))
    assert all(f"--{name.replace('_', '-')} " in listed for name in _options.names())
    flags = "--limit 20G --idle-release=30s --pinned OFF --host_limit 5% --build-dir b --poison"
    printed = output(command("run", *flags.split(), "env", cwd=tmp_path, UNIPOOL_LIMIT="bad"))
    assert {line[8:] for line in printed.splitlines() if line.startswith("UNIPOOL_")} >= {
        "LIMIT=20G",
        "IDLE_RELEASE=30s",
        "PINNED=OFF",
        "HOST_LIMIT=5%",
        f"BUILD_DIR={tmp_path}/b",
        "POISON=on",
    }


@pytest.mark.parametrize("word", [*_core.ON_WORDS, *_core.OFF_WORDS])
def test_a_switch_and_the_report_take_the_same_words(tmp_path, word):
    source = "from unipool._options import is_on; print(is_on('poison'), is_on('report'))"
    printed = output(command("run", "--poison", word, "--report", word, "-c", source, cwd=tmp_path))
    assert printed.split() == [str(word in _core.ON_WORDS)] * 2


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["torchrnu", "a.py"], 127, "no command or script 'torchrnu'"),
        (["missing.py"], 127, "no command or script 'missing.py'"),
        (["--report", "out", "env"], 127, "ends in .html"),
        (["job.sh"], 126, "cannot run 'job.sh': Permission denied"),
    ],
)
def test_a_command_that_cannot_start_gets_a_shells_status(tmp_path, words, status, message):
    (tmp_path / "job.sh").write_text("echo hello")
    result = command("run", *words, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1)
    assert message in result.stderr


def test_run_reaches_children_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    parent = (
        f"{INSTALLED}; import subprocess; subprocess.run([sys.executable, '-c', {INSTALLED!r}])"
    )
    printed = output(command("run", "-u", "-c", parent, PYTHONPATH=str(tmp_path)))
    assert printed.split()[-4:] == ["mine", "True", "mine", "True"]


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["run"], {}, "name a script"),
        (["run", "--limt", "2G", "env"], {}, "no flag '--limt'; did you mean --limit?"),
        (["run", "--limit", "--sites", "env"], {}, "--limit needs a value"),
        (["run", "--limit", "lots", "env"], {}, '(option limit) cannot be "lots"'),
        (["run", "-c", "print(1)"], {"UNIPOOL_LIMIT": "1,5G"}, "UNIPOOL_LIMIT"),
        (["run", "--trace", "/no/folder/t.csv", "-c", "print(1)"], {}, "No such file"),
        (["plot", "/no/trace.csv"], {}, "No such file"),
    ],
)
def test_a_mistake_gets_one_line(words, variables, message):
    result = command(*words, **variables)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("content", "variables"),
    [("print('my script')", {}), ("Thread,Time,", {"UNIPOOL_LIMIT": "4X"})],
)
def test_a_mistake_does_not_cost_the_file_named_as_the_trace(tmp_path, content, variables):
    (tmp_path / "file").write_text(content)
    assert command("run", "--trace", tmp_path / "file", "-c", "pass", **variables).returncode == 1
    assert (tmp_path / "file").read_text() == content


def test_demo_with_no_gpu_says_so_in_one_line():
    (line,) = output(command("demo", FAKE_CUDA_DEVICES="0", **FAKE_DRIVER)).splitlines()
    assert "needs an NVIDIA GPU" in line


def doctor(*words, exclude="torch cupy jax tensorflow numba rmm", **variables):
    result = command("doctor", *words, UNIPOOL_EXCLUDE=exclude, **FAKE_DRIVER, **variables)
    assert "Traceback" not in result.stdout + result.stderr
    return result


def test_doctor_reports_a_healthy_machine_and_leaves_the_trace_alone(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("Thread,Time,")
    report = json.loads(output(doctor("--json", UNIPOOL_LIMIT="80%", UNIPOOL_TRACE=str(trace))))
    assert report["ok"] and report["driver"]["cuda"] == "13.0"
    assert report["devices"][0]["pools"] and report["options"]["values"]["limit"] == "80%"
    assert trace.read_text() == "Thread,Time,"


def test_doctor_says_which_source_is_in_use_and_why():
    assert "source      mapped, since WORLD_SIZE is above 1" in output(doctor(WORLD_SIZE="4"))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FAKE_CUDA_VERSION": "11000"}, "need 11.2"),
        ({"FAKE_CUDA_DEVICES": "0"}, "no usable GPU"),
        ({"FAKE_CUDA_POOLS": "0"}, "no memory pools"),
        ({"UNIPOOL_LIMIT": "4X"}, "UNIPOOL_LIMIT"),
    ],
)
def test_doctor_names_the_cause_and_the_remedy(variables, cause):
    result = doctor(**variables)
    assert result.returncode == 1
    assert cause in result.stdout and "Remedy:" in result.stdout


def test_doctor_survives_a_framework_that_crashes(tmp_path):
    (tmp_path / "rmm.py").write_text("import os; os.abort()")
    result = doctor(exclude="torch cupy jax tensorflow numba", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "NO  rmm         the process ended with status -6" in result.stdout
