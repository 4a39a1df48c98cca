"""DDP and FSDP over NCCL, with one rank, train as the plain model does."""

import copy

import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard


def train(model):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    return loss


def shard(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


distributed.init_process_group(
    "nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0")
)
plain = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).cuda()
expected = train(copy.deepcopy(plain))
for wrap in (nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard):
    torch.testing.assert_close(train(wrap(copy.deepcopy(plain))), expected)
distributed.destroy_process_group()
print(torch.cuda.get_allocator_backend())
