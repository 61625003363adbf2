"""Fusion, float8, the host, overlap and launchers, against arithmetic done on paper and published runs."""

from dataclasses import replace

import pytest

import shardplan
from benchmarks.predictions import published
from shardplan.api import graph_of
from shardplan.cluster.fitted import FITTED
from shardplan.costs.launcher_profiles import LAUNCHER_PROFILES
from shardplan.plans.error_range import RunKind
from shardplan.plans.needs import priced_routes
from shardplan.plans.reading import Reading
from shardplan.resharding.steps import LOCAL_KINDS
from shardplan.simulator.simulation import simulate_routes
from tests.models import cluster, llama, mlp

TOKENS, WIDTH = 4 * 2048, 1024


def one_device(layers=3, device="h100", **options):
    usual = {"recipe": "replicate=1", "batch": 4, "micro_batch": 4, "seq": 2048, "recompute": "none"}
    return shardplan.estimate(llama(layers), device, **usual | options)


def with_device(hardware, **stated):
    return hardware | {"device": hardware["device"] | stated}


def test_a_compiled_layer_keeps_only_what_enters_and_leaves_its_products():
    shallow, deep = (one_device(layers, compile=True).memory.breakdown["activations"] for layers in (3, 9))
    # Each norm's input and result; Q, K, V and attention's result; gate, up and their product; a number a head.
    kept = 2 * WIDTH * (4 + (1 + 0.5 + 0.5 + 1) + 3 * 4) + 4 * 16
    assert deep - shallow == 6 * TOKENS * kept
    assert one_device(compile=True).time.compute_seconds < 0.8 * one_device().time.compute_seconds


def test_a_fused_loss_never_holds_the_logits():
    plain, fused = (
        one_device(recompute="full", fused_loss=flag, device=cluster(1)) for flag in (False, True)
    )
    assert fused.step_seconds < plain.step_seconds
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_attention_heads": 2, "vocab_size": 32768}
    plain, fused = (
        shardplan.estimate(
            config, cluster(1), recipe="tp=1", batch=4, micro_batch=4, seq=2048, fused_loss=flag
        )
        for flag in (False, True)
    )
    logits = TOKENS * 32768 * 2
    assert fused.memory.peak_bytes < logits / 2
    assert (
        plain.memory.peak_bytes > 6 * logits
    )  # in float32: log-probabilities, their gradient, and the logits'


def test_megatrons_loss_holds_the_logits_once_and_its_export_asks_for_that():
    def estimate(vocab):
        config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
        config |= {"num_attention_heads": 2, "vocab_size": vocab}
        return shardplan.estimate(
            config, cluster(1), recipe="tp=1", batch=4, micro_batch=4, seq=2048, launcher="megatron"
        )

    narrow, wide = estimate(16384), estimate(32768)
    # For each class: a logit in bfloat16 for each token, and a row of two tables at 18 bytes a weight.
    each = 2 * TOKENS + 2 * 64 * 18
    assert wide.memory.peak_bytes - narrow.memory.peak_bytes == pytest.approx(16384 * each, rel=0.02)
    assert wide.requires == []
    assert "--cross-entropy-fusion-impl te" in shardplan.export(wide, "megatron").files["megatron.args"]


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"compile": True, "fused_loss": True}])
def test_only_a_plan_for_a_launcher_without_its_kernels_warns_of_its_export(options):
    assert not any("export" in warning for warning in one_device(**options).warnings)
    warnings = one_device(**options, launcher="deepspeed").warnings
    assert any(warning.startswith("There is no export of this estimate") for warning in warnings)


def test_torchtitan_warns_where_its_cache_would_not_fit():
    needed = one_device(launcher="torchtitan").memory.peak_bytes / (1 - LAUNCHER_PROFILES["torchtitan"].cache)

    def warns(launcher, share):
        hardware = with_device(cluster(1), memory=f"{int(share * needed)} B", reserve="0 B")
        plan = one_device(device=hardware, launcher=launcher)
        assert plan.fits
        return any("may not fit" in warning for warning in plan.warnings)

    assert warns("torchtitan", 0.98)
    assert not warns("torchtitan", 1.02)
    assert not warns("torch", 0.98)


@pytest.mark.parametrize("host", ["0 us", "1 ms"])
def test_a_collective_holds_up_only_a_host_that_is_behind(host, monkeypatch):
    def estimate(held):
        profile = replace(LAUNCHER_PROFILES["megatron"], held=held, graphed_host=1, jitter=0)
        monkeypatch.setitem(LAUNCHER_PROFILES, "megatron", profile)
        options = {"batch": 1, "seq": 256, "recompute": "none", "launcher": "megatron"}
        return shardplan.estimate(llama(9), with_device(cluster(2), host=host), recipe="tp=2,sp=0", **options)

    free, held = estimate(0), estimate(0.5)
    expected = 0 if host == "0 us" else 0.5 * free.time.blocking_seconds
    assert held.step_seconds - free.step_seconds == pytest.approx(expected, rel=0.02)


