"""Storages and writes are told apart."""

import pytest
import torch

from shardplan.compat.tensors import storage_id, version_of


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_share_a_storage_and_a_count_of_writes(device):
    tensor, other = torch.zeros(4, device=device), torch.zeros(4, device=device)
    assert storage_id(tensor) == storage_id(tensor[1:]) != storage_id(other)
    before = version_of(tensor)
    other.add_(tensor)
    assert version_of(tensor) == before
    tensor[1:].add_(1)
    assert version_of(tensor) == before + 1
