"""Modules and kinds, with real PyTorch on the fake driver, against the model's own sizes."""

import copy
import gc
import importlib.util
import os
import pickle
import sys
from collections import Counter

import pytest
from helpers import MiB, torch_on_fake_driver

import unipool
from unipool.profiler import models, timeline

pytestmark = [
    pytest.mark.skipif(
        not os.path.isdir(torch_on_fake_driver()["PYTHONPATH"])
        or not all(map(importlib.util.find_spec, ["sympy", "networkx", "filelock"])),
        reason="needs PyTorch, and what torch.compile imports",
    ),
]
LAYERS, WEIGHT, BATCH, SPIKE = 3, 4096, MiB, 64 * MiB


def sizes(by, at="peak"):
    found = Counter()
    for holder in unipool.holders(at=at, by=by):
        found[getattr(holder, by)] += holder.size
    stats = unipool.stats()
    assert found.total() == (stats.allocated_peak if at == "peak" else stats.allocated)
    return found


def build(torch, reentrant=None):
    from torch.utils.checkpoint import checkpoint

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(WEIGHT // 4))

        def forward(self, data):
            return data * self.weight

    class Layer(torch.nn.Module):
        """It saves its input and the product. The output is the next one's input."""

        def __init__(self):
            super().__init__()
            self.mlp = Scale()

        def __call__(self, data):  # as in transformers, which has torch.compile trace the call
            return super().__call__(data)

        def forward(self, data):
            return self.mlp(data).sin()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(copy.deepcopy(Layer()) for _ in range(LAYERS))

        def forward(self, data):
            for layer in self.layers[:]:
                plain = reentrant is None
                data = layer(data) if plain else checkpoint(layer, data, use_reentrant=reentrant)
            return data

    return Model().cuda()


def block(torch, size):
    return torch.empty(size // WEIGHT, WEIGHT // 4, device="cuda")


def train(torch, reentrant=None, wrap=lambda model: model):
    """The peak is at the start of a backward pass that adds to gradients. Nothing outlives it."""
    gc.collect()  # a compiled model is in a cycle
    model = build(torch, reentrant)
    optimizer, run = torch.optim.Adam(model.parameters()), wrap(model)
    data = block(torch, BATCH).requires_grad_()
    for step in range(4):
        loss = run(data).sum()
        if step == 3:
            unipool.reset_peaks()
            loss.register_hook(lambda _: block(torch, SPIKE).shape and None)
        loss.backward()
        data.grad = None
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def check_training(torch):
    weights = LAYERS * WEIGHT
    fixed = {
        "parameters": weights,
        "gradients": weights,
        "optimizer state": 2 * weights,
        "temporaries": SPIKE,
    }
    inputs, products = (LAYERS - 1) * BATCH, LAYERS * BATCH

    def kinds():
        found = sizes("kind")
        # The batch, the loss and its gradient. The last is made before backward, and dies after.
        assert found.pop("other") == BATCH + 8
        return found

    train(torch)
    assert kinds() == fixed | {"activations": inputs + products}
    assert sizes("module") == {
        "layers.*.mlp": 4 * weights + products,
        "layers.*": inputs,
        None: SPIKE + BATCH + 8,
    }
    drawn = timeline.timeline()
    at = drawn.live.index(max(drawn.live))
    assert {kind: each[at] for kind, each in drawn.by_kind.items()} == sizes("kind")
    assert list(map(sum, zip(*drawn.by_kind.values(), strict=True))) == drawn.live

    for reentrant in (False, True):
        train(torch, reentrant)
        assert kinds() == fixed | {"activations": inputs}
        assert sizes("module")["layers.*"] == inputs

    def compiled(function):
        """The usual partitioner would compute everything again, and save nothing."""
        return torch.compile(function, backend="aot_eager_default_partitioner", fullgraph=True)

    train(torch, wrap=compiled)
    assert kinds() == fixed | {"activations": inputs + products}
    assert sizes("module") == {
        "layers.*.mlp": 4 * weights,
        "compiled": inputs + products,
        None: SPIKE + BATCH + 8,
    }
    # Here the modules are traced before any has been called.
    train(torch, wrap=lambda model: compiled(lambda data: model(data)))
    assert kinds() == fixed | {"activations": inputs + products}


def check_recomputation(torch):
    model = build(torch, reentrant=False)

    def spike(*_):
        if torch._C._current_graph_task_id() >= 0:
            block(torch, SPIKE)

    model.layers[-1].mlp.register_forward_hook(spike)
    unipool.reset_peaks()
    data = block(torch, BATCH)
    model(data).sum().backward()
    # The last layer's product has been made again, beside the inputs.
    assert sizes("kind")["activations"] == LAYERS * BATCH
    assert sizes("module")["layers.*.mlp"] >= SPIKE + BATCH
    assert sizes("kind")["temporaries"] == SPIKE


def check_running_out(torch):
    model = build(torch)
    assert sizes("kind", "now") == {"parameters": LAYERS * WEIGHT}
    model.layers[-1].register_forward_hook(lambda *_: block(torch, 1 << 40))
    unipool.reset_peaks()
    with pytest.raises(torch.OutOfMemoryError):
        model(block(torch, BATCH))
    assert sizes("kind")["activations"] == 2 * LAYERS * BATCH


def check_inference(torch):
    model = build(torch)
    unipool.reset_peaks()
    with torch.no_grad():
        model(block(torch, BATCH))
    assert sizes("kind") == {
        "parameters": LAYERS * WEIGHT,
        "temporaries": 3 * BATCH,
        "other": BATCH,
    }


def check_graphs(torch):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kept = block(torch, 16 * MiB)
    assert sizes("kind", "now")["graphs"] // MiB == kept.nbytes // MiB
    del graph


def check_attributes_that_hide_methods(torch):
    model = build(torch)
    model.modules = model.children = []
    model(block(torch, BATCH))
    assert sizes("module", "now")["layers.*.mlp"] == LAYERS * WEIGHT


def check_our_code_is_not_compiled(torch):
    class Broken(torch.nn.Module):
        def forward(self, data):
            for _ in range(2):  # so its callers run uncompiled, and compile what they call
                torch._dynamo.graph_break()
            return data + 1

    model = torch.nn.Sequential(Broken())
    torch.compile(lambda data: model(data), backend="eager")(torch.ones(1))
    compiled = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
    assert not compiled(models._FirstCall.__get__.__code__)


def check_modules_are_as_they_were(torch):
    module = torch.nn.Sequential(torch.nn.PReLU())
    module(data := torch.ones(1))
    for other in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert other(data) == 1
    torch.utils.swap_tensors(module[0].weight, torch.nn.Parameter(torch.ones(1)))
    called = []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
    module(data)
    sys.setprofile(None)
    assert called
    assert not [file for file in called if file.startswith(os.path.dirname(unipool.__file__))]


@pytest.mark.isolated(**torch_on_fake_driver())
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_each_kind_and_module_has_its_size():
    """One test, since importing PyTorch takes most of the time."""
    unipool.install(profile=True)
    import torch

    for check in (
        check_running_out,
        check_inference,
        check_recomputation,
        check_training,
        check_graphs,
        check_our_code_is_not_compiled,
        check_attributes_that_hide_methods,
        check_modules_are_as_they_were,
    ):
        check(torch)
        gc.collect()


@pytest.mark.isolated(**torch_on_fake_driver("2.6.0"))
def test_torchscript_takes_a_module_that_has_been_called():
    unipool.install(profile=True, exclude="torch")
    import torch

    module = torch.nn.Sequential(torch.nn.PReLU())
    module(data := torch.ones(1))
    for other in (torch.jit.script(module), torch.jit.trace(module, data)):
        assert other(data) == 1
        assert not other._c.hasattr("_compiled_call_impl")
