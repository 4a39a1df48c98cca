"""What torch.multiprocessing promises of CUDA tensors, between one sender and one receiver.

    ipc.py native | auto | mapped | plain [kernels | full-gpu]

Only the sender installs unipool. With no second word it runs on the fake driver too.
"""

import ctypes
import io
import multiprocessing.connection
import os
import pickle
import sys
import threading
import time
import traceback

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

MiB = 1 << 20
kept = {}


def serve(inbox, outbox, argument):
    kept["argument"] = argument
    while True:
        try:
            if not (call := inbox.get()):
                break
            outbox.put((True, call[0](*call[1:])))
        except Exception:
            outbox.put((False, traceback.format_exc()))
        call = None
    kept.clear()


class Receiver:
    def __init__(self, argument):
        context = torch.multiprocessing.get_context("spawn")
        self.inbox, self.outbox = context.Queue(), context.Queue()
        self.process = context.Process(
            target=serve, args=(self.inbox, self.outbox, argument), daemon=True
        )
        self.process.start()

    def answer(self):
        multiprocessing.connection.wait([self.outbox._reader, self.process.sentinel], 100)
        self.process.join(0 if self.outbox._reader.poll() else 1)
        assert self.process.is_alive(), f"the receiver ended with {self.process.exitcode}"
        succeeded, result = self.outbox.get(timeout=1)
        assert succeeded, result
        return result

    def __call__(self, *call):
        self.inbox.put(call)
        return self.answer()


def numbers(count, start=0):
    return torch.arange(start, start + count).cuda()


# These run in the receiver.


def keep(name, tensor):
    kept[name] = tensor


def drop(name):
    del kept[name]
    torch.cuda.synchronize()


def read(name):
    return kept[name].cpu().tolist()


def write(name, values):
    kept[name].copy_(torch.tensor(values))
    torch.cuda.synchronize()


def describe(*tensors):
    return [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def address(name):
    return kept[name].data_ptr()


def allocator():
    return torch.cuda.get_allocator_backend()


def send_on(name):
    try:
        reduce_tensor(kept[name])
    except RuntimeError as error:
        return str(error)


def clone_of(name):
    kept["clone"] = kept[name].clone()
    return kept["clone"]


class OnlyPyTorch(pickle.Unpickler):
    """As strict as SGLang's."""

    def find_class(self, module, name):
        assert module.split(".")[0] == "torch", f"the pickle names {module}.{name}"
        return super().find_class(module, name)


def rebuild(name, pickled):
    function, arguments = OnlyPyTorch(io.BytesIO(pickled)).load()
    kept[name] = function(*arguments[:6], 0, *arguments[7:])  # as vLLM sets the device


def open_storage(pickled):
    storage = torch.UntypedStorage._new_shared_cuda(*pickle.loads(pickled))
    return storage.resizable(), storage.nbytes(), storage.cpu().tolist()[:9]


def extremes(tensor):
    return tensor.min().item(), tensor.max().item()


def extremes_once_finished(name):
    torch.cuda.synchronize()
    return extremes(kept[name])


def mark_ends(tensors):
    for tensor in tensors:
        tensor[-1:].copy_(torch.ones(1, dtype=torch.uint8))
    torch.cuda.synchronize()


def read_slowly_and_drop(name):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        kept["seen"] = kept[name].clone()
    del kept[name]


def rebuild_on_a_peer(pickled):
    function, arguments = pickle.loads(pickled)
    tensor = function(*arguments[:6], 1, *arguments[7:])
    seen = tensor.device.index, tensor.cpu().tolist()
    tensor.copy_(torch.tensor([7, 8, 9]))
    return seen


def drop_under_a_blocked_reader(name):
    """Says whether the reader is still blocked after the drop."""
    libc, semaphore = ctypes.CDLL(None), (ctypes.c_long * 8)()
    side, kept["seen"] = torch.cuda.Stream(), kept[name].clone()
    kept["seen"].copy_(torch.zeros(4, dtype=torch.int64))
    torch.cuda.synchronize()
    libc.sem_init(semaphore, 0, 0)
    kept["unblock"] = lambda: libc.sem_post(semaphore)
    kept["timer"] = threading.Timer(10, kept["unblock"])
    kept["timer"].start()
    stream = ctypes.c_void_p(side.cuda_stream)
    assert not ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, libc.sem_wait, semaphore)
    with torch.cuda.stream(side):
        kept["seen"].copy_(kept[name], non_blocking=True)
    del kept[name]
    return not side.query()


def unblock_the_reader():
    kept["timer"].cancel()
    time.sleep(0.2)  # by now a thread that waits for the reader looks only seldom
    kept["unblock"]()
    torch.cuda.synchronize()
    return read("seen")


def write_slowly_and_drop(name):
    torch.cuda._sleep(400_000_000)
    kept.pop(name).fill_(9)


# These run in the sender.


