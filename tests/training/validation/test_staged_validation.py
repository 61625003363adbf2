"""Validation of plans with stages and with experts."""

import itertools

import pytest
import torch

import shardplan
from shardplan import InputError
from shardplan.api import graph_of
from shardplan.plans.reading import Reading
from shardplan.validation import measure
from shardplan.validation.scaling import scaled
from tests import zoo
from tests.models import llama, llama_config
from tests.ranks import on_ranks
from tests.training import forked
from tests.training.oracle import recipe_plan


class Undecided(torch.nn.Module):
    """Its router's rows differ only in their last bits, so rounding chooses the experts."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 64), torch.nn.Linear(64, 16)
        self.up, self.down = (torch.nn.Parameter(torch.randn(4, 16, 16)) for _ in range(2))

    def forward(self, x):
        x = self.second(self.first(x).relu())
        # Each is the square of the first feature, but for rounding.
        scores = (x[..., :1] + x[..., 1:5] - x[..., 1:5]).square() + 1
        weights, chosen = scores.topk(2)
        return shardplan.apply_experts(x, chosen, weights, self.up, self.down).square().mean()


class Fixed(torch.nn.ModuleList):
    def __init__(self):
        layers = [(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)) for _ in range(4)]
        super().__init__(torch.nn.Sequential(*parts) for parts in layers)

    def forward(self, x):
        x = x.view(2, 8)
        for layer in self:
            x = layer(x)
        return x.square().mean()


@pytest.fixture(scope="module")
def reports():
    options = {"batch": 4, "micro_batch": 1, "recompute": "1"}
    undecided = shardplan.capture(Undecided(), (torch.ones(4, 8, 16),))
    fixed = shardplan.capture(Fixed(), (torch.ones(2, 2, 4),))
    asked = recipe_plan(zoo.graph("gpt2"), "pp=2", **options)
    unasked = asked.model_copy(update={"options": {k: v for k, v in asked.options.items() if k != "recipe"}})
    runs = {
        "unasked": (unasked, [None]),
        "fixed": (recipe_plan(fixed, "pp=2", batch=8, interleave=2, precision="fp32"), [None]),
        "stages": (asked, [None]),
        "broken stages": (
            recipe_plan(zoo.graph("gpt2"), "pp=2", precision="fp32", **options),
            ["activations reordered", "gradients reordered", "tied gradient not summed"],
        ),
        "experts": (recipe_plan(zoo.graph("mixtral"), "shard=2,ep=2", **options), [None]),
        "broken experts": (
            recipe_plan(zoo.graph("mixtral"), "shard=2,ep=2", precision="fp32", batch=2),
            ["rows misdelivered", "rows padded", "scores reordered"],
        ),
        "ties": (recipe_plan(undecided, "tp=2"), [None, "ties left alone"]),
    }
    return dict(zip(runs, forked.compare_all(2, runs.values()), strict=True))


def assert_exact(report):
    assert report["ok"] and report["max_error"] < 1e-4, report
    for row in report["collectives"]:  # the vocabulary is uneven, so weights move fewer bytes
        if row["kind"] not in ("all_gather", "reduce_scatter"):
            assert (row["calls"], row["bytes"]) == (row["predicted_calls"], row["predicted_bytes"]), row


def test_each_stages_sends_and_tied_gradients_are_counted(reports):
    assert_exact(report := reports["stages"][None])
    calls = {(row["stage"], row["kind"]): row["calls"] for row in report["collectives"]}
    assert calls == {(0, "send"): 4, (1, "send"): 4, (0, "all_reduce"): 1, (1, "all_reduce"): 1}
    assert report["errors"]["in_bf16-mixed"] > 1e-4


def test_stages_that_the_search_chose_pass_though_every_rank_lists_all_parameters(reports):
    assert_exact(report := reports["unasked"][None])
    assert report["errors"] == pytest.approx(reports["stages"][None]["errors"])


def test_interleaved_stages_of_a_fixed_batch_are_checked_on_one_pass(reports):
    assert_exact(report := reports["fixed"][None])
    assert [row["calls"] for row in report["collectives"]] == [3, 3]


def test_a_dispatch_moves_just_the_rows_that_were_routed(reports):
    assert_exact(report := reports["experts"][None])
    assert "all_to_all" in [row["kind"] for row in report["collectives"]]
    padded = reports["broken experts"]["rows padded"]
    assert padded["max_error"] < 1e-4
    assert [text.split(" over ")[0] for text in padded["failures"]] == ["The all_to_all collectives"]


@pytest.mark.parametrize(
    ("plan", "fault", "words"),
    [
        ("broken stages", "activations reordered", "as stage 1 receives it"),
        ("broken stages", "gradients reordered", "its transfer to stage 0"),
        ("broken stages", "tied gradient not summed", "'transformer.wte.weight', or its sum between stages"),
        ("broken experts", "rows misdelivered", "shardplan.experts in 'model.layers.0."),
        ("broken experts", "scores reordered", "shardplan.ranking in 'model.layers.0."),
    ],
)
def test_a_planted_fault_is_found_where_it_is(reports, plan, fault, words):
    report = reports[plan][fault]
    assert not report["ok"] and words in report["failures"][0]


def test_ties_between_experts_fail_no_sound_plan(reports):
    settled, alone = reports["ties"].values()
    assert_exact(settled)
    assert "tied within rounding" in settled["notes"][0]
    assert alone["max_error"] > 0.01 and alone["errors"]["in_bf16-mixed"] > 0.15


def test_a_large_mixture_keeps_its_stages_its_dispatch_and_its_kinds_of_layers():
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "moe_intermediate_size": 512,
        "num_hidden_layers": 8,
    }
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": 128, "kv_lora_rank": 64}
    routing = {"n_routed_experts": 64, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 6}
    graph = graph_of(zoo.MIXTURES["deepseek_v3"] | sizes | heads | routing | {"first_k_dense_replace": 2})
    options = {"batch": 64, "seq": 64, "micro_batch": 1, "interleave": 2, "recompute": "none"}
    plan = recipe_plan(graph, "pp=4,shard=16,ep=8,zero=1", **options)
    report = forked.validate(plan, ranks=4, steps=1)
    assert report["ok"], report
    for words in (
        "stages 4 to 2",
        "blocks 8 to 4",
        "experts 64 to 8",
        "a token 6 to 2",
        "DeepseekV3ForCausalLM",
    ):
        assert words in report["ran"]
    assert "chunks a stage" not in report["ran"]
    assert not any("strategy" in note for note in report["notes"])
    ran = {(row["stage"], row["kind"]) for row in report["collectives"]}
    assert ran >= set(itertools.product((0, 1), ("send", "all_to_all")))


@pytest.mark.parametrize(
    ("recipe", "options", "chunks"),
    [
        ("pp=4,tp=4", {"recompute": "2"}, ["1 block", "none"]),
        ("pp=4,tp=4", {"recompute": "full"}, ["full", "none"]),  # the last chunk has only the head
        ("pp=3,shard=4", {"recompute": "selective", "interleave": 3}, ["selective"] * 3 + ["none"]),
    ],
)
def test_fewer_stages_keep_the_kind_of_schedule_and_of_recompute(recipe, options, chunks):
    plan = recipe_plan(llama(9, 64), recipe, batch=24, seq=16, micro_batch=1, **options)
    small = scaled(plan, Reading(plan), 4, may_shrink_model=True)
    assert [chunk.recompute for stage in small.plan.stages for chunk in stage.chunks] == chunks
    assert (small.plan.pipeline.schedule, small.notes) == (plan.pipeline.schedule, [])
    with pytest.raises(InputError, match="at least 2 ranks"):
        shardplan.validate(plan, ranks=1)


TIED = llama_config(4) | {"tie_word_embeddings": True}
MIXTURE = llama_config(2) | {"model_type": "mixtral", "num_local_experts": 8}


@pytest.mark.parametrize(
    ("config", "recipe", "options"),
    [
        (TIED, "pp=4,shard=2,zero=2", {"batch": 16}),
        (MIXTURE, "pp=2,shard=4,ep=4", {"batch": 8, "imbalance": 2}),
        (TIED, "pp=2,shard=2,tp=2,zero=1", {"batch": 8, "interleave": 2, "recompute": "full"}),
    ],
)
def test_each_stages_peak_is_within_two_percent_of_its_dry_run(config, recipe, options):
    plan = recipe_plan(graph_of(config), recipe, seq=2048, micro_batch=1, **{"recompute": "none"} | options)
    report = shardplan.validate(plan, dry_run=True)
    peaks = {row["stage"]: row["peak_bytes"] for row in report["stages"]}
    assert {0, len(plan.stages) - 1} <= peaks.keys() and report["peak_bytes"] == max(peaks.values())
    assert plan.memory.peak_bytes == pytest.approx(report["peak_bytes"], rel=0.02)
    for stage, peak in peaks.items():
        assert plan.pipeline.stages[stage].peak_bytes == pytest.approx(peak, rel=0.02)
    assert any("imbalance of 2 " in note for note in report["notes"]) == (config is MIXTURE)


def test_real_steps_of_a_pipeline_with_experts_are_measured_by_stage():
    plan = recipe_plan(
        zoo.graph("mixtral"), "pp=2,shard=2,ep=2", batch=16, micro_batch=4, seq=64, precision="fp32"
    )
    report = on_ranks(_measure, 4, plan)[0]
    assert report["ok"] and [row["stage"] for row in report["stages"]] == [0, 1], report
    for row in report["stages"]:
        assert row["peak_bytes"] == pytest.approx(row["predicted_peak_bytes"], rel=0.3)
    assert "times its even share" in report["notes"][0]


def _measure(plan):
    return measure(plan, steps=1)
