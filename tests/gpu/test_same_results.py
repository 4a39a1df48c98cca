"""The same program on the native allocator, and on unipool with freed memory poisoned."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, command, output, python

PROGRAMS = ROOT / "tests/gpu/programs"
RESULTS = PROGRAMS / "results.py"


def both(*words):
    with ThreadPoolExecutor() as pool:
        native = pool.submit(python, *words)
        shared = pool.submit(command, "run", *words, UNIPOOL_POISON="on")
    return output(native.result()).splitlines(), output(shared.result()).splitlines()


def test_gpt2_trains_to_the_same_losses():
    native, shared = both(RESULTS, "gpt2")
    assert shared == native
    assert float(native[-1]) < float(native[0])


def test_resnet_with_cudnn_benchmark():
    native, shared = both(RESULTS, "resnet")
    # The benchmark may pick other algorithms in each process.
    assert list(map(float, shared)) == pytest.approx(list(map(float, native)), rel=0.02)


def test_two_ranks_take_mapped_pages_and_train_to_the_same_losses():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    native, shared = both(*launcher, PROGRAMS / "distributed.py")
    assert shared[-3:] == [native[-2], "mapped", "unipool"]


def test_opinfo_samples_give_the_same_bytes():
    pytest.importorskip("expecttest")
    native, shared = both(RESULTS, "operations")
    ran = [line for line in native if not line.endswith("Error")]
    print(f"{len(ran)} samples of {len({line.split()[0] for line in ran})} operations")
    assert len(ran) > 1500
    different = [a for a, b in zip(native, shared, strict=True) if a != b]
    assert not different, "\n".join(different)
