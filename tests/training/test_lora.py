"""`--lora` and models that peft has wrapped, against peft in plain PyTorch."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist

import shardplan
from shardplan import InputError
from shardplan.frontend.huggingface.building import build_model
from shardplan.frontend.models import from_config
from shardplan.graph.lora_settings import Lora
from shardplan.graph.passes.lora import with_lora
from shardplan.runtime.module.agreement import mismatch
from shardplan.sharding.sample import Sample
from shardplan.validation.stand_ins import GraphModule
from tests import zoo
from tests.models import mlp_document
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, assert_step_matches, random_plan, recipe_plan

FP32 = {"precision": "fp32", "recompute": "none"}


def adapted(model, **settings):
    """peft starts B at zero, which would hide every mistake in A."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for parameter in wrapped.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05 * parameter.requires_grad)
    return wrapped


@pytest.fixture(scope="module")
def llama():
    model = zoo.model("llama", attention_bias=True, tie_word_embeddings=True)
    return model, shardplan.capture(model, zoo.inputs("llama", 8))


def assert_same_model(graph, wrapped, inputs):
    parameters = dict(wrapped.named_parameters())
    assert {n.name: (n.shape, n.attrs.get("trainable", True)) for n in graph.sources("parameter")} == {
        name: (tuple(p.shape), p.requires_grad) for name, p in parameters.items()
    }
    ours = GraphModule(graph, parameters | dict(wrapped.named_buffers()))
    loss, expected = ours(**inputs), wrapped(**inputs).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, parameters[name].grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "falcon", "bert"])
def test_a_graph_with_adapters_is_the_model_that_peft_makes(name):
    model, inputs = zoo.model(name), zoo.inputs(name)
    graph = with_lora(shardplan.capture(model, inputs), Lora.read("r=4,alpha=12,targets=all-linear"))
    assert_same_model(graph, adapted(model), inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "layers.1.mlp.down_proj", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"], "lora_alpha": 4},
    ],
)
def test_named_targets_and_saved_modules_are_pefts(llama, settings):
    graph = with_lora(llama[1], Lora.read({"r": 4, "lora_alpha": 12} | settings))
    assert_same_model(graph, adapted(llama[0], **settings), zoo.inputs("llama"))


@pytest.mark.parametrize(
    "given",
    [
        "r=16,alpha=32,targets=q_proj+v_proj",
        " Rank = 16 , lora_alpha=32.0; target-modules=v_proj,q_proj,",
        "r=16 alpha=32 targets=['q_proj', 'v_proj'] dropout=0",
        {"r": 16.0, "alpha": "32", "targets": ["v_proj", "q_proj"], "save": None},
    ],
)
def test_settings_read_alike_however_they_are_typed(given):
    assert str(Lora.read(given)) == "r=16,alpha=32,targets=q_proj+v_proj"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("16", "KEY=VALUE"),
        ("", "Give LoRA's settings"),
        ("r=0", "from 1 to 4096"),
        ("r=nan", "from 1 to 4096"),
        ("r=8,rank=8", "twice"),
        ("r=8,dropout=0,1", "dropout must be"),
        ("r=8,target=q_proj", "Did you mean 'targets'"),
        ("targets=.*proj", "names of modules"),
        ("targets=q_proj+vproj", "'vproj' is no linear layer .* Did you mean 'v_proj'"),
        ("targets=embed_tokens", "no linear layer"),
        ("save=head", "no module with weights"),
    ],
)
def test_bad_settings_are_named(llama, given, words):
    with pytest.raises(InputError, match=words):
        shardplan.plan(llama[1], "cpu:4", lora=given)


def test_frozen_weights_cost_their_two_bytes_and_no_more(llama):
    model, graph = llama
    wrapped = adapted(model)
    trained = sum(p.numel() for p in wrapped.parameters() if p.requires_grad)
    frozen, buffers = model.num_parameters(), sum(b.nbytes for b in model.buffers())
    for optimizer, state in (("adamw", 8), ("adamw8bit", 2 + 8 / 256), ("sgd", 0)):
        plan = recipe_plan(graph, "replicate=1", lora="r=4", optimizer=optimizer, micro_batch=4)
        held = plan.memory.breakdown
        assert 0 <= held["weights"] - (2 * frozen + 4 * trained) <= buffers
        assert held["gradients"] == 4 * trained
        assert held["optimizer"] == pytest.approx(state * trained, abs=0.005 * trained)
    with pytest.raises(InputError, match="adapters already"):
        with_lora(with_lora(graph, Lora()), Lora())