def writes_are_seen_both_ways_and_nothing_moves(receiver):
    whole = numbers(1000)
    before = whole.data_ptr(), torch.cuda.memory_allocated()
    receiver(keep, "view", whole[500:503])
    receiver(write, "view", [7, 8, 9])
    assert whole[499:504].cpu().tolist() == [499, 7, 8, 9, 503]
    whole[500:503].copy_(torch.tensor([1, 2, 3]))
    torch.cuda.synchronize()
    assert receiver(read, "view") == [1, 2, 3]
    assert torch.cuda.memory_allocated() == before[1]
    assert whole.data_ptr() == before[0]
    receiver(drop, "view")


def views_keep_their_layout_and_their_storage(receiver):
    whole = numbers(64).view(8, 8)
    views = [whole, whole.t(), whole[2:, ::2], whole.view(torch.uint8)[1], torch.empty(0).cuda()]
    theirs, ours = receiver(describe, *views), describe(*views)
    assert [each[1:] for each in theirs] == [each[1:] for each in ours]
    assert len({there[0] - here[0] for there, here in zip(theirs[:4], ours, strict=False)}) == 1


def neighbours_are_dropped_one_by_one_and_sent_twice(receiver):
    first, second = numbers(4), numbers(4, 10)
    for name, tensor in [("first", first), ("second", second), ("again", second)]:
        receiver(keep, name, tensor)
    assert receiver(address, "second") == receiver(address, "again")
    receiver(drop, "first")
    receiver(drop, "second")
    assert receiver(read, "again") == [10, 11, 12, 13]
    receiver(drop, "again")
    receiver(keep, "first", first)
    assert receiver(read, "first") == [0, 1, 2, 3]
    receiver(drop, "first")


def the_block_lives_until_the_receiver_drops_it(receiver):
    torch.cuda.ipc_collect()
    start = torch.cuda.memory_allocated()
    receiver(keep, "only", numbers(MiB)[:3])
    receiver(allocator)  # the queue's thread has let go of the tensor
    others = [numbers(MiB, 50) for _ in range(3)]
    torch.cuda.synchronize()
    assert receiver(read, "only") == [0, 1, 2]
    others.clear()
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == start + 8 * MiB
    receiver(drop, "only")
    torch.empty(256 * MiB, dtype=torch.uint8, device="cuda")  # a miss looks for such blocks
    assert torch.cuda.memory_allocated() == start


def a_spawn_argument_arrives_and_cannot_be_sent_on_but_its_clone_can(receiver):
    assert receiver(read, "argument") == [5, 6, 7]
    assert "received from another process" in receiver(send_on, "argument")
    assert receiver(clone_of, "argument").cpu().tolist() == [5, 6, 7]
    assert receiver(allocator) == "native"


def handles_may_be_pickled_and_sent_by_other_means(receiver):
    weight = torch.nn.Parameter(torch.ones(3).cuda())
    receiver(rebuild, "weight", pickle.dumps(reduce_tensor(weight)))
    assert receiver(read, "weight") == [1, 1, 1]
    receiver(drop, "weight")
    storage = numbers(2, 1).untyped_storage()
    opened = receiver(open_storage, pickle.dumps(storage._share_cuda_()))
    assert opened == (False, 16, [1, 0, 0, 0, 0, 0, 0, 0, 2])


def a_graphs_tensor_is_sent_and_follows_its_replays(receiver):
    source, graph = numbers(3), torch.cuda.CUDAGraph()
    receiver(keep, "source", source)
    with torch.cuda.graph(graph):
        result = source.clone()
    receiver(keep, "result", result)
    receiver(write, "source", [4, 5, 6])
    receiver(drop, "source")
    graph.replay()
    torch.cuda.synchronize()
    assert receiver(read, "result") == source.cpu().tolist()
    receiver(drop, "result")


def a_drop_waits_for_no_other_stream_and_its_block_does(receiver):
    receiver(keep, "neighbour", numbers(4))  # natively, the last drop in a segment waits
    receiver(keep, "read", numbers(4, 20))
    receiver(allocator)
    torch.cuda.ipc_collect()
    held = torch.cuda.memory_allocated()

    def is_freed():
        torch.cuda.ipc_collect()
        return torch.cuda.memory_allocated() < held

    is_blocked = receiver(drop_under_a_blocked_reader, "read")
    freed_early = is_freed()
    seen = receiver(unblock_the_reader)
    assert is_blocked and seen == [20, 21, 22, 23]
    assert not freed_early or MODE in ("native", "plain")
    assert is_freed(), "the receiver has synchronized, and the sender was not told of the drop"
    receiver(drop, "neighbour")


def mapped_pages_are_rebuilt_on_a_peer(receiver):
    if MODE != "mapped" or torch.cuda.device_count() < 2:
        return
    tensor = numbers(3)
    assert receiver(rebuild_on_a_peer, pickle.dumps(reduce_tensor(tensor))) == (1, [0, 1, 2])
    assert tensor.cpu().tolist() == [7, 8, 9]


