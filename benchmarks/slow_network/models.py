"""Three small models, each with the layout that tensor parallelism usually gives it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel
from torch.nn import functional

HEAD_WIDTH = 32


class Attention(nn.Module):
    def __init__(self, width, causal):
        super().__init__()
        self.causal = causal
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            each(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """With `causal=None` it has no attention."""

    def __init__(self, width, causal):
        super().__init__()
        self.mixing = None if causal is None else nn.Sequential(nn.LayerNorm(width), Attention(width, causal))
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        if self.mixing:
            x = x + self.mixing(x)
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, first, width, layers, classes, causal):
        super().__init__()
        self.first, self.blocks = first, nn.Sequential(*(Block(width, causal) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes, bias=False)

    def forward(self, x, labels):
        x = self.norm(self.blocks(self.first(x)))
        logits = self.head(x.mean(1) if x.dim() > labels.dim() + 1 else x)
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def tensor_parallel_styles(self):
        """Megatron's. Attention's input becomes a DTensor once, so that q, k and v share one all-reduce."""
        styles = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        if self.blocks[0].mixing:
            whole = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
            styles |= {"blocks.*.mixing.1": whole, "blocks.*.mixing.1.out": RowwiseParallel()}
            styles |= {f"blocks.*.mixing.1.{name}": ColwiseParallel() for name in "qkv"}
        if isinstance(self.first, nn.Embedding):
            styles["first"] = RowwiseParallel(input_layouts=Replicate())
            styles["head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        return styles


def decoder(batch, seq=128, vocab=8192, width=128, layers=4):
    tokens = torch.randint(vocab, (batch, seq + 1))
    model = Network(nn.Embedding(vocab, width), width, layers, vocab, causal=True)
    return model, (tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


def vision_transformer(batch, patches=64, pixels=48, width=128, layers=6, classes=100):
    model = Network(nn.Linear(pixels, width), width, layers, classes, causal=False)
    return model, (torch.randn(batch, patches, pixels), torch.randint(classes, (batch,)))


def residual_mlp(batch, features=64, width=384, layers=4, classes=10):
    model = Network(nn.Linear(features, width), width, layers, classes, causal=None)
    return model, (torch.randn(batch, features), torch.randint(classes, (batch,)))


@dataclass(frozen=True)
class Case:
    make: Callable
    batch: int
    micro_batch: int | None = None
    """If given, it binds the planner and the baselines alike."""

    def build(self):
        """The model and one batch, the same in every process."""
        torch.manual_seed(0)
        return self.make(self.batch)


CASES = {
    "decoder": Case(decoder, 16),
    "vit": Case(vision_transformer, 32, micro_batch=4),
    "mlp": Case(residual_mlp, 512),
}
