"""Prints results that must not depend on the allocator, one to a line."""

import hashlib
import os
import sys
import warnings

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch


def train(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for step in range(8):
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        optimizer.step()
        print(loss.item())


def gpt2():
    import transformers

    torch.use_deterministic_algorithms(True)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())

    def loss_of(step):
        tokens = torch.randint(500, (2, 100 + 16 * step), device="cuda")
        return model(tokens, labels=tokens).loss

    train(model, loss_of)


def resnet():
    import cupy
    import torchvision

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    model = torchvision.models.resnet18().cuda()
    images = torch.randn(8, 3, 64, 64, device="cuda")

    def loss_of(_):
        cupy.random.rand(1 << 20).sum()
        return model(images).square().mean()

    train(model, loss_of)


def digest(results):
    sha = hashlib.sha256()
    for result in torch.utils._pytree.tree_leaves(results):
        if isinstance(result, torch.Tensor):
            result = result.detach().to_dense().resolve_conj().resolve_neg().cpu().numpy().tobytes()
        sha.update(repr(result).encode())
    return sha.hexdigest()[:12]


def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    for op in op_db:
        # The first kind returns uninitialized memory, and the second takes long to compile.
        if (
            "empty" in op.name
            or op.name.startswith(("jiterator", "special."))
            or "resize" in op.name
        ):
            continue
        if torch.float32 not in op.supported_dtypes("cuda"):
            continue
        torch.manual_seed(0)
        for index, sample in zip(range(6), op.sample_inputs("cuda", torch.float32), strict=False):
            try:
                results = op(sample.input, *sample.args, **sample.kwargs)
                # After its output come padded buffers, which it does not write in full.
                outcome = digest(results[0] if "_attention_forward" in op.name else results)
            except Exception as error:
                outcome = type(error).__name__
            print(op.full_name, index, outcome)


torch.manual_seed(0)
globals()[sys.argv[1]]()