def plain_memory_has_the_drivers_own_handle(receiver):
    if MODE != "plain":
        return
    storage = numbers(2, 1).untyped_storage()
    shared = storage._share_cuda_()
    assert len(shared[1]) == 64
    assert receiver(open_storage, pickle.dumps(shared))[2][::8] == [1, 2]


def a_forked_child_has_no_descriptor_of_ours(receiver):
    if MODE != "auto":
        return
    from unipool.ipc import sender

    (descriptor,) = sender._server().descriptors.values()
    assert not os.get_inheritable(descriptor)
    if not (child := os.fork()):
        os._exit(os.path.lexists(f"/proc/self/fd/{descriptor}"))
    assert os.waitpid(child, 0)[1] == 0


def the_receiver_waits_for_the_senders_kernels(receiver):
    tensor = torch.zeros(MiB, device="cuda")
    assert receiver(extremes, tensor) == (0, 0)  # loads the kernels
    tensor = torch.zeros(MiB, device="cuda")
    torch.cuda._sleep(400_000_000)
    tensor.fill_(3)
    assert receiver(extremes, tensor) == (3, 3)


def a_drop_waits_for_the_current_stream(receiver):
    tensor = torch.zeros(4, device="cuda")
    receiver(keep, "written", tensor)
    receiver(write_slowly_and_drop, "written")
    assert extremes(tensor) == (9, 9)


def no_update_is_lost_while_the_queue_pickles(receiver):
    for _ in range(5):
        weight = torch.zeros(MiB, device="cuda")
        receiver.inbox.put((describe, weight))
        for _ in range(2000):
            weight.add_(1)
        receiver.answer()
        assert extremes(weight) == (2000, 2000)


def a_read_on_another_stream_ends_before_the_block_is_reused(receiver):
    receiver(keep, "slow", torch.ones(16 * MiB, device="cuda"))
    receiver(read_slowly_and_drop, "slow")
    torch.cuda.ipc_collect()
    others = [torch.zeros(16 * MiB, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    assert receiver(extremes_once_finished, "seen") == (1, 1)
    del others


def most_of_the_gpu_is_sent_and_then_reused(receiver):
    total = torch.cuda.mem_get_info()[1]
    for sizes in ([total // 200] * 110, [total // 40] * 32):
        model = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
        for tensor in model:
            tensor[-1:].copy_(torch.zeros(1, dtype=torch.uint8))
        receiver(mark_ends, model)
        assert all(tensor[-1:].cpu() == 1 for tensor in model)
        receiver(allocator)  # both ends have let go of the message
        del model, tensor
        print(f"sent {len(sizes)} of {sizes[0] // MiB} MiB", flush=True)


class OnGpu(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index] * 2


def start_worker(_):
    if MODE != "native":
        import unipool

        unipool.install()


def loader_workers_get_and_give_tensors(receiver):
    loader = DataLoader(
        OnGpu(numbers(40)),
        10,
        num_workers=1,
        multiprocessing_context="spawn",
        worker_init_fn=start_worker,
    )
    assert sum(batch.sum().item() for batch in loader) == 2 * sum(range(40))


CASES = [
    a_spawn_argument_arrives_and_cannot_be_sent_on_but_its_clone_can,
    writes_are_seen_both_ways_and_nothing_moves,
    views_keep_their_layout_and_their_storage,
    neighbours_are_dropped_one_by_one_and_sent_twice,
    the_block_lives_until_the_receiver_drops_it,
    handles_may_be_pickled_and_sent_by_other_means,
    a_graphs_tensor_is_sent_and_follows_its_replays,
    a_drop_waits_for_no_other_stream_and_its_block_does,
    mapped_pages_are_rebuilt_on_a_peer,
    plain_memory_has_the_drivers_own_handle,
    a_forked_child_has_no_descriptor_of_ours,
]
WITH_KERNELS = [
    the_receiver_waits_for_the_senders_kernels,
    a_drop_waits_for_the_current_stream,
    no_update_is_lost_while_the_queue_pickles,
    a_read_on_another_stream_ends_before_the_block_is_reused,
    loader_workers_get_and_give_tensors,
]
MODE = sys.argv[1]


def main():
    if MODE != "native":
        import unipool

        unipool.install(pool=MODE)
    cases = CASES + WITH_KERNELS * ("kernels" in sys.argv)
    if "full-gpu" in sys.argv:
        cases = [most_of_the_gpu_is_sent_and_then_reused]
        argument = None  # the first send would take the model off the pool
    else:
        argument = numbers(3, 5)
    failures = 0
    receiver = Receiver(argument)
    for case in cases:
        started = time.monotonic()
        try:
            case(receiver)
            print(f"passed in {time.monotonic() - started:.2f} s: {case.__name__}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED: {case.__name__}\n{traceback.format_exc()}", flush=True)
    receiver.inbox.put(None)
    receiver.process.join()
    assert receiver.process.exitcode == 0 and not failures


if __name__ == "__main__":
    main()
