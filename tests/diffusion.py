"""A small diffusion transformer and a small U-Net, each predicting the noise in an image."""

import math

import torch
from torch import nn
from torch.nn import functional


def timestep_features(steps, width):
    angles = steps[:, None].float() * torch.exp(-math.log(1000) * torch.arange(width // 2) / width)
    return torch.cat([angles.cos(), angles.sin()], -1)


def noised(images, noise, steps):
    level = (steps / 100).view(-1, 1, 1, 1)
    return (1 - level).sqrt() * images + level.sqrt() * noise


class AdaptiveBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.modulation, self.attention = (
            nn.Linear(width, 6 * width),
            nn.MultiheadAttention(width, 4, batch_first=True),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 40), nn.GELU("tanh"), nn.Linear(40, width))

    def forward(self, x, condition):
        shift, scale, gate, shift2, scale2, gate2 = self.modulation(functional.silu(condition))[
            :, None
        ].chunk(6, -1)
        h = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        x = x + gate * self.attention(h, h, h, need_weights=False)[0]
        return x + gate2 * self.mlp(functional.layer_norm(x, x.shape[-1:]) * (1 + scale2) + shift2)


class DiffusionTransformer(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, width, 4, 4), nn.Parameter(torch.randn(1, 9, width))
        self.time, self.head = nn.Linear(16, width), nn.Linear(width, 48)
        self.blocks = nn.ModuleList(AdaptiveBlock(width) for _ in range(2))

    def forward(self, images, noise, steps):
        x = self.patches(noised(images, noise, steps)).flatten(2).mT + self.positions
        condition = self.time(timestep_features(steps, 16))
        for block in self.blocks:
            x = block(x, condition)
        pixels = torch.einsum("nhwpqc->nchpwq", self.head(x).view(-1, 3, 3, 4, 4, 3))
        return functional.mse_loss(pixels.reshape(noise.shape), noise)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.norm, self.conv, self.time = (
            nn.GroupNorm(2, before),
            nn.Conv2d(before, after, 3, padding=1),
            nn.Linear(16, after),
        )
        self.skip = nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        return self.conv(functional.silu(self.norm(x))) + self.time(time)[:, :, None, None] + self.skip(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.grow = (
            nn.Conv2d(3, 6, 3, padding=1),
            nn.Conv2d(6, 3, 1),
            nn.ConvTranspose2d(10, 10, 2, 2),
        )
        self.stages = nn.ModuleList([Residual(6, 10), Residual(10, 10), Residual(20, 6), Residual(12, 6)])

    def forward(self, images, noise, steps):
        time = timestep_features(steps, 16)
        fine = self.stem(noised(images, noise, steps))
        middle = self.stages[0](functional.max_pool2d(fine, 2), time)
        coarse = self.stages[1](functional.avg_pool2d(middle, 2), time)
        middle = self.stages[2](torch.cat([self.grow(coarse), middle], 1), time)
        fine = self.stages[3](torch.cat([functional.interpolate(middle, scale_factor=2.0), fine], 1), time)
        return (self.head(fine) - noise).abs().mean()
