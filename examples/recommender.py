"""A recommender in the manner of DLRM: one table for each feature, dot products of their bags, and an MLP on top."""

import torch
from torch import nn
from torch.nn import functional

ROWS = [40_000_000] * 3 + [10_000_000] * 2 + [1_000_000] * 2 + [30_000] * 19
"""With 128 columns in float32, these 26 tables take 68 GiB."""


def layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


class Recommender(nn.Module):
    def __init__(self, rows: list[int], width: int, hidden: int, *, sparse: bool = True) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(count, width, mode="sum", sparse=sparse) for count in rows
        )
        self.bottom = nn.Sequential(nn.Linear(13, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.top = nn.Sequential(
            layer(width + (len(rows) + 1) ** 2, hidden), *(layer(hidden, hidden) for _ in range(3))
        )
        self.head = nn.Linear(hidden, 1)

    def forward(self, numbers, ids, offsets, clicks):
        """`ids` and `offsets` have one tensor for each table."""
        dense = self.bottom(numbers)
        bags = [table(*lists) for table, *lists in zip(self.tables, ids, offsets, strict=True)]
        features = torch.stack([dense, *bags], dim=1)
        products = (features @ features.transpose(1, 2)).flatten(1)
        logits = self.head(self.top(torch.cat([dense, products], dim=1))).squeeze(1)
        return functional.binary_cross_entropy_with_logits(logits, clicks)


def batch(rows: list[int], samples: int, longest: int) -> tuple:
    """Each bag has up to `longest` ids, and may be empty."""
    lengths = [torch.randint(longest + 1, (samples,), device="cpu") for _ in rows]
    ids = [
        torch.randint(count, (int(each.sum()),), device="cpu")
        for count, each in zip(rows, lengths, strict=True)
    ]
    return (
        torch.randn(samples, 13),
        ids,
        [each.cumsum(0) - each for each in lengths],
        torch.rand(samples).round(),
    )


def build():
    torch.manual_seed(0)
    return Recommender(ROWS, 128, 1024), batch(ROWS, 1024, 20)


def small():
    torch.manual_seed(0)
    return Recommender([101, 7, 58], 6, 19), batch([101, 7, 58], 8, 3)
