"""DataLoader workers, and scenario F5: a spawned worker writes to a tensor that it was sent."""

import torch
from torch.utils.data import DataLoader


def write(inbox, outbox):
    tensor = inbox.get()
    tensor += 1
    torch.cuda.synchronize()
    outbox.put((torch.full((4,), 9.0, device="cuda"), torch.cuda.get_allocator_backend()))
    del tensor
    inbox.get()


if __name__ == "__main__":
    whole = torch.arange(1000.0, device="cuda")
    for method in ("fork", "spawn"):
        loader = DataLoader(
            range(100), 10, num_workers=2, pin_memory=True, multiprocessing_context=method
        )
        assert sum(batch.cuda(non_blocking=True).sum() for batch in loader) == 4950

    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.SimpleQueue(), context.Queue()
    worker = context.Process(target=write, args=(inbox, outbox), daemon=True)
    worker.start()
    allocated = torch.cuda.memory_allocated()
    inbox.put(whole[500:])
    reply, workers_backend = outbox.get(timeout=100)
    assert torch.cuda.memory_allocated() == allocated
    assert whole[[499, 500]].tolist() == [499, 501]
    assert reply.tolist() == [9] * 4
    del reply
    inbox.put(None)
    worker.join()
    assert worker.exitcode == 0
    assert workers_backend == torch.cuda.get_allocator_backend()
    print(workers_backend)
