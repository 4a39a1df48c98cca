"""Graphs, compilation, processes and trainers. Every test passes on the native allocator too."""

import pytest
from helpers import ROOT, MiB, command, output, python

import unipool


def network(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).cuda()


def test_a_graph_replays_exactly_while_others_allocate(torch, shared):
    source = torch.zeros(1024, device="cuda")
    older = torch.full_like(source, 5)
    keep_alive = None if shared else older  # the native allocator leaves this to the program
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        temporary = source + older
        del older
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = temporary * 2
        temporary.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        del temporary
    for step in range(1000):
        others = [torch.full_like(source, -1) for _ in range(3)]
        source.fill_(step)
        graph.replay()
        assert result.eq((step + 5) * 2).all() and torch.stack(others).eq(-1).all()
        if step == 10:
            reserved = torch.cuda.memory_reserved()
    assert torch.cuda.memory_reserved() <= reserved
    del keep_alive


@pytest.mark.parametrize("size", [4096, 64 * MiB])
def test_record_stream_protects_a_slow_read(torch, cupy, size):
    def block():
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    # Loading a kernel for the first time would wait for the slow stream.
    cupy.full(size, 3, "uint8")
    block().fill_(2)
    side, seen = torch.cuda.Stream(), block()
    data = block().fill_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        seen.copy_(data)
    data.record_stream(side)
    del data
    others = [block().fill_(2) for _ in range(3)]
    others += [cupy.full(size, 3, "uint8") for _ in range(3)]
    torch.cuda.synchronize()
    assert seen.eq(1).all()


def test_make_graphed_callables(torch):
    model, data = network(torch), torch.randn(8, 64, device="cuda")
    expected = model(data).detach()
    graphed = torch.cuda.make_graphed_callables(model, (torch.zeros_like(data),))
    graphed(data).sum().backward()
    torch.testing.assert_close(graphed(data), expected)
    torch.testing.assert_close(model[2].bias.grad, torch.full((64,), 8.0, device="cuda"))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_compile_with_cupy_between_steps(torch, cupy, mode):
    from torch._inductor import cudagraph_trees

    torch._dynamo.reset()
    model = network(torch)
    compiled = torch.compile(model, mode=mode)
    for _ in range(6):
        data = torch.randn(32, 64, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(data).square().mean()
        assert float(cupy.ones(4096).sum()) == 4096
        found = torch.autograd.grad(loss, model.parameters())
        expected = torch.autograd.grad(model(data).square().mean(), model.parameters())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    if mode != "default":
        assert any(cudagraph_trees.get_container(0).tree_manager.roots.values())


@pytest.mark.parametrize("script", ["distributed", "workers", "trainers"])
def test_whole_program(shared, script, tmp_path):
    path = ROOT / f"tests/gpu/programs/{script}.py"
    result = command("run", path, cwd=tmp_path) if shared else python(path, cwd=tmp_path)
    assert output(result).splitlines()[-1] == ("unipool" if shared else "native")


@pytest.mark.isolated(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_a_graph_keeps_the_expandable_segments_that_were_asked_for(torch, shared):
    source, graph = torch.ones(16 * MiB, device="cuda"), torch.cuda.CUDAGraph()
    start = shared and unipool.stats().frameworks["torch"]
    with torch.cuda.graph(graph):
        result = (source + 1) * 2
    graph.replay()
    assert result.min() == result.max() == 4
    segments = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == graph.pool()]
    assert segments and all(segment["is_expandable"] for segment in segments)
    if shared:
        assert unipool.stats().frameworks["torch"] >= start + 128 * MiB
        del graph
        torch.cuda.empty_cache()
        assert 64 * MiB <= unipool.stats().frameworks["torch"] - start < 128 * MiB
        del result
        torch.cuda.empty_cache()
        assert unipool.stats().frameworks["torch"] < start + MiB
