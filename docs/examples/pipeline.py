"""CuPy prepares, PyTorch trains and JAX scores. Run it with `unipool run --trace`."""

import time

import cupy
import jax
import torch

rows = torch.cuda.mem_get_info()[1] // 400_000
layers = [layer for _ in range(16) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).cuda()
score = jax.jit(lambda x: jax.numpy.stack([jax.numpy.tanh(x * k) for k in range(28)]))

for lap in range(3):
    signals = [cupy.random.rand(rows, 1024, dtype="float32") for _ in range(24)]
    features = sum(cupy.log1p(signal) for signal in signals)
    time.sleep(0.4)
    del signals

    loss = model(torch.from_dlpack(features)).square().mean()
    print(loss.item())
    loss.backward()
    torch.cuda.synchronize()

    scores = score(jax.numpy.from_dlpack(features)).block_until_ready()
    time.sleep(0.4)
    if lap == 1:
        try:
            torch.empty(4 * scores.nbytes, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            print(error)
    del scores
