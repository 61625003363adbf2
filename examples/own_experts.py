"""A language model with its own mixture of experts: `shardplan plan examples/own_experts.py:build ...`."""

import torch
from torch import nn

import shardplan


class Mixture(nn.Module):
    def __init__(self, width: int, inner: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.gate = nn.Parameter(torch.empty(experts, inner, width))
        self.up = nn.Parameter(torch.empty(experts, inner, width))
        self.down = nn.Parameter(torch.empty(experts, width, inner))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrices in (self.gate, self.up, self.down):
            nn.init.normal_(matrices, std=matrices.shape[-1] ** -0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return shardplan.apply_experts(x, chosen, weights, self.up, self.down, self.gate, activation="silu")


class Model(nn.Module):
    def __init__(self, words: int = 256, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Mixture(width, 2 * width, experts=8) for _ in range(2))
        self.head = nn.Linear(width, words)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def build() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    return Model(), (torch.randint(256, (8, 32)), torch.randint(256, (8, 32)))
