"""Trains a model that no rank ever holds whole, and goes on from its last save under whatever plan it is given.

shardplan plan examples/train_resumable.py:build --cluster cpu:4 -o plan.json
torchrun --nproc-per-node 4 examples/train_resumable.py plan.json run --steps 10
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import shardplan

VOCAB, WIDTH, BATCH, SEQ = 256, 64, 8, 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        angles = torch.outer(torch.arange(SEQ), 100 ** -torch.linspace(0, 1, WIDTH))
        self.register_buffer("positions", angles.sin(), persistent=False)

    def forward(self, tokens, labels):
        logits = self.head(self.mlp(self.embed(tokens) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(step):
    tokens = torch.randint(VOCAB, (BATCH, SEQ), generator=torch.Generator().manual_seed(step))
    return tokens, (tokens + 1) % VOCAB


def build():
    with shardplan.without_weights():
        return Model(), batch(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--export", help="A new folder for the weights, as safetensors")
    options = parser.parse_args()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    model = shardplan.parallelize(build()[0], options.plan, seed=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    done = shardplan.load(options.folder, model, optimizer, missing_ok=True).get("step", 0)
    for step in range(done + 1, options.steps + 1):
        loss = shardplan.accumulate(model, batch(step))
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            shardplan.save(options.folder, model, optimizer, extra={"step": step}, keep=2)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if options.export:
        shardplan.save_weights(options.export, model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
