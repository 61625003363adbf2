"""Checksums that add up: those of a tensor's shards give that of the whole, however it is cut."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shardplan.compat.distributed import local_shard

_PIECE_ELEMENTS = 1 << 20
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(shard: Tensor, starts: Sequence[int], dtype: torch.dtype) -> int:
    """Returns the checksum of a shard that begins at `starts`, rounded to `dtype`.

    Each element's bits are multiplied by one odd random number for each of its indices, and summed modulo 2^64.
    """
    if not shard.numel():
        return 0
    if shard.numel() > _PIECE_ELEMENTS:  # its int64 copy must stay small
        dim = max(range(shard.dim()), key=shard.size)
        step = max(1, shard.size(dim) * _PIECE_ELEMENTS // shard.numel())
        return total(
            checksum(piece, [start + n * step * (d == dim) for d, start in enumerate(starts)], dtype)
            for n, piece in enumerate(shard.split(step, dim))
        )
    values = shard.to(dtype)
    if values.is_complex():
        values, starts = torch.view_as_real(values.resolve_conj()), [*starts, 0]
    bits = values.view(_BITS[values.itemsize]).long()
    if values.itemsize == 8:  # else two changes of sign would cancel
        bits = bits ^ ((bits >> 32) & 0xFFFFFFFF)
    for dim in reversed(range(bits.dim())):
        bits = (bits * _factors(dim, starts[dim], bits.size(dim)).to(bits.device)).sum(dim)
    return total([int(bits)])


def shard_checksum(parameter: Tensor) -> int:
    """Returns a checksum of what this rank holds, to tell whether that changes."""
    local = local_shard(parameter)
    return 0 if local.is_meta else checksum(local.detach(), [0] * local.dim(), local.dtype)


def total(checksums: Iterable[int]) -> int:
    return sum(checksums) % 2**64


def _factors(dim: int, start: int, count: int) -> Tensor:
    """Returns the indices' odd factors, from a standard hash: torch's generators may change between versions."""
    block = 1024
    stream = bytearray().join(
        hashlib.shake_128(f"{dim},{number}".encode()).digest(8 * block)
        for number in range(start // block, (start + count - 1) // block + 1)
    )
    return torch.frombuffer(stream, dtype=torch.int64)[start % block :][:count] | 1
