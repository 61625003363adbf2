"""Vision- and audio-language models, whose samples have any number and size of images or clips."""

import copy
import random
import runpy
from collections import Counter
from functools import cache, partial

import peft
import pytest
import torch
import torch.distributed as dist

import shardplan
from shardplan.compat import pytree
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.huggingface.building import build_model
from shardplan.frontend.recording.towers.slots import assign_slots
from shardplan.graph.analysis.slot_dims import slot_symbols
from shardplan.graph.ops.operators import has_rule, operator_of
from shardplan.plans.reading import Reading
from shardplan.validation.full_size import dry_run
from tests.multimodal_zoo import CONFIGS, SAMPLES, model_and_batch
from tests.ranks import on_ranks
from tests.training.models.ragged_batches import SEQ, collated, ragged_samples
from tests.training.oracle import assert_gradients_match, recipe_plan

SIZES = {
    "qwen2_5_vl": ((8, 12), (12, 4)),
    "qwen3_vl": ((8, 12), (12, 4)),
    "mistral3": ((8, 12), (12, 4)),
    "qwen2_audio": (0.24, 0.16),
    "voxtral": (0.24, 0.48),
}
RECIPES = {"shard=2": "none", "tp=2": "full", "pp=2": "none"}
"""Each with its recompute."""
TRAINED = (
    ("qwen2_5_vl", "shard=2"),
    ("qwen2_5_vl", "tp=2"),
    ("mistral3", "shard=2"),
    ("qwen2_audio", "tp=2"),
    ("voxtral", "pp=2"),
)
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
"""It leaves Qwen3-VL's tower frozen."""


@cache
def graph(name):
    return capture_config(CONFIGS[name], name, SEQ, SAMPLES[name])


def plan_of(name, recipe, **options):
    usual = {"precision": "fp32", "batch": 4, "micro_batch": 1, "recompute": RECIPES[recipe]}
    return recipe_plan(graph(name), recipe, **usual | options)


def own_part(plan, samples):
    shard = plan.data_shard(dist.get_rank())
    count = len(samples) // shard.count
    return collated(samples[shard.index * count : (shard.index + 1) * count])


def assert_same_step(model, plain, whole, given):
    model.zero_grad(), plain.zero_grad()
    (expected := plain(**whole).loss).backward()
    torch.testing.assert_close(shardplan.accumulate(model, given), expected.detach())
    assert_gradients_match(model, plain)
    assert model._runner.live.engine, model._runner.live.obstacle


def train(name, plan, lora=None):
    """The second step leaves a rank and a micro-batch without images. Returns the models, and that step."""
    (plain, _), (first, second) = model_and_batch(name), SIZES[name]
    ragged = partial(ragged_samples, plain, padded=name == "qwen2_audio")
    whole = collated(ragged([(1, first), (2, second), (0, first), (1, second)]))
    is_padded = name == "mistral3"  # by each rank, to its own largest image
    samples = ragged([(int(is_padded), first), (0, first), (3, second), (0, first)])
    plain = peft.get_peft_model(plain, peft.LoraConfig(**lora)) if lora else plain
    model = shardplan.parallelize(copy.deepcopy(plain), plan)
    assert_same_step(model, plain, whole, whole)
    assert_same_step(model, plain, collated(samples), model.shard_inputs(own_part(plan, samples)))
    live = model._runner.live
    assert slot_symbols(live.engine.graph) and live.variants.traces == 1
    return model, plain, samples


def rows_of_the_tower(model, plan, samples):
    """By micro-batch, the patches that this rank embeds."""
    rows = []

    def note(work, value):
        if work.node.kind == "conv3d":
            rows.append(len(value))

    model._runner.live.engine.observer = note
    inputs = model.shard_inputs(own_part(plan, samples))
    shardplan.accumulate(model, inputs)
    assert not inputs["pixel_values"].whole.cache_info().misses, "the pixels were gathered"
    return rows


def assert_same_outputs(model, plain, whole):
    """The loop reads what the tower returned, and adds it to the loss."""
    leaves = []
    for each in (model, plain):
        each.zero_grad()
        result = each(**whole, use_cache=False)
        (result.loss + result.image_outputs.pooler_output[1].square().sum()).backward()
        leaves.append([leaf + 0 for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)])
    torch.testing.assert_close(*leaves, atol=1e-4, rtol=1e-4)
    assert_gradients_match(model, plain)
    assert slot_symbols(model._runner.live.engine.graph)


def train_all(plans, adapted):
    train("qwen3_vl", adapted, LORA)
    for (name, recipe), plan in plans.items():
        model, plain, samples = train(name, plan)
        if (name, recipe) == ("qwen2_5_vl", "shard=2"):
            assert rows_of_the_tower(model, plan, samples) == [3 * 12, 4]  # an empty slot is 4 patches
            assert_same_outputs(model, plain, collated(samples))
        if (name, recipe) == ("voxtral", "pp=2"):
            text = collated(ragged_samples(plain, [(0, SIZES[name][0])] * 4))
            assert_same_step(model, plain, text, text)


