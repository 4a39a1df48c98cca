"""Regions that take most of the GPU. No native allocator sleeps, so there is no native run."""

import re

import pytest
from helpers import ROOT, output, python

import unipool


@pytest.mark.isolated
def test_the_example_generates_the_same_tokens_as_without_sleeping(take_gpu):
    take_gpu()
    script = ROOT / "docs/examples/sleep_and_wake.py"
    slept, awake = output(python(script)), output(python(script, "--awake"))
    print(slept, awake, sep="\n")
    tokens = re.findall(r"\[.*\]", slept)
    assert tokens == re.findall(r"\[.*\]", awake)
    assert len(set(tokens)) > 1, "training changed nothing"
    shares = [int(share) for share in re.findall(r"on (\d+)%", slept)]
    assert len(shares) == 6
    assert min(shares) >= 60


@pytest.mark.isolated
def test_a_wake_that_does_not_fit_leaves_the_region_asleep(gpu):
    import torch

    size = int(0.6 * unipool.stats().device_total)
    with unipool.region("cache"):
        cache = torch.empty(size, dtype=torch.uint8, device="cuda")
    assert unipool.sleep("cache", keep=False) >= size
    in_the_way = torch.ones_like(cache)
    with pytest.raises(MemoryError, match='region "cache" stays asleep'):
        unipool.wake()
    assert unipool.stats().asleep == size
    del in_the_way
    assert unipool.wake() >= size
    assert cache.fill_(3)[-1].item() == 3
