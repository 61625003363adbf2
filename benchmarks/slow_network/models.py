"""Small models of one form: a first layer, a row of blocks, and a top that gives the loss."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from examples.own_experts import Mixture

HEAD_WIDTH = 32


class Rotary(nn.Module):
    def __init__(self, seq):
        super().__init__()
        angles = torch.outer(torch.arange(seq), 10_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", angles.sin().repeat(1, 2), persistent=False)

    def forward(self, x):
        seq, (first, second) = x.shape[-2], x.chunk(2, -1)
        return x * self.cos[:seq] + torch.cat([-second, first], -1) * self.sin[:seq]


class Attention(nn.Module):
    columns, rows = ("q", "k", "v"), ("out",)  # as Megatron splits them

    def __init__(self, width, causal, rotary=None):
        super().__init__()
        self.causal, self.rotary = causal, rotary
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            each(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        if self.rotary:
            q, k = self.rotary(q), self.rotary(k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GeluMlp(nn.Module):
    columns, rows = ("up",), ("down",)

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(functional.gelu(self.up(x)))


class SwiGlu(nn.Module):
    columns, rows = ("gate", "up"), ("down",)

    def __init__(self, width):
        super().__init__()
        inner = width * 11 // 4
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, norm, width, feed, attention=None):
        super().__init__()
        self.mixing = attention and nn.Sequential(norm(width), attention)
        self.feed = nn.Sequential(norm(width), feed)

    def forward(self, x):
        if self.mixing:
            x = x + self.mixing(x)
        return x + self.feed(x)


class Top(nn.Module):
    def __init__(self, norm, width, classes):
        super().__init__()
        self.norm, self.head = norm(width), nn.Linear(width, classes, bias=False)

    def forward(self, x, labels):
        x = self.norm(x)
        logits = self.head(x.mean(1) if x.dim() > labels.dim() + 1 else x)
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Network(nn.Module):
    def __init__(self, first, blocks, top):
        super().__init__()
        self.first, self.blocks, self.top = first, nn.Sequential(*blocks), top

    def forward(self, x, labels):
        return self.top(self.blocks(self.first(x)), labels)


def _llama_blocks(width, layers, seq):
    return [
        Block(nn.RMSNorm, width, SwiGlu(width), Attention(width, True, Rotary(seq))) for _ in range(layers)
    ]


def _gelu_blocks(width, layers, causal):
    return [Block(nn.LayerNorm, width, GeluMlp(width), Attention(width, causal)) for _ in range(layers)]


def _language_model(batch, seq, width, blocks, top):
    vocab = top.head.out_features
    tokens = torch.randint(vocab, (batch, seq + 1))
    inputs = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    return Network(nn.Embedding(vocab, width), blocks, top), inputs


def llama(batch, seq=64, vocab=8192, width=256, layers=6):
    return _language_model(
        batch, seq, width, _llama_blocks(width, layers, seq), Top(nn.RMSNorm, width, vocab)
    )


def wide_top(batch, seq=64, vocab=8192, width=128, layers=4):
    """A narrow Llama under two MLP blocks and a head that are four times as wide."""
    wide = 4 * width
    blocks = [*_llama_blocks(width, layers, seq), nn.Linear(width, wide)]
    blocks += [Block(nn.RMSNorm, wide, GeluMlp(wide)) for _ in range(2)]
    return _language_model(batch, seq, width, blocks, Top(nn.RMSNorm, wide, vocab))


def decoder(batch, seq=128, vocab=8192, width=128, layers=4):
    blocks = _gelu_blocks(width, layers, causal=True)
    return _language_model(batch, seq, width, blocks, Top(nn.LayerNorm, width, vocab))


def mixture(batch, seq=64, vocab=256, width=256, layers=4, experts=4):
    blocks = [Block(nn.RMSNorm, width, Mixture(width, 2 * width, experts)) for _ in range(layers)]
    return _language_model(batch, seq, width, blocks, Top(nn.RMSNorm, width, vocab))


def vision_transformer(batch, patches=64, pixels=48, width=128, layers=6, classes=100):
    blocks = _gelu_blocks(width, layers, causal=False)
    model = Network(nn.Linear(pixels, width), blocks, Top(nn.LayerNorm, width, classes))
    return model, (torch.randn(batch, patches, pixels), torch.randint(classes, (batch,)))


_EXAMPLES = {}


@dataclass(frozen=True)
class Job:
    make: partial
    megabits: int | None = None
    """The link's rate, in a second and one direction."""
    memory_limit: int | None = None
    """On the bytes of one rank's live tensors."""

    def __str__(self):
        sizes = ", ".join(f"{name}={size}" for name, size in self.make.keywords.items())
        limit = f", within {self.memory_limit / 2**20:g} MiB" if self.memory_limit else ""
        return f"{self.make.func.__name__}({sizes}) at {self.megabits:,} Mbit/s{limit}"

    @property
    def example(self):
        """The model and one batch, the same in every process. They are shared, so leave them as they are."""
        if (key := repr(self.make)) not in _EXAMPLES:
            torch.manual_seed(0)
            _EXAMPLES[key] = self.make()
        return _EXAMPLES[key]

    @property
    def batch(self):
        return len(self.example[1][0])

    @property
    def blocks(self):
        return len(self.example[0].blocks)

    def build(self):
        """A fresh model, and the batch."""
        model, inputs = self.example
        return copy.deepcopy(model), inputs