def test_an_unsteady_host_costs_most_where_it_takes_as_long_as_the_device(monkeypatch):
    def seconds(jitter, host):
        profile = replace(LAUNCHER_PROFILES["torch"], jitter=jitter)
        monkeypatch.setitem(LAUNCHER_PROFILES, "torch", profile)
        options = {"recipe": "tp=1", "batch": 1, "seq": 1024, "recompute": "none", "launcher": "torch"}
        return shardplan.estimate(llama(9), with_device(cluster(1), host=host), **options).step_seconds

    hosts = ["0 us", *(f"{2**power} us" for power in (2, 3, 4, 5, 6, 7, 16))]
    losses = [seconds(0.25, host) / seconds(0, host) - 1 for host in hosts]
    assert losses[0] == 0 and losses[-1] < 0.01 and 0.03 < max(losses) <= 0.25


def test_float8_speeds_up_large_products_only_where_the_device_has_it():
    def estimate(device, precision):
        return shardplan.estimate(
            mlp(8192, 32768, 16384), device, recipe="tp=1", micro_batch=16384, precision=precision
        )

    half, narrow = estimate("h100", "bf16-mixed"), estimate("h100", "fp8")
    assert 1.4 < half.time.compute_seconds / narrow.time.compute_seconds < 2
    assert narrow.mfu * narrow.step_seconds * 1979 == pytest.approx(half.mfu * half.step_seconds * 989)
    assert narrow.memory.breakdown["optimizer"] == half.memory.breakdown["optimizer"]
    older = estimate("a100-80gb", "fp8")
    assert older.step_seconds > estimate("a100-80gb", "bf16-mixed").step_seconds
    assert any("no faster in float8" in warning for warning in older.warnings)


def test_a_plan_says_which_kernels_it_counts_on(tmp_path):
    plan = one_device(compile=True, fused_loss=True, precision="fp8")
    plan.save(tmp_path / "plan.json")
    assert shardplan.Plan.load(tmp_path / "plan.json").requires == ["compile", "fused-loss", "float8"]
    assert plan.graph == one_device().graph
    rows = Reading(plan).analysis.rows
    assert {type(row.fusion).__name__ for row in rows if row.fusion} == {
        "Fusion",
        "ChainEnd",
        "FusedLossPart",
    }
    idle = shardplan.estimate(mlp(), "h100", recipe="tp=1", fused_loss=True)
    assert idle.requires == []
    assert any("no operators for --fused-loss" in warning for warning in idle.warnings)


@pytest.mark.parametrize(
    "options",
    [
        {"launcher": "megatron"},
        {"launcher": "DeepSpeed==0.20.3"},
        {"compile": True, "fused_loss": True, "precision": "fp8"},
    ],
)
def test_a_saved_plan_gives_its_own_figures_again(options):
    plan = shardplan.estimate(
        llama(),
        "h100:2x2",
        recipe="shard=2,tp=2,zero=1",
        batch=8,
        seq=256,
        micro_batch=2,
        recompute="none",
        **options,
    )
    routes = priced_routes(plan)
    run = simulate_routes(routes)
    assert run.timing.compute_seconds == pytest.approx(plan.time.compute_seconds, rel=1e-12)
    assert run.step_seconds == pytest.approx(plan.step_seconds, rel=1e-12)
    assert run.peak.nbytes == plan.memory.peak_bytes


def test_the_host_bounds_small_passes_and_hides_behind_large_ones():
    slow_host = with_device(cluster(1), host="30 us")
    tiny, twice = (one_device(device=slow_host, seq=8, batch=n, micro_batch=n) for n in (1, 2))
    assert tiny.time.host_seconds > 3 * tiny.time.compute_seconds
    assert twice.step_seconds == pytest.approx(tiny.step_seconds, rel=0.01)
    assert one_device(device=slow_host).step_seconds == pytest.approx(
        one_device(device=cluster(1)).step_seconds, rel=0.01
    )
    assert one_device(device=cluster(1), seq=8).time.host_seconds == 0


def test_traffic_that_hides_behind_compute_still_costs_its_share():
    free, dear = (
        shardplan.estimate(
            llama(9),
            with_device(cluster(2), overlap=share),
            recipe="shard=2",
            batch=8,
            micro_batch=4,
            seq=2048,
            recompute="none",
        )
        for share in (0, 0.25)
    )
    hidden = sum(c.seconds for c in free.collectives if not c.blocking) - free.time.exposed_seconds
    assert hidden > free.time.exposed_seconds
    assert dear.step_seconds - free.step_seconds == pytest.approx(0.25 * hidden, rel=0.05)


