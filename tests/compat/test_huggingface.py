"""The private names of transformers do what shardplan relies on, and its patches hold for one thread."""

import importlib
from functools import partial

import pytest
import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from shardplan.compat import huggingface
from shardplan.compat.modules import forward_hooks
from shardplan.compat.patches import patched
from tests import zoo
from tests.compat.threads import elsewhere

TOKENS = torch.arange(3, 11)[None]
PACKED = {"position_ids": torch.arange(8)[None] % 4, "use_cache": False}


@pytest.fixture
def model():
    return zoo.model("mixtral")


def test_a_model_is_built_in_the_type_asked_for(model):
    built = huggingface.model_from_config(type(model), model.config, dtype=torch.bfloat16)
    assert {weight.dtype for weight in built.parameters()} == {torch.bfloat16}
    assert huggingface.takes_attention_function(built)
    assert not huggingface.takes_attention_function(transformers.BloomModel)


def test_a_config_chooses_its_functions_for_one_block(model, monkeypatch):
    def refuse(*given, **named):
        raise LookupError

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "refusing", refuse)
    with huggingface.using_attention(model.config, "sdpa"):
        assert huggingface.attention_implementation(model.config) == "sdpa"
    with huggingface.using_experts(model.config, "refusing"), pytest.raises(LookupError):
        model(TOKENS)
    assert model(TOKENS, output_attentions=True).attentions[0].shape == (1, 4, 8, 8)


def test_the_gate_is_the_blocks_own(model):
    gate, up = torch.randn(2, 3, 5)
    gated = huggingface.apply_gate(model.model.layers[0].mlp.experts, torch.cat([gate, up], -1))
    assert torch.equal(gated, torch.nn.functional.silu(gate) * up)


def test_packing_is_hidden_from_this_thread_alone(model):
    def logits():
        return model(TOKENS, **PACKED).logits

    apart = logits()
    with huggingface.intercepting_packing(lambda find, positions: None):
        assert torch.equal(elsewhere(logits), apart) and not torch.allclose(logits(), apart)
    with huggingface.intercepting_packing(lambda find, positions: find(positions)):
        assert torch.equal(logits(), apart)


def test_attention_experts_and_masks_are_intercepted_on_this_thread_alone(model):
    seen = set()

    def noting(what, function):
        return lambda *args, **kwargs: seen.add(what) or function(*args, **kwargs)

    with huggingface.intercepting_interfaces(
        partial(noting, "attention"), partial(noting, "experts"), noting
    ):
        plain = elsewhere(lambda: model(TOKENS).logits)
        assert not seen
        assert torch.equal(model(TOKENS).logits, plain) and seen == {"attention", "experts", "eager"}


def test_a_trace_collects_outputs_on_its_own_thread_and_leaves_no_hooks(model):
    seen, router = [], model.model.layers[0].mlp.gate

    def look(*given):
        seen.append(any(map(huggingface.is_collecting_hook, forward_hooks(router).values())))
        seen.append(len(huggingface.collected_outputs()["router_logits"]))
        seen.append(elsewhere(huggingface.collected_outputs))

    with (
        model.model.norm.register_forward_hook(look),
        patched(torch.compiler, "is_compiling", lambda: True),
        huggingface.collecting_for_one_trace(model, [model, model.model]),
    ):
        model(TOKENS, output_router_logits=True)
    assert seen == [True, 2, {}] and not forward_hooks(router)
    assert len(model(TOKENS, output_router_logits=True).router_logits) == 2


def test_a_function_with_a_kernel_is_known_by_that_kernels_name():
    module = importlib.import_module("transformers.models.mamba2.modeling_mamba2")
    found = huggingface.kernel_functions(module)
    scan = found["mamba2_chunk_scan"]
    assert (scan.kernel, scan.package) == ("mamba_chunk_scan_combined", "mamba_ssm")
    assert scan.function is module.mamba2_chunk_scan and not scan.has_kernel("cpu")
    assert not hasattr(scan.fallback, "__wrapped__") and "segment_sum" not in found
