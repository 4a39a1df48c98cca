"""A transformer generates with a CUDA graph and trains in turns, each on 70% of the GPU.

With --awake nothing sleeps, so the cache has to be small. The tokens are the same.
"""

import copy
import sys

import torch
from torch import nn

import unipool

unipool.install()

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH, PROMPTS = 4096, 1024, 16, 8, 256, 8
SLEEPS = "--awake" not in sys.argv
TOTAL = unipool.stats().device_total


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, positions, cache):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            k, v = cache[0].index_copy_(2, positions, k), cache[1].index_copy_(2, positions, v)
        future = torch.arange(LENGTH, device="cuda") > positions[:, None]
        weights = (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions, caches=(None,) * LAYERS):
        x = self.tokens(tokens) + self.positions(positions)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, positions, cache)
        return self.head(x)


def train(text, copies):
    """Returns the most memory that the step added."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    text = text.repeat(copies, 1)
    logits = learner(text, torch.arange(LENGTH, device="cuda"))
    nn.functional.cross_entropy(logits.flatten(0, 1), text.roll(-2, 1).flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - before


@torch.no_grad()
def advance():
    token.copy_(server(token, position, cache[-1]).argmax(-1))
    position.add_(1)


def start():
    cache[-1].zero_()
    position.zero_()
    token.copy_(torch.arange(PROMPTS)[:, None])


def generate():
    start()
    text = []
    for _ in range(LENGTH):
        graph.replay()
        text.append(token.clone())
    return torch.cat(text, 1)


torch.manual_seed(0)
with torch.device("cuda"):
    learner = Transformer().bfloat16()
    optimizer = torch.optim.SGD(learner.parameters(), 0.1)
    sample = torch.randint(VOCABULARY, (PROMPTS, LENGTH))
small, large = [train(sample, copies) for copies in (1, 2, 4)][1:]
copies = int(0.7 * TOTAL / ((large - small) / 2))

with unipool.region("weights"):
    server = copy.deepcopy(learner)
with unipool.region("kv"):
    # As in a server, the cache takes all the room that it is given.
    shape = (LAYERS, 2, PROMPTS, HEADS, LENGTH, WIDTH // HEADS)
    slots = int(0.7 * TOTAL) // (2 * torch.Size(shape).numel()) if SLEEPS else 1
    cache = torch.empty(slots, *shape, dtype=torch.bfloat16, device="cuda")
    token = torch.empty(PROMPTS, 1, dtype=torch.long, device="cuda")
    position = torch.empty(1, dtype=torch.long, device="cuda")
    start()
    advance()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        advance()

for _ in range(3):
    text = generate()
    print(f"generated on {unipool.stats().allocated / TOTAL:.0%}:", text[0, ::32].tolist())
    if SLEEPS:
        unipool.sleep("weights")  # the contents go to pinned host memory
        unipool.sleep("kv", keep=False)  # the contents are dropped
    print(f"trained on {train(text, copies) / TOTAL:.0%}")
    unipool.wake()  # at the same addresses, so the graph replays
    with torch.no_grad():
        for served, learned in zip(server.parameters(), learner.parameters(), strict=True):
            served.lerp_(learned, 0.5)