def test_launchers_differ_as_their_table_says():
    def estimate(launcher, overlap="auto"):
        options = {"batch": 8, "micro_batch": 4, "seq": 512, "recompute": "none", "overlap": overlap}
        return shardplan.estimate(llama(), cluster(2), recipe="shard=2,zero=1", launcher=launcher, **options)

    def reduced(plan):
        return sum(c.bytes for c in plan.collectives if c.what == "gradients")

    own, megatron, deepspeed = map(estimate, (None, "megatron", "deepspeed"))
    count = own.workload.parameter_count
    assert (reduced(own), reduced(megatron), reduced(deepspeed)) == (4 * count, 4 * count, 2 * count)
    held = megatron.memory.breakdown
    assert (held["gathered_weights"], held["gradients"], held["optimizer"]) == (
        2 * count,
        4 * count,
        4 * count,
    )
    background = sum(c.seconds for c in megatron.collectives if not c.blocking)
    assert estimate("megatron", "none").time.exposed_seconds == pytest.approx(background)
    assert max(own.time.exposed_seconds, megatron.time.exposed_seconds) < 0.8 * background
    with pytest.raises(shardplan.InputError, match="Did you mean 'megatron'"):
        estimate("megatorn")


def test_megatron_moves_no_piece_of_a_fused_weight_but_the_runtime_must():
    def moved_weights(routes):
        into = [r for each in routes.of.values() for r in each if routes.analysis.facts[r.source].is_weight]
        return [step for r in into for step in r.forward + r.backward if step.kind not in LOCAL_KINDS]

    graph = graph_of({"model_type": "gpt2", "n_layer": 2, "n_embd": 1024, "n_head": 16, "vocab_size": 4096})
    sizes = {"batch": 4, "micro_batch": 4, "seq": 1024, "recompute": "none"}
    plan = shardplan.estimate(graph, "h100:2", recipe="tp=2,sp=0", launcher="megatron", **sizes)
    assert {each.kind for each in plan.collectives} == {"all_reduce"}
    assert not moved_weights(priced_routes(plan))
    assert moved_weights(Reading(plan).routes())


def test_the_range_is_wider_and_says_why_outside_what_was_checked(monkeypatch):
    monkeypatch.setitem(
        FITTED, "ranges", {"fsdp": {"low": 0.8, "high": 1.1}, "any": {"low": 0.9, "high": 1.5}}
    )
    checked, other = one_device(), one_device(device="mi300x", precision="fp32")
    assert not any("not checked" in warning for warning in checked.warnings)
    assert any("the device mi300x; float32" in warning for warning in other.warnings)
    assert [end / checked.step_seconds for end in checked.step_seconds_range] == pytest.approx([0.8, 1.1])
    assert [end / other.step_seconds for end in other.step_seconds_range] == pytest.approx([0.8, 1.5])


@pytest.mark.parametrize(
    ("kind", "cluster", "options"),
    [
        ("fsdp", "h100:2", {"launcher": "torch"}),
        ("pytorch", "h100:2", {"launcher": "torch", "recipe": "tp=2"}),
        ("frozen", "h100:2", {"lora": "r=8"}),
        ("megatron", "h100:2", {"launcher": "megatron"}),
        ("megatron-blackwell", "gb200:2", {"launcher": "megatron"}),
        ("megatron-blocking-node", "h100:2", {"launcher": "megatron", "overlap": "none"}),
        (
            "megatron-blocking-waiting",
            "h100:2x1",
            {"launcher": "megatron", "overlap": "none", "recipe": "tp=2"},
        ),
    ],
)
def test_the_range_is_that_of_the_plans_kind(monkeypatch, kind, cluster, options):
    assert set(FITTED["ranges"]) == set(RunKind)
    monkeypatch.setitem(FITTED["ranges"], kind, {"low": 0.01, "high": 100})
    plan = shardplan.estimate(llama(), cluster, **{"recipe": "shard=2", "batch": 8, "seq": 2048} | options)
    assert plan.step_seconds_range == pytest.approx((0.01 * plan.step_seconds, 100 * plan.step_seconds))


@pytest.mark.skipif(not published.FOLDER.is_dir(), reason="needs the published measurements")
def test_published_runs_fall_in_their_ranges_and_take_their_memory():
    older = [run for run in published.runs(published.FOLDER) if run.table == "older"]
    outside = 0
    for run in [run for run in older if run.source == "simumax"][::5]:
        plan = shardplan.estimate(run.graph, run.cluster(), **run.options)
        assert plan.step_seconds == pytest.approx(run.seconds, rel=0.08)
        outside += not plan.step_seconds_range[0] < run.seconds < plan.step_seconds_range[1]
        assert plan.memory.peak_bytes / 2**30 == pytest.approx(float(run.row["peak_allocated_gib"]), rel=0.05)
    assert outside <= 1  # a range is set to hold nine runs in ten
