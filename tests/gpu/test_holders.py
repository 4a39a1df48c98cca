"""What holds memory, with real kernels. With --native the programs run, unexamined."""

import re
import runpy
import sys
import time
from collections import Counter

import pytest
from helpers import ROOT, MiB

import unipool
from unipool.profiler import timeline

isolated = pytest.mark.isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
LEAKS = ROOT / "docs/examples/leaks.py"


def here():
    return sys._getframe(1).f_lineno


def line_with(text):
    return 1 + [text in line for line in LEAKS.read_text().splitlines()].index(True)


@isolated
def test_three_leaks_are_named_by_holders_the_error_and_the_plot(shared, torch, tmp_path, capsys):
    if shared:
        unipool.install(sites=True, trace=tmp_path / "trace.csv")
    program = runpy.run_path(str(LEAKS))
    assert float(program["states"][-1][0, 0]) == 0.5**31
    if not shared:
        return
    leaks = [
        ("torch", line_with("outputs.append"), 48 * MiB),
        ("cupy", line_with("spectra.append"), 32 * MiB),
        ("jax", line_with("states.append"), 16 * MiB),
    ]
    grown = unipool.holders() - program["before"]
    # Rounded, since JAX frees its scalars a little late.
    assert [(h.framework, h.file, h.line, h.function, round(h.size / MiB)) for h in grown[:3]] == [
        (name, str(LEAKS), line, "step", 30 * size // MiB) for name, line, size in leaks
    ]

    too_much = 2 * unipool.stats().device_total
    named = ".*".join(f"by {name} at [^;]*leaks.py:{line} in step" for name, line, _ in leaks)
    with pytest.raises(torch.OutOfMemoryError, match=named):
        torch.empty(too_much, dtype=torch.uint8, device="cuda")
    with pytest.raises(MemoryError, match=named):
        program["cupy"].empty(too_much, "uint8")

    unipool.install(trace=False)
    capsys.readouterr()
    plot = pytest.importorskip("unipool.profiler.plot")
    plot.main(str(tmp_path / "trace.csv"), str(tmp_path / "leaks.png"), 0, "line")
    printed = capsys.readouterr().out.splitlines()[1:4]
    assert [re.findall(r"leaks.py:(\d+) in step \((\w+)\)", row) for row in printed] == [
        [(str(line), name)] for name, line, _ in leaks
    ]


@isolated
def test_backward_lends_its_line_and_tag_to_autograds_thread(shared, torch):
    if shared:
        unipool.install(sites=True)
    weights = torch.ones(MiB, device="cuda", requires_grad=True)
    kept = []

    def keep(gradient):
        kept.extend([gradient.repeat(2), here()])

    weights.register_hook(keep)
    with unipool.tag("forward"):
        loss = (weights * weights).sum()
    with unipool.tag("backward"):
        loss.backward(), (line := here())
    assert float(weights.grad[0]) == 2
    if shared:
        found = {(h.size, h.file, h.line) for h in unipool.holders() if h.tag == "backward"}
        assert found == {(4 * MiB, __file__, line), (8 * MiB, __file__, kept[1])}


@isolated
def test_a_cache_in_one_framework_gives_way_to_each_other_framework(shared, torch, cupy):
    jnp = pytest.importorskip("jax.numpy")
    size = torch.cuda.get_device_properties(0).total_memory // 200 // MiB * MiB
    makers = [
        lambda: torch.ones(size, dtype=torch.uint8, device="cuda"),
        lambda: cupy.ones(size, "uint8"),
        lambda: jnp.ones(size, "uint8"),
    ]
    if shared:
        unipool.install(limit=size * 3 // 2)
    cache = []
    with unipool.on_shortage(lambda *_: cache.clear()):
        for make in makers:
            cache.append(makers[0]())
            assert int(make()[-1]) == 1
            assert len(cache) == 0 or not shared
    if shared:
        assert unipool.stats().failures == 0
        deadline = time.monotonic() + 10
        while unipool.stats().allocated >= size and time.monotonic() < deadline:
            time.sleep(0.01)  # JAX frees on a thread of its own
        available = unipool.stats().available
        assert available >= size
        torch.empty(available, dtype=torch.uint8, device="cuda")


def sizes_at_peak(by):
    found = unipool.holders(at="peak", by=by)
    print(found)
    assert sum(holder.size for holder in found) == unipool.stats().allocated_peak
    sizes = Counter()
    for holder in found:
        sizes[getattr(holder, by)] += holder.size
    return sizes


def add_spike(torch, loss, size):
    """Puts the peak at the start of the backward pass, where all that was saved is live."""

    def spike(_):
        torch.empty(size, dtype=torch.uint8, device="cuda")

    loss.register_hook(spike)
    return loss


@isolated
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trainers_peak_with_lora_has_the_models_sizes(shared, torch, tmp_path, checkpointing):
    transformers = pytest.importorskip("transformers")
    if shared:
        unipool.install(profile=True)
    layers, width, inner, words, rank, batch, length, spike = (
        4,
        256,
        1024,
        512,
        8,
        4,
        256,
        256 * MiB,
    )

    class Lora(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base
            self.down = torch.nn.Linear(width, rank, bias=False)
            self.up = torch.nn.Linear(rank, width, bias=False)

        def forward(self, data):
            return self.base(data) + self.up(self.down(data))

    class Trainer(transformers.Trainer):
        passes = 0

        def compute_loss(self, *arguments, **keywords):
            loss = super().compute_loss(*arguments, **keywords)
            self.passes += 1
            # The last pass has the optimizer's state, and the gradients of the one before.
            return add_spike(torch, loss, spike) if self.passes == 4 else loss

    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
        attn_implementation="eager",
        tie_word_embeddings=False,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = Lora(layer.self_attn.q_proj)
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=2,
        gradient_checkpointing=checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        max_steps=2,
        optim="adamw_torch",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    tokens = torch.arange(length)
    data = [{"input_ids": tokens, "labels": tokens}] * (4 * batch)
    assert Trainer(model, arguments, train_dataset=data).train().global_step == 2
    if not shared:
        return
    kinds, modules = sizes_at_peak("kind"), sizes_at_peak("module")

    trained = 4 * layers * 2 * width * rank
    frozen = 4 * (layers * (4 * width + 3 * inner + 2) * width + (2 * words + 1) * width)
    assert kinds["parameters"] == frozen + trained
    assert (kinds["gradients"], kinds["optimizer state"]) == (trained, 2 * trained)
    assert spike <= kinds["temporaries"] < spike + MiB
    # The product with the gate saves this projection's output, unless it is made again later.
    outputs = 0 if checkpointing else 4 * batch * length * inner
    assert modules["model.layers.*.mlp.up_proj"] == layers * (4 * width * inner + outputs)
    assert modules["model.layers.*.self_attn.q_proj.up"] == 4 * trained // 2

    # A forward pass leaves allocated what it has saved. With checkpointing the embeddings are a
    # leaf that outlives the backward pass, and so count as other.
    ids = tokens.repeat(batch, 1).cuda()
    before = torch.cuda.memory_allocated()
    loss = model.train()(input_ids=ids, labels=ids).loss
    saved = torch.cuda.memory_allocated() - before
    assert loss.requires_grad
    assert kinds["activations"] == pytest.approx(
        saved, rel=0.05, abs=2 * 4 * batch * length * width
    )


@isolated
def test_inductor_hides_modules_but_not_kinds_and_a_graphs_pool_is_its_own_kind(shared, torch):
    if shared:
        unipool.install(profile=True)
    width, rows, spike = 512, 4096, 256 * MiB
    linears = [torch.nn.Linear(width, width, bias=False) for _ in range(2)]
    model = torch.nn.Sequential(*linears).cuda()
    compiled, data = torch.compile(model, fullgraph=True), torch.ones(rows, width, device="cuda")
    compiled(data).sum().backward()
    if shared:
        unipool.reset_peaks()
    add_spike(torch, compiled(data).sum(), spike).backward()
    if shared:
        kinds, modules = sizes_at_peak("kind"), sizes_at_peak("module")
        assert kinds["parameters"] == kinds["gradients"] == 2 * 4 * width * width
        assert kinds["activations"] == 4 * rows * width <= modules["compiled"]
        assert modules["Sequential.*"] == kinds["parameters"] + kinds["gradients"]

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = torch.ones(32 * MiB, dtype=torch.uint8, device="cuda")
    graph.replay()
    assert int(captured[-1]) == 1
    if shared:
        unipool.reset_peaks()
        assert 32 * MiB <= sizes_at_peak("kind")["graphs"] < 36 * MiB


@isolated
def test_a_pipeline_of_three_frameworks_has_its_peak_and_timeline(shared, torch, cupy):
    jnp = pytest.importorskip("jax.numpy")
    if shared:
        unipool.install(profile=True)
    rows, width = 16384, 1024
    size = 4 * rows * width
    model = torch.nn.Sequential(torch.nn.Linear(width, 2 * width, bias=False)).cuda()
    with torch.no_grad():
        model(torch.ones(8, width, device="cuda"))  # for cuBLAS's workspace
        frames, cupys_line = cupy.ones((rows, width), "float32"), here()
        features = model(torch.from_dlpack(frames))
        torch.cuda.synchronize()
        scores, jaxs_line = jnp.ones((3 * rows, width), "float32").block_until_ready(), here()
    del frames, features, scores
    if not shared:
        return
    modules = sizes_at_peak("module")
    assert 0 <= modules["Sequential.*"] - (2 * size + 4 * width * 2 * width) <= 40 * MiB
    for by in ("line", "module", "kind"):
        others = [h for h in unipool.holders(at="peak", by=by) if h.framework != "torch"]
        assert [(h.framework, h.line, round(h.size / MiB)) for h in others[:2]] == [
            ("jax", jaxs_line, 3 * size // MiB),
            ("cupy", cupys_line, size // MiB),
        ], others

    drawn = timeline.timeline()
    at = drawn.live.index(unipool.stats().allocated_peak)
    assert max(drawn.live) == drawn.live[at] <= drawn.held[at] <= drawn.device[at]
    assert drawn.by_framework["cupy"][at] == size
    assert drawn.by_kind["parameters"][at] == 4 * width * 2 * width
    for series in (drawn.by_framework, drawn.by_kind):
        assert list(map(sum, zip(*series.values(), strict=True))) == drawn.live
