"""Scans as single operators: their numbers, their kernels, their memory and their price."""

import importlib
import sys
import types
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations import hub_kernels

from shardplan.compat.huggingface import kernel_functions
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.export import repeats
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.scans.conventions import CONVENTIONS
from shardplan.frontend.scans.hf_scans import whole_scans
from shardplan.frontend.scans.scan_kernels import run_scan
from shardplan.frontend.scans.segments import Segments
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.structure import structure
from shardplan.graph.nodes import Call
from shardplan.graph.ops.scan_ops import SCANS
from shardplan.graph.passes.precision import at_precision
from shardplan.validation.full_size import LiveBytes
from tests import hybrid_zoo

OWN = {
    "causal_conv": ("mamba2", "causal_conv1d_fn", {"activation": "silu"}),
    "selective_scan": ("mamba", "mamba_selective_scan", {"delta_softplus": True}),
    "ssd_scan": ("mamba2", "mamba2_chunk_scan", {"chunk_size": 64, "dt_softplus": True}),
    "delta_rule": ("qwen3_5", "torch_chunk_gated_delta_rule", {"use_qk_l2norm_in_kernel": True}),
    "channel_delta_rule": ("kimi_linear", "chunk_kimi_delta_attention", {"use_qk_l2norm_in_kernel": True}),
}
SMALL = {"b": 2, "s": 150, "h": 8, "g": 2, "p": 3, "n": 4}


def home(kind):
    return importlib.import_module("transformers.models.{0}.modeling_{0}".format(OWN[kind][0]))


def fallback(kind):
    return kernel_functions(home(kind))[OWN[kind][1]].fallback


def drawn(kind, sizes, dtype=torch.float32):
    """The decays are small, so that a state lasts across segments."""
    torch.manual_seed(0)
    scan, data = SCANS[kind], []
    for slot, dims in enumerate(scan.data.split(",")):
        values = torch.rand([sizes[dim] for dim in dims])
        data.append(values * -0.05 if slot in scan.exact else (values - 0.3).to(dtype))
    return [each.requires_grad_() for each in data]


def ours(kind, data, documents=None):
    return run_scan(kind, [*data, None, documents], {"family": OWN[kind][0], **OWN[kind][2]})


def theirs(kind, data, documents=None):
    """transformers' function, on each document alone."""
    if documents is None:
        return CONVENTIONS[kind].call(fallback(kind), [*data, None], OWN[kind][2], final=False)[0]

    def alone(sample, start, end):
        cuts = {"b": slice(sample, sample + 1), "s": slice(start, end)}
        pairs = zip(data, SCANS[kind].operands, strict=False)
        return theirs(kind, [x[tuple(cuts.get(dim, slice(None)) for dim in dims)] for x, dims in pairs])

    ends = ([0, *row.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()] for row in documents)
    along = SCANS[kind].result.index("s")
    return torch.cat(
        [torch.cat([alone(n, *span) for span in pairwise(row)], along) for n, row in enumerate(ends)]
    )


def assert_same(got, wanted, data):
    weights = torch.randn_like(wanted)
    both = ((each, *torch.autograd.grad(each, data, weights)) for each in (got, wanted))
    for one, other in zip(*both, strict=True):
        torch.testing.assert_close(one, other, atol=1e-4 * other.abs().max().item(), rtol=0)


