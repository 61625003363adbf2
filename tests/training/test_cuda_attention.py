"""The calls that attention makes on a GPU, made on the CPU: right, and of a kind that a fused CUDA kernel takes."""

from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import shardplan
from shardplan.frontend.ops import attention
from shardplan.runtime.ops.attention import tiles
from shardplan.validation.full_size import LiveBytes
from tests.gpu.attention_cases import CASES, compare_with_math, operands, run
from tests.training.varlen import varlen_on_cpu

SDPA = functional.scaled_dot_product_attention


def as_on_cuda(query, key, value, mask, dropout, is_causal, *, scale, enable_gqa):
    """Asserts what flash or memory-efficient attention need, by torch 2.13's sdp_utils.cpp."""
    assert query.dim() == key.dim() == value.dim() == 4
    assert all(part.stride(-1) == 1 for part in (query, key, value, mask) if part is not None)
    assert query.shape[-1] % 8 == value.shape[-1] % 8 == 0
    assert mask is None or mask.dim() in (2, 4)
    if query.shape[1] != key.shape[1]:
        assert enable_gqa and mask is None and query.itemsize == 2 and query.shape[-1] == value.shape[-1]
    return SDPA(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)


@pytest.fixture
def cuda_path():
    with (
        patch.object(attention, "follows_cuda", lambda tensor: True, create=True),
        patch.object(tiles, "BLOCK", 16),
        patch.object(functional, "scaled_dot_product_attention", side_effect=as_on_cuda) as calls,
    ):
        yield calls


@pytest.mark.parametrize("whole", [False, True], ids=["in a plan", "in an eager call"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_every_call_suits_a_fused_kernel_and_gives_the_right_values(cuda_path, name, dtype, whole):
    with varlen_on_cpu() as kernels:
        compare_with_math(CASES[name], 40, dtype, torch.device("cpu"), whole=whole)
    assert cuda_path.called or kernels


@pytest.mark.parametrize("name", ["window", "packed", "packed, with a window and sinks"])
def test_windows_and_documents_are_one_variable_length_call_each_way(cuda_path, name):
    with varlen_on_cpu() as kernels:
        compare_with_math(CASES[name], 40, torch.bfloat16, torch.device("cpu"))
    assert kernels == ["varlen", "varlen backward"]
    assert not cuda_path.called


def test_flash_attention_still_gets_its_groups_in_one_call(cuda_path):
    run(CASES["causal"], operands(CASES["causal"], 40, torch.bfloat16, torch.device("cpu")))
    (call,) = cuda_path.call_args_list
    assert call.kwargs["enable_gqa"]


@pytest.mark.parametrize("name", ["causal", "padded", "causal and padded"])
def test_a_dry_run_takes_the_gpus_path_and_keeps_no_copies_for_backward(name):
    case = CASES[name]
    with (
        FakeTensorMode(),
        patch.object(functional, "scaled_dot_product_attention", side_effect=as_on_cuda) as calls,
    ):
        tensors = operands(case, 2048, torch.float32, torch.device("cpu"))
        tracker = LiveBytes()
        for tensor in filter(torch.is_tensor, tensors):
            tracker.add(tensor)
        before = tracker.live
        with tracker:
            result = run(case, tensors)
    assert calls.called
    calls.reset_mock()  # which holds the operands
    assert tracker.live - before == result.nbytes


class Grouped(torch.nn.Module):
    def __init__(self, key_heads):
        super().__init__()
        self.gain, self.key_heads = torch.nn.Parameter(torch.ones(64)), key_heads

    def forward(self, x):
        query = x * self.gain
        key = query[:, : self.key_heads]
        return functional.scaled_dot_product_attention(
            query, key, key, is_causal=True, enable_gqa=True
        ).mean()


@pytest.mark.parametrize(("precision", "ratio"), [("fp32", 4.5 / 3.5), ("bf16", 1)])
def test_the_second_forward_of_blocks_is_priced(precision, ratio):
    """Attention is nearly all of this step. Backward costs 2.5 forwards, and with blocks 3.5."""
    inputs = (torch.empty(2, 8, 1 << 17, 64, device="meta"),)
    device = {"memory": "80 GiB", "compute": "100 TFLOP/s", "memory_bandwidth": "3 TB/s"}
    options = {"recipe": "replicate=1", "precision": precision, "recompute": "none"}
    cluster = {
        "device": device,
        "levels": [{"name": "gpus", "size": 1, "bandwidth": "1 GB/s", "latency": "1 us"}],
    }
    grouped, plain = (
        shardplan.estimate(shardplan.capture(Grouped(heads), inputs), cluster=cluster, **options).step_seconds
        for heads in (2, 8)
    )
    assert grouped / plain == pytest.approx(ratio, rel=0.06)
