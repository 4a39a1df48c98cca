"""Trains a small Llama for a few steps. Run it with `unipool run --report`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=12,
    num_attention_heads=16,
    use_cache=False,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())

for length in (1024, 768, 1280, 896, 1536, 1024, 640, 1152):
    tokens = torch.randint(config.vocab_size, (8, length), device="cuda")
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.2f}")
