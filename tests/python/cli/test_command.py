import json
import signal

import pytest
from helpers import FAKE_DRIVER, command, output, python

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