def documents(length):
    return torch.stack([torch.arange(length) // (length - 9), torch.arange(length).clamp(max=2)])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", OWN)
def test_segments_give_the_models_own_result_and_gradients(kind, packed, monkeypatch):
    counts, sequences = [], Segments.sequences

    def counted(*given):
        found = list(sequences(*given))
        counts.extend(len(spans) for _, spans in found)
        return found

    monkeypatch.setattr(Segments, "sequences", counted)
    data, ids = drawn(kind, SMALL), documents(SMALL["s"]) if packed else None
    assert_same(ours(kind, data, ids), theirs(kind, data, ids), data)
    assert max(counts) > 1


REAL = {
    "causal_conv": {"b": 1, "s": 1024, "h": 64, "n": 4},
    "selective_scan": {"b": 1, "s": 2048, "h": 32, "n": 16},
    "ssd_scan": {"b": 1, "s": 2048, "h": 4, "g": 1, "p": 64, "n": 128},
    "delta_rule": {"b": 1, "s": 1024, "h": 2, "g": 1, "p": 128, "n": 128},
}


def call_of(kind, data):
    shapes, dtypes = tuple(tuple(x.shape) for x in data), tuple(str(x.dtype)[6:] for x in data)
    return Call(
        shapes, dtypes, shapes[SCANS[kind].operands.index(SCANS[kind].result)], dtypes[0], OWN[kind][2]
    )


@pytest.mark.parametrize("kind", REAL)
def test_without_its_kernel_a_scan_takes_no_more_memory_than_the_kernel(kind):
    data = drawn(kind, REAL[kind], torch.bfloat16)
    work, tracker = SCANS[kind].work(call_of(kind, data)), LiveBytes()
    for tensor in data:
        tracker.add(tensor)
    given = tracker.live
    with tracker:
        result = ours(kind, data)
        assert tracker.live == given + result.nbytes
        assert tracker.peak <= tracker.live + work.stash + work.forward_workspace
        result.backward(torch.ones_like(result))
    assert tracker.peak <= 2 * (given + result.nbytes) + work.stash + work.backward_workspace


@pytest.mark.parametrize("kind", ["ssd_scan", "delta_rule"])
def test_a_scans_flops_are_those_that_torch_counts_in_its_chunked_form(kind):
    """With no groups, since PyTorch's form repeats their work. torch does not count the delta rule's two solves."""
    data = drawn(kind, REAL[kind] | {"s": 128, "h": 1})
    with FlopCounterMode(display=False) as counter:
        theirs(kind, data)
    solves = 2 * 128 * 64 * (128 + 128) * (kind == "delta_rule")
    assert SCANS[kind].flops(call_of(kind, data)) == pytest.approx(
        counter.get_total_flops() + solves, rel=0.03
    )


def install(monkeypatch, kind, kernel=None, function=None):
    """Decorates a function as transformers does, with a package that holds this kernel."""
    name, package = CONVENTIONS[kind].kernel, types.ModuleType("stand_in")
    monkeypatch.setitem(sys.modules, "stand_in", package)
    monkeypatch.delitem(hub_kernels._KERNELS_INTERNAL_PATH_MAPPINGS, name, raising=False)
    setattr(package, name, kernel)
    decorated = hub_kernels.use_kernel_func_from_hub_with_fallback(name, "stand_in")(
        function or fallback(kind)
    )
    monkeypatch.setattr(home(kind), OWN[kind][1], decorated)


@pytest.mark.parametrize("kind", ["causal_conv", "selective_scan", "ssd_scan", "delta_rule"])
def test_an_installed_kernel_runs_the_scan(kind, monkeypatch):
    """The stand-ins have the parameters of the real kernels."""
    calls = []

    def run(*data, ids=None):
        calls.append(ids)
        return theirs(kind, data, ids)

    def causal_conv(x, weight, bias=None, seq_idx=None, activation=None):
        assert x.stride(1) == 1 and activation == "silu" and (seq_idx is None or seq_idx.dtype == torch.int32)
        return run(x, weight, bias, ids=seq_idx)

    def selective_scan(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
        assert delta_softplus
        return run(u, delta, A, B, C, D, z, delta_bias)

    def ssd_scan(x, dt, A, B, C, chunk_size, D=None, dt_bias=None, seq_idx=None, dt_softplus=False):
        assert dt_softplus and chunk_size == 64
        return run(x, dt, A, B, C, D, dt_bias, ids=seq_idx)

    def delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        assert use_qk_l2norm_in_kernel and (cu_seqlens is None or (len(q), cu_seqlens[-1]) == (1, q.shape[1]))
        ids = None if cu_seqlens is None else torch.repeat_interleave(cu_seqlens.diff())[None]
        return run(q, k, v, g, beta, ids=ids), None

    install(monkeypatch, kind, locals()[kind])
    data, packings = drawn(kind, SMALL | {"s": 20}), [None, *[documents(20)] * (kind != "selective_scan")]
    for ids in packings:
        assert_same(ours(kind, data, ids), theirs(kind, data, ids), data)
    assert len(calls) == len(packings)


def test_a_function_that_only_has_a_scans_name_stays_as_it_is(monkeypatch):
    model, plain = hybrid_zoo.model("mamba"), fallback("selective_scan")

    def without_the_gate(*args, z=None, **kwargs):
        return plain(*args, **kwargs)

    for function, is_scan in ((plain, True), (without_the_gate, False)):
        install(monkeypatch, "selective_scan", function=function)
        before = home("selective_scan").mamba_selective_scan
        with whole_scans(model):
            assert (home("selective_scan").mamba_selective_scan is not before) == is_scan


def test_layers_in_no_regular_order_are_copied_and_folded(monkeypatch):
    skipped, copy = [], repeats._copy
    monkeypatch.setattr(repeats, "_copy", lambda *given: skipped.append(given[-1]) or copy(*given))
    pattern = "M-MM-M--M"
    config = hybrid_zoo.config("nemotron_h", hybrid_override_pattern=pattern)
    graph = capture_config(config, "hybrid", 16)
    assert len(skipped) == len(pattern) - 4 and not graph.guards
    assert graph.to_dict() == capture_config(config, "hybrid", 16, skip_repeats=False).to_dict()
    folded = structure(AnalyzedGraph(graph))
    middles = [folded.decision_of[block[len(block) // 2]] for block in folded.blocks]
    assert len(set(zip(pattern, middles, strict=True))) == len(set(middles)) == 2


def test_mixed_precision_leaves_a_scans_decays_in_float32():
    tokens = torch.ones(2, 8, dtype=torch.int64)
    graph = capture_module(
        hybrid_zoo.model("mamba2", num_hidden_layers=1), {"input_ids": tokens, "labels": tokens}
    )
    graph = at_precision(graph, "bf16-mixed")
    (scan,) = (node for node in graph.nodes if node.kind == "ssd_scan")
    wide = [graph.by_name[name].dtype == "float32" for name in scan.inputs]
    assert (scan.dtype, wide) == ("bfloat16", [False, False, True, False, False, True, True])