def test_tensor_parallelism_keeps_megatrons_pairs_around_adapters(llama):
    plain = recipe_plan(llama[1], "tp=2", **FP32).parameters
    found = recipe_plan(llama[1], "tp=2", lora="r=4", **FP32).parameters
    for name in (name for name in plain if name.endswith("proj.weight")):
        twin = found[f"base_model.model.{name.removesuffix('weight')}base_layer.weight"]
        assert twin.compute_layout == plain[name].compute_layout != "R,R"


def test_the_predicted_peak_is_the_dry_runs():
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "vocab_size": 4096,
        "max_position_embeddings": 1024,
    }
    with torch.device("meta"):
        model = build_model(zoo.CONFIGS["llama"] | sizes, torch.bfloat16)
        wrapped = adapted(model, lora_dropout=0.1)
    inputs = zoo.inputs("llama", 8, 1024)
    graph = from_config(zoo.CONFIGS["llama"] | sizes).graph(1024)
    plans = [
        recipe_plan(shardplan.capture(wrapped, inputs), "shard=4", micro_batch=2),
        recipe_plan(
            graph, "shard=4", lora="r=16", batch=8, freeze=["*.layers.0.*"], micro_batch=2, recompute="full"
        ),
    ]
    for plan in plans:
        peak = shardplan.validate(plan, dry_run=True)["peak_bytes"]
        assert plan.memory.peak_bytes == pytest.approx(peak, rel=0.03)


def test_other_adapters_than_the_plans_are_named(llama):
    model, graph = llama[0], with_lora(llama[1], Lora(r=4, alpha=12))
    assert mismatch(adapted(model), graph) is None
    assert "plan with --lora" in mismatch(adapted(model), llama[1])
    assert "get_peft_model" in mismatch(model, graph)
    for settings, words in [
        ({"r": 8}, "the model with r=8"),
        ({"target_modules": ["q_proj"]}, "targets=q_proj"),
        ({"use_dora": True}, "use_dora"),
    ]:
        assert words in mismatch(adapted(model, **settings), graph)


def test_a_graph_written_by_hand_takes_adapters():
    plan = shardplan.estimate(mlp_document(), "cpu:1", recipe="replicate=1", lora={"r": 2, "targets": "fc1"})
    trained = [each["name"] for each in plan.graph["parameters"] if each.get("trainable", True)]
    assert trained == [f"base_model.model.fc1.lora_{side}.default.weight" for side in "AB"]


def right_padded():
    tokens = zoo.inputs("llama", 8)["input_ids"]
    mask = (torch.arange(12) < torch.tensor([12, 3, 7, 9, 12, 2, 11, 5])[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def tune(wrapped, plans, unmasked):
    for plan in plans:
        assert_step_matches(wrapped, plan, zoo.inputs("llama", 8))
    sharded, plain = assert_step_matches(wrapped, unmasked, right_padded())
    sharded.zero_grad()
    mine = {name: tensor[dist.get_rank() :: 4] for name, tensor in right_padded().items()}
    shardplan.accumulate(sharded, sharded.shard_inputs(mine))
    assert_gradients_match(sharded, plain)

    assert "attention_mask" not in {
        name for n in sharded._runner.live.engine.graph.nodes for name in n.inputs
    }
    for inputs in (zoo.inputs("llama", 8), right_padded() | {"labels": right_padded()["input_ids"]}):
        torch.testing.assert_close(shardplan.accumulate(sharded, inputs), plain(**inputs).loss)
    with sharded.disable_adapter(), plain.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(sharded(**right_padded()).loss, plain(**right_padded()).loss)


def test_peft_models_equal_plain_pytorch_on_four_ranks(llama):
    wrapped = adapted(llama[0], task_type="CAUSAL_LM")
    config = from_config(llama[0].config.to_diff_dict())
    plans = [
        recipe_plan(shardplan.capture(wrapped, zoo.inputs("llama", 8)), "shard=2,tp=2,sp=1", **FP32),
        random_plan(
            config.graph(12, Sample(padded=True)), (2, 2), 1, lora="r=4", padded=True, batch=8, seq=12
        ),
    ]
    unmasked = recipe_plan(config.graph(12), "shard=4", lora="r=4", batch=8, seq=12, micro_batch=2, **FP32)
    on_ranks(tune, 4, wrapped, plans, unmasked)
