"""The runtime's RMS norm on CPUs, against torch's."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import shardplan
from benchmarks.slow_network.models import llama
from shardplan.runtime.ops.local_norm import rms_norm


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("shape", "eps", "size"), [((24,), None, 1e-3), ((6, 24), 0.1, 1), ((24,), 1e-6, 50)]
)
@pytest.mark.parametrize("trained", ["both", "values", "weight", "no weight"])
def test_values_and_gradients_are_torchs(dtype, shape, eps, size, trained):
    torch.manual_seed(0)
    kind = getattr(torch, dtype)
    values = (size * (torch.randn(6, 5, 24) + 1)).to(kind).transpose(0, 1).requires_grad_(trained != "weight")
    weight = (
        None if trained == "no weight" else torch.randn(shape).to(kind).requires_grad_(trained != "values")
    )
    work = SimpleNamespace(call=SimpleNamespace(attrs={"normalized_shape": shape, "eps": eps}, dtype=dtype))
    leaves = [each for each in (values, weight) if each is not None and each.requires_grad]
    gradient = (torch.randn(values.shape) + 1).to(kind)
    ours, theirs = (
        [result, *torch.autograd.grad(result, leaves, gradient)]
        for result in (rms_norm(work, values, weight), functional.rms_norm(values, shape, weight, eps))
    )
    for got, want in zip(ours, theirs, strict=True):
        tolerance = 4 * torch.finfo(kind).eps * float(want.detach().abs().max())
        torch.testing.assert_close(got, want, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "loss_scale"),
    [("bfloat16", 8192, 32, 1), ("float16", 8192, 32, 1), ("float16", 8, 4096, 256)],
)
def test_half_precision_sums_neither_stall_nor_overflow(dtype, rows, width, loss_scale):
    torch.manual_seed(0)
    kind, attrs = getattr(torch, dtype), {"normalized_shape": (width,), "eps": 1e-6}
    values, gradient = ((torch.randn(rows, width) + 0.5).to(kind) * size for size in (1, loss_scale))
    half = [each.requires_grad_() for each in (values, torch.ones(width, dtype=kind))]
    exact = [each.detach().double().requires_grad_() for each in half]
    work = SimpleNamespace(call=SimpleNamespace(attrs=attrs, dtype=dtype))
    ours = torch.autograd.grad(rms_norm(work, *half), half, gradient)
    result = functional.rms_norm(exact[0], (width,), exact[1], 1e-6)
    for got, want in zip(ours, torch.autograd.grad(result, exact, gradient.double()), strict=True):
        assert (got - want).norm() < torch.finfo(kind).eps * want.norm()


@pytest.mark.parametrize(("cluster", "precision"), [("cpu:2", "fp32"), ("h100:2", "bf16-mixed")])
def test_a_dry_run_saves_no_more_than_is_predicted(cluster, precision):
    graph = shardplan.capture(*llama(batch=16, seq=256, vocab=256, width=128, layers=4))
    plan = shardplan.estimate(
        graph, cluster, recipe="shard=2", precision=precision, recompute="none", micro_batch=8
    )
    peak = shardplan.validate(plan, dry_run=True)["peak_bytes"]
    assert peak == pytest.approx(plan.memory.peak_bytes, rel=0.02)
