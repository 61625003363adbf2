"""A small decoder whose head reaches its loss in each of the ways that people write."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

CLASSES = 37


@dataclass(frozen=True)
class Head:
    bias: bool = False
    tied: bool = False
    frozen: bool = False
    shift: bool = False
    cap: float = 0.0
    scale: float = 1.0
    reduction: str = "mean"
    ignore_index: int = -100
    smoothing: float = 0.0
    classes: int = CLASSES


class GatedBlock(nn.Module):
    damping = 0.5

    def __init__(self, width, dropout):
        super().__init__()
        self.gain = nn.Parameter(1 + torch.randn(width) / 10)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, bias=False)
        self.down, self.dropout = nn.Linear(2 * width, width), nn.Dropout(dropout)

    def forward(self, x):
        normal = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        inner = functional.silu(self.gate(normal)) * self.up(normal)
        return x + self.dropout(torch.tanh(self.down(inner) * self.damping))


class HeadedDecoder(nn.Module):
    def __init__(self, head=None, width=16, layers=2, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.way = head = head or Head()
        self.embedding = nn.Embedding(head.classes, width)
        self.layers = nn.ModuleList(GatedBlock(width, dropout) for _ in range(layers))
        self.head = nn.Linear(width, head.classes, bias=head.bias).requires_grad_(not head.frozen)
        if head.tied:
            self.head.weight = self.embedding.weight

    def logits(self, tokens):
        x, way = self.embedding(tokens), self.way
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x).float()
        logits = logits * way.scale if way.scale != 1 else logits
        return torch.tanh(logits / way.cap) * way.cap if way.cap else logits

    def loss(self, logits, labels):
        way = self.way
        if way.shift:
            logits, labels = logits[:, :-1].contiguous(), labels[:, 1:]
        return functional.cross_entropy(
            logits.reshape(-1, way.classes),
            labels.reshape(-1),
            reduction=way.reduction,
            ignore_index=way.ignore_index,
            label_smoothing=way.smoothing,
        )

    def forward(self, tokens, labels):
        return self.loss(self.logits(tokens), labels)


class ReturnsLogits(HeadedDecoder):
    def forward(self, tokens, labels):
        logits = self.logits(tokens)
        return self.loss(logits, labels), logits


def batch(head=None, samples=4, seq=12):
    """The samples count different numbers of labels, and the last counts none."""
    head, generator = head or Head(), torch.Generator().manual_seed(seq)
    tokens, labels = torch.randint(head.classes, (2, samples, seq), generator=generator)
    labels[0, seq // 2 :] = labels[-1] = head.ignore_index
    return {"tokens": tokens.clone(), "labels": labels.clone()}