def test_ragged_batches_train_as_in_plain_pytorch():
    adapted = plan_of("qwen3_vl", "pp=2", lora="r=4,targets=q_proj+v_proj")
    on_ranks(train_all, 2, {case: plan_of(*case) for case in TRAINED}, adapted)


def test_an_exported_script_makes_up_no_images(tmp_path):
    plan = shardplan.estimate(graph("voxtral"), "h100:2", recipe="shard=2", batch=2, recompute="none")
    shardplan.export(plan, "torch").save(tmp_path)
    with pytest.raises(SystemExit, match="cannot make up images or sound"):
        runpy.run_path(str(tmp_path / "train.py"))["Samples"](None, 2)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("qwen2_5_vl", "tp=2"), ("qwen3_vl", "pp=2"), ("qwen2_audio", "shard=2"), ("voxtral", "tp=2")],
)
def test_the_peak_is_the_dry_runs(name, recipe):
    assert all(map(has_rule, graph(name).nodes))
    plan = plan_of(name, recipe, precision="bf16-mixed", batch=64, micro_batch=16)
    assert plan.memory.peak_bytes == pytest.approx(dry_run(plan)["peak_bytes"], rel=0.03)


def test_a_tower_has_the_flops_of_its_images():
    """An image of 8 by 12 pixels has 24 patches. The first layer sees windows of 16 and of 8, and the second all."""
    found, sizes = Counter(), graph("qwen2_5_vl").symbols | {"batch": 5}
    for node in graph("qwen2_5_vl").nodes:
        if node.module.startswith("model.visual.blocks.") and not node.is_source:
            row = operator_of(node)
            found[row.kernel] += row.flops(graph("qwen2_5_vl").call(node, sizes)) / 5
    assert found["matmul"] == 2 * 2 * 24 * (4 * 16 * 16 + 3 * 16 * 28)
    assert found["attention"] == pytest.approx(4 * 16 * (16**2 + 8**2 + 24**2), rel=0.05)


def test_a_frozen_tower_keeps_nothing_for_backward():
    model, _ = model_and_batch("voxtral")
    tower = sum(
        parameter.numel() for parameter in model.model.audio_tower.parameters() if parameter.requires_grad
    )
    trained, frozen = (plan_of("voxtral", "shard=2", freeze=globs) for globs in ([], ["*.audio_tower.*"]))
    assert trained.memory.breakdown["optimizer"] - frozen.memory.breakdown["optimizer"] == 8 * tower // 2
    analysis = Reading(frozen).analysis
    facts = [
        each
        for node, each in zip(analysis.nodes, analysis.facts, strict=True)
        if "audio_tower" in node.module
    ]
    assert facts and not any(each.needs_gradient or each.saved for each in facts)


@pytest.mark.parametrize("seed", range(20))
def test_slots_hold_what_the_tokens_read(seed):
    """Each image is reordered and summed within itself. The tokens read any of the rows, even another sample's."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = torch.tensor([2 * rng.randint(1, 4) for _ in range(rng.randint(1, 6))])
    ends = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    total = int(ends[-1])
    order = torch.cat(
        [at + torch.randperm(n, generator=generator) for at, n in zip(ends, lengths, strict=False)]
    )
    index = torch.randint(-3 * total, total, (3, 4), generator=generator).clamp_min(-1)
    rows = torch.rand(total, generator=generator)

    def tower(rows, order, segments):
        return rows[order] + (rows * (segments[:, None] == segments)).sum(1)

    whole = tower(rows, order, torch.arange(len(lengths)).repeat_interleave(lengths))
    slots = assign_slots(total // 2, [(index, total)], [(order, total)], [(ends, total)], keeps_all=seed % 2)
    inputs = slots.filled(rows, slots.held), slots.order(order, total), slots.segments(ends)
    made = torch.stack([tower(*(each[sample].flatten() for each in inputs)) for sample in range(3)])
    read = made.gather(1, slots.own_rows(index, total).clamp_min(0))
    torch.testing.assert_close(read[index >= 0], whole[index[index >= 0]])
    if seed % 2:
        torch.testing.assert_close(slots.unpacked(made.flatten()), whole)


def train_with_a_silent_rank(config, plan):
    torch.manual_seed(0)
    plain = build_model(config, torch.float32)
    samples = ragged_samples(plain, [(1, 0.24), (1, 0.24), (0, 0.24), (0, 0.24)])
    model = shardplan.parallelize(copy.deepcopy(plain), plan)
    assert_same_step(model, plain, collated(samples), model.shard_inputs(own_part(plan, samples)))


def test_audio_with_the_shape_of_the_text_is_still_audio():
    config = copy.deepcopy(CONFIGS["voxtral"])
    config["audio_config"]["num_mel_bins"] = SEQ
    captured = capture_config(config, "voxtral", SEQ, SAMPLES["voxtral"])
    on_ranks(train_with_a_silent_rank, 2, config, recipe_plan(captured, "shard=2", precision="fp32", batch=4))
