"""CuPy prepares the data and PyTorch learns from it, in the same memory."""

import cupy
import torch

import unipool

unipool.install()

signals = cupy.random.rand(4096, 1024, dtype="float32")
features = torch.from_dlpack(cupy.abs(cupy.fft.rfft(signals)))
del signals

model = torch.nn.Linear(features.shape[1], 1).cuda()
model(features).square().mean().backward()
print(unipool.stats())
