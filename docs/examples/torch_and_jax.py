"""JAX computes with what PyTorch has freed."""

import jax.numpy as jnp
import torch

import unipool

unipool.install()

activations = torch.randn(8192, 8192, device="cuda")
summary = jnp.from_dlpack(activations.mean(0))
del activations

covariance = jnp.outer(summary, summary).block_until_ready()
print(unipool.stats())
