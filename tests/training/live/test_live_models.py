"""The model that trains is the one given to `parallelize`, with the arguments of each call."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import shardplan
from shardplan.frontend.models import from_config
from shardplan.frontend.noise import FixedNoise
from tests import zoo
from tests.ranks import on_ranks
from tests.training import forked
from tests.training.oracle import assert_gradients_match, recipe_plan

RECIPES = ("shard=2", "tp=2", "pp=2")
LLAMA = zoo.CONFIGS["llama"] | {"use_cache": False}
PHIMOE = zoo.GROUPED | {"model_type": "phimoe", "num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA3 = {
    "model_type": "gemma3",
    "text_config": zoo.GROUPED | {"head_dim": 8, "sliding_window": 8},
    "vision_config": zoo.TEXT | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1},
    "mm_tokens_per_image": 4,
}
CLASSIFIER = zoo.CONFIGS["bert"] | {"architectures": ["BertForSequenceClassification"], "num_labels": 3}


def built(config, **changes):
    with patch.dict(zoo.CONFIGS, {"this": config}):
        model = zoo.model("this", **changes)
    model.set_attn_implementation("sdpa")
    return model


def text(seq=12):
    tokens = zoo.inputs("llama", 4, seq)["input_ids"]
    return {"input_ids": tokens, "labels": tokens}


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        out = super().forward(**inputs)
        out.loss = out.loss + 0.1 * out.logits.logsumexp(-1).square().mean()
        return out


def changed_llama():
    model = built(LLAMA)
    model.__class__ = WithZLoss
    model.model.embed_tokens.register_forward_hook(lambda module, args, result: result.sin())
    model.model.layers[1].mlp.act_fn = nn.Tanh()
    model.loss_function = lambda logits, labels, **more: functional.cross_entropy(
        logits.mT, labels, label_smoothing=0.1
    )
    model.resize_token_embeddings(zoo.VOCAB + 5, mean_resizing=False)
    return model, text(), lambda out: out.loss


def new_arguments():
    inputs = zoo.inputs("llama") | {
        "position_ids": torch.arange(3, 15).expand(4, -1),
        "num_items_in_batch": 17,
    }
    inputs |= {"output_hidden_states": True}
    return built(LLAMA), inputs, lambda out: out.loss + out.hidden_states[1][2].square().mean()


def no_labels():
    return (
        built(LLAMA),
        {"input_ids": text()["input_ids"]},
        lambda out: out.logits.full_tensor().logsumexp(-1).mean(),
    )


def evaluation_with_a_cache():
    def loss(out):
        return out.loss + out.past_key_values.layers[1].keys.square().mean()

    return built(LLAMA, use_cache=True).eval(), text(), loss


def another_window():
    return (
        built(GEMMA3, text_config=GEMMA3["text_config"] | {"sliding_window": 3}),
        text(),
        lambda out: out.loss,
    )


def another_problem():
    inputs = {"input_ids": text()["input_ids"], "labels": torch.eye(4, 3)}
    return built(CLASSIFIER, problem_type="multi_label_classification"), inputs, lambda out: out.loss


def auxiliary_loss():
    inputs = text() | {"output_router_logits": True}
    return built(zoo.MIXTURES["mixtral"]), inputs, lambda out: out.loss + 0.5 * out.aux_loss


def jittered_router():
    return built(PHIMOE), text(), lambda out: out.loss


def spec_augment():
    model = built(zoo.CONFIGS["whisper"], apply_spec_augment=True, mask_time_prob=0.4, mask_time_length=2)
    return model, zoo.inputs("whisper"), lambda out: out.loss


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = built(LLAMA)

    def forward(self, tokens, positions):
        return self.inner(input_ids=tokens, labels=tokens, position_ids=positions)


def packed():
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3]] * 4)
    return Packing(), {"tokens": text()["input_ids"], "positions": positions}, lambda out: out.loss


CASES = {
    changed_llama: LLAMA,
    new_arguments: LLAMA,
    no_labels: LLAMA,
    evaluation_with_a_cache: LLAMA,
    another_window: GEMMA3,
    another_problem: CLASSIFIER,
    auxiliary_loss: zoo.MIXTURES["mixtral"],
    jittered_router: PHIMOE,
    spec_augment: zoo.CONFIGS["whisper"],
    packed: None,
}


def follow(case, plans):
    for plan in plans:
        (plain, inputs, loss_of), (model, _, _) = case(), case()
        shardplan.parallelize(model, plan)
        for step in range(2):
            losses = []
            for each in (plain, model):
                np.random.seed(step)
                with FixedNoise(), patch.object(torch.Tensor, "full_tensor", lambda t: t, create=True):
                    losses.append(loss_of(each(**copy.deepcopy(inputs))))
                    losses[-1].backward()
            torch.testing.assert_close(losses[1], losses[0])
            assert_gradients_match(model, plain, label=plan.id)
        assert model._runner.live.engine is not None, model._runner.live.obstacle


@pytest.mark.parametrize("case", CASES)
def test_a_plan_from_a_config_runs_the_live_model(case):
    if CASES[case]:
        graph = from_config(CASES[case]).graph(12)
    else:
        graph = shardplan.capture(Packing(), (text()["input_ids"], torch.arange(12).expand(4, -1)))
    options = {"batch": 4, "seq": 12, "precision": "fp32", "recompute": "none"}
    plans = [recipe_plan(graph, recipe, **options, stages=2 if "pp" in recipe else 1) for recipe in RECIPES]
    on_ranks(follow, 2, case, plans)


def test_validate_compares_a_router_with_a_backward_of_its_own_with_the_real_model():
    plan = recipe_plan(from_config(PHIMOE).graph(12), "shard=2", batch=4, seq=12, precision="fp32")
    report = forked.validate(plan, steps=1)
    assert report["ok"] and "PhimoeForCausalLM" in report["ran"]
    assert not forked.validate(plan, "custom backward halved", steps=1)["ok"]


def no_room(plan):
    model, tokens = shardplan.parallelize(built(LLAMA), plan), text(64)
    model.lm_head.register_forward_hook(
        lambda module, args, logits: logits.repeat(1, 1, 40).exp()[..., : zoo.VOCAB]
    )
    with pytest.raises(shardplan.InputError, match="no longer fits"):
        shardplan.accumulate(model, tokens)


def test_a_model_that_no_longer_fits_is_refused():
    options = {"batch": 4, "seq": 64, "precision": "fp32", "recompute": "none", "micro_batch": 2}
    plan = recipe_plan(graph := from_config(LLAMA).graph(64), "shard=2", **options)
    limit = int(1.2 * plan.memory.peak_bytes) + plan.memory.reserve_bytes
    on_ranks(no_room, 2, recipe_plan(graph, "shard=2", memory_limit=limit, **options))
