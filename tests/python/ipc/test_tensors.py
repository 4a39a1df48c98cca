"""The GPU tests of PyTorch's IPC, under the real wheels on the fake runtime."""

import pytest
from helpers import ROOT, output, program, python, torch_on_fake_driver

PROGRAMS = ROOT / "tests/gpu/programs"
needs_torch = pytest.mark.skipif(
    not any(ROOT.glob(".cache/torch/*/torch/lib")), reason="tools/setup --all downloads PyTorch"
)


def run(name, *arguments, folder, version="2.16.0", **variables):
    variables |= torch_on_fake_driver(version) | {"FAKE_CUDA_GPU": str(folder / "gpu")}
    return output(python(PROGRAMS / name, *arguments, **variables))


@needs_torch
@pytest.mark.parametrize(
    ("version", "pool"), [("2.6.0", "auto"), ("2.16.0", "mapped"), ("2.16.0", "plain")]
)
def test_what_torch_multiprocessing_promises(version, pool, tmp_path):
    assert "passed" in run("ipc.py", pool, folder=tmp_path, version=version, FAKE_CUDA_DEVICES="2")


@needs_torch
def test_a_trainer_on_the_pool_sends_its_weights(tmp_path):
    cases = [
        "a_captured_weight_is_updated_in_place_after_a_large_temporary",
        "what_a_trainer_keeps_does_not_grow",
        "a_tensor_that_the_pool_cannot_send_is_refused_and_unharmed",
    ]
    run("ipc_weights.py", "unipool", *cases, folder=tmp_path, FAKE_CUDA_MIB="8192")


@needs_torch
def test_two_ranks_take_turns_at_most_of_the_device(tmp_path):
    cases = ["sent_weights_make_room_for_the_engine", "twenty_updates_each_fill_most_of_the_gpu"]
    run("ipc_weights.py", "unipool", *cases, folder=tmp_path, WORLD_SIZE="2")


def test_only_a_senders_descendant_loads_unipool_unasked(monkeypatch):
    monkeypatch.delenv("_UNIPOOL_RECEIVES", raising=False)
    source = "import sys; print('unipool' in sys.modules, 'torch' in sys.modules)"
    assert output(program(source)) == "False False\n"
    assert output(program(source, _UNIPOOL_RECEIVES="1")) == "True False\n"
