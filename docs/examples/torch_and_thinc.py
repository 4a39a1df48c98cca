"""A thinc model around a PyTorch module. CuPy stays on the shared pool."""

import torch
from thinc.api import PyTorchWrapper, Relu, chain, require_gpu

import unipool

unipool.install()
require_gpu()

model = chain(Relu(256, 128), PyTorchWrapper(torch.nn.Linear(256, 10).cuda()))
inputs = model.ops.alloc2f(1024, 128)
model.initialize(X=inputs)
scores = model.predict(inputs)
print(unipool.stats())
