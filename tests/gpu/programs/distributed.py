"""DDP and FSDP train as the plain model does: as one NCCL rank, or under torchrun over Gloo.

NCCL refuses two ranks on one GPU.
"""

import copy
import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import unipool


def train(model):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(torch.randn(1024, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    return loss


def shard(model):
    mesh = distributed.device_mesh.init_device_mesh("cuda", (distributed.get_world_size(),))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


torch.zeros(1, device="cuda:0")  # or each rank would choose a device of its own
if "WORLD_SIZE" in os.environ:
    distributed.init_process_group("gloo")
    wrappers = [nn.parallel.DistributedDataParallel, FullyShardedDataParallel]
else:
    store, device = distributed.HashStore(), torch.device("cuda:0")
    distributed.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
    wrappers = [nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard]
torch.manual_seed(0)
plain = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))).cuda()
expected = train(copy.deepcopy(plain))
losses = [train(wrap(copy.deepcopy(plain))) for wrap in wrappers]
torch.testing.assert_close(losses, [expected] * len(losses))
if distributed.get_rank() == 0:
    print([loss.item() for loss in losses])
    if torch.cuda.get_allocator_backend() == "unipool":
        print(unipool.stats().source)
    print(torch.cuda.get_allocator_backend())
distributed.destroy_process_group()
