"""The GPT-2 of examples/nanogpt.py in PyTorch, trained as nanoGPT does it.

It has bfloat16 autocast, fused attention, fused AdamW and pinned batches, and compiles the model together with its
loss. `gpt2.py` starts this in a process of its own.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm_1 = nn.LayerNorm(width, bias=False)
        self.norm_2 = nn.LayerNorm(width, bias=False)
        self.to_heads = nn.Linear(width, 3 * width, bias=False)
        self.from_heads = nn.Linear(width, width, bias=False)
        self.to_hidden = nn.Linear(width, 4 * width, bias=False)
        self.from_hidden = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        parts = self.to_heads(self.norm_1(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.from_hidden(functional.gelu(self.to_hidden(self.norm_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, vocabulary, layers, heads, width, context):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02 / (2 * layers) ** 0.5 if "from_" in name else 0.02)

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens[:, :-1]) + self.positions)
        logits = functional.linear(self.norm(x), self.embed.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main():
    """Trains afresh for each line that it reads, and answers with the time and the mean loss at each loop's end."""
    options = json.loads(sys.argv[1])
    batches = torch.from_numpy(np.load(options["batches"])).long().pin_memory()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    with torch.device("cuda"):
        model = GPT(**options["model"])
    first = {name: weight.clone() for name, weight in model.state_dict().items()}
    compiled = torch.compile(model)
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if weight.ndim <= 1]

    for line in sys.stdin:
        model.load_state_dict(first)
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, options["b2"]), fused=True)
        marks, losses = [], []
        for tokens, rate in zip(batches[: int(line)], options["rates"], strict=False):
            for group in optimizer.param_groups:
                group["lr"] = rate
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(tokens.to("cuda", non_blocking=True))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            if len(losses) == options["loop_steps"]:
                mean = torch.stack(losses).mean().item()
                marks.append((time.perf_counter(), mean))
                losses = []
        print(json.dumps(marks), flush=True)


if __name__ == "__main__":
    main()
