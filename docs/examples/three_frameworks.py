"""Runs out of memory under `python`, and finishes under `unipool run`."""

import cupy
import jax.numpy as jnp
import torch

rows = int(0.6 * torch.cuda.mem_get_info()[1]) // 4096

for _ in range(3):
    torch.ones(rows, 1024, device="cuda")[-1].sum().item()
    cupy.ones((rows, 1024), "float32")[-1].sum().item()
    jnp.ones((rows, 1024)).block_until_ready()
print("done")
