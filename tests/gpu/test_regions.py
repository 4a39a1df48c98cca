"""Sleep and wake under real frameworks. No native allocator sleeps, so there is no native run.

Touching sleeping memory ends a process's use of CUDA, so each test has its own.
"""

import gc

import pytest
from helpers import MiB

import unipool

pytestmark = pytest.mark.isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")


def asleep():
    print(unipool.holders())
    return unipool.stats().asleep


def test_three_frameworks_sleep_in_one_region(torch, cupy):
    jnp = pytest.importorskip("jax.numpy")
    count = 16 * MiB
    with unipool.region("model"):
        tensor = torch.arange(count, dtype=torch.int32, device="cuda")
        array = cupy.arange(count, dtype="int32") + 1
        other = (jnp.arange(count, dtype="int32") + 2).block_until_ready()
    for _ in range(2):
        assert unipool.sleep("model") >= 3 * 4 * count
        assert asleep() >= 3 * 4 * count
        sleepers = {each.framework for each in unipool.holders() if each.asleep}
        assert sleepers == {"torch", "cupy", "jax"}
        # Each goes on working, in what may be the same pages.
        assert torch.ones(count, device="cuda").sum().item() == count
        assert cupy.ones(count).sum().item() == count
        assert int((jnp.arange(count, dtype="int32") + 2)[-1]) == count + 1
        unipool.wake()
        wanted = torch.arange(count, dtype=torch.int32, device="cuda")
        assert torch.equal(tensor, wanted)
        assert bool((array == cupy.arange(count) + 1).all())
        assert bool((other == jnp.arange(count) + 2).all())


def test_lasting_workspaces_stay_awake(torch, cupy):
    def work():
        layer = torch.nn.Linear(512, 512, device="cuda", dtype=torch.half)  # cuBLASLt, for the bias
        rows = torch.ones(16, 512, device="cuda", dtype=torch.half)
        (layer(rows) @ layer.weight).sum().backward()  # another handle, on autograd's thread
        cupy.fft.fft(cupy.ones(100_003, "complex64"))  # a prime length needs a workspace
        cupy.fft.fft2(cupy.ones((1009, 1009), "complex64"))
        noise = torch.empty(16, 512, device="cuda", dtype=torch.half)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(noise.normal_()) @ layer.weight  # another stream, and the generator's state
        graph.replay()
        torch.cuda.synchronize()
        return graph, layer, noise

    with unipool.region("first use"):
        graph = work()[0]
    gc.collect()
    unipool.sleep(keep=False)
    # Only the graph's scratch, which is one small segment. In it, a workspace would need another.
    assert asleep() < 3 * MiB
    assert [each.count for each in unipool.holders() if each.asleep] == [1]
    assert work()[2].isfinite().all()
    del graph


def test_graphs_that_share_their_scratch_sleep_and_replay(torch):
    source = torch.zeros(16 * MiB, device="cuda")
    (source + 1).max()
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(3)], []
    pool = torch.cuda.graph_pool_handle()
    with unipool.region("graphs"):
        for graph in graphs:
            with torch.cuda.graph(graph, pool):
                results.append((source + 1).max())
    for lap in range(3):
        unipool.sleep(keep=False)
        assert 64 * MiB <= asleep() < 128 * MiB
        with torch.cuda.graph(torch.cuda.CUDAGraph(), pool):
            source.add_(1)
            with pytest.raises(RuntimeError, match='region "graphs" is asleep'):
                source.clone()
        source.fill_(lap)
        unipool.wake()
        for graph, result in zip(graphs, results, strict=True):
            graph.replay()
            assert result.item() == lap + 1
    del graph, graphs, result, results
    torch.cuda.empty_cache()
    assert unipool.sleep() == 0


def test_gradients_follow_their_backward_call(torch):
    weight = torch.ones(8 * MiB, device="cuda", requires_grad=True)
    with unipool.region("gradients"):
        weight.square().sum().backward()
    unipool.sleep()
    assert asleep() == 32 * MiB
    unipool.wake()
    assert (weight.grad == 2).all()


def test_mistakes_are_named(torch, cupy):
    ones = torch.ones(8, device="cuda")
    with unipool.region("weights"):
        unipool.sleep()
        with pytest.raises(RuntimeError, match='region "weights" is asleep'):
            ones.clone()
        with pytest.raises(RuntimeError, match='region "weights" is asleep'):
            cupy.empty(8)
    unipool.wake()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ones.add_(1)
        with pytest.raises(unipool.Error, match="being captured"):
            unipool.sleep()
