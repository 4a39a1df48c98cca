"""A trainer sends its weights to an engine. Each case gets a new pair of processes.

    ipc_weights.py native | unipool  CASE...

It runs on the fake driver too.
"""

import multiprocessing
import resource
import sys
import time

import torch
import torch.multiprocessing

MiB = 1 << 20
FORK = multiprocessing.get_context("fork")


def new(size, mark=None):
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    if mark is not None:
        set_mark(tensor, mark)
    return tensor


def set_mark(tensor, mark):
    tensor[-1:].copy_(torch.tensor([mark], dtype=torch.uint8))
    torch.cuda.synchronize()


def marks(tensors):
    return [tensor[-1:].cpu().item() for tensor in tensors]


def most_of_the_gpu(pieces, mark):
    return [new(torch.cuda.mem_get_info()[1] * 7 // 10 // pieces, mark) for _ in range(pieces)]


def offload():
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() // MiB


def take_a_turn(mark):
    assert marks(most_of_the_gpu(8, mark)) == [mark] * 8
    return offload()


def serve(pipe, trainers_end):
    trainers_end.close()
    while call := pipe.recv():
        result = globals()[call[0]](*call[1:])
        del call
        pipe.send(result)


def a_captured_weight_is_updated_in_place_after_a_large_temporary(engine):
    new(6 << 30)
    weight, graph = new(256 * MiB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = weight[-1:].clone()
    engine(set_mark, weight, 2)
    graph.replay()
    assert marks([weight, result]) == [2, 2]


def what_a_trainer_keeps_does_not_grow(engine):
    kept = []
    for step in range(8):
        weights = [new(size * MiB) for _ in range(16) for size in (12, 32, 48)]
        assert engine(marks, [new((256 + 8 * step) * MiB, step)]) == [step]
        del weights
        kept.append(offload())
    # Other processes on the GPU can delay one step's drop until the next.
    assert min(kept[-3:]) <= kept[0] + 64, f"MiB kept after each step: {kept}"


def a_tensor_that_the_pool_cannot_send_is_refused_and_unharmed(engine):
    weight = new(6 << 30, 3)
    before = weight.data_ptr(), torch.cuda.memory_allocated()
    try:
        assert engine(marks, [weight]) == [3] and NATIVE
    except RuntimeError as error:
        assert "UNIPOOL_POOL=mapped" in str(error) and not NATIVE, error
    assert (weight.data_ptr(), torch.cuda.memory_allocated(), marks([weight])) == (*before, [3])


def sent_weights_make_room_for_the_engine(engine):
    assert engine(marks, most_of_the_gpu(8, 4)) == [4] * 8
    kept = offload()
    assert kept < 64, f"the trainer keeps {kept} MiB"
    engine(take_a_turn, 5)


def twenty_updates_each_fill_most_of_the_gpu(engine):
    for step in range(20):
        weights = most_of_the_gpu(32, step)
        assert engine(marks, [weights[step]]) == [step]
        del weights
        kept = offload(), engine(take_a_turn, step)
        assert max(kept) < 64, f"MiB kept in step {step}: {kept}"


def train(case):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, most), most))
    pipe, theirs = FORK.Pipe()
    process = FORK.Process(target=serve, args=(theirs, pipe))
    process.start()
    theirs.close()

    def engine(function, *arguments):
        pipe.send((function.__name__, *arguments))
        return pipe.recv()

    try:
        globals()[case](engine)
    finally:
        if process.is_alive():
            pipe.send(None)
        process.join()
    assert process.exitcode == 0


NATIVE = sys.argv[1] == "native"
if not NATIVE:
    import unipool

    unipool.install()
failed = []
for name in sys.argv[2:]:
    started, trainer = time.monotonic(), FORK.Process(target=train, args=(name,))
    trainer.start()
    trainer.join()
    failed += [name] * bool(trainer.exitcode)
    print(f"{time.monotonic() - started:.2f} s, exit status {trainer.exitcode}: {name}", flush=True)
assert not failed
