"""Which attention kernel a call is priced with, and what a product loses to its widths."""

import pytest

import shardplan
from shardplan.cluster.blending import fastest_device, slowest_device
from shardplan.cluster.hardware import AttentionKernel
from shardplan.cluster.loading import load_cluster
from shardplan.cluster.presets import all_presets, preset
from shardplan.costs.launcher_profiles import profile_of
from shardplan.costs.number_formats import MXFP8
from shardplan.frontend.models import from_config
from shardplan.graph.nodes import Call
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.passes.fusion import QUANTIZED
from shardplan.graph.passes.precision import at_precision
from shardplan.pricing.attention_calls import IN_RING, kernel_for
from shardplan.pricing.operator_kernels import Kernels
from shardplan.sharding.workload import with_kernels

STOCK, TUNED, FLASH_3, FLASH_2, FLEX = AttentionKernel
LONG = 131_072
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 1024,
    "max_position_embeddings": LONG,
}


def attention(queries=4096, widths=(128, 128), dtype="bfloat16", **attrs):
    shapes = (1, 8, queries, widths[0]), *((1, 8, 4096, width) for width in widths)
    return Call(shapes, (dtype,) * 3, (1, 8, queries, widths[1]), dtype, {"is_causal": True} | attrs)


@pytest.mark.parametrize(
    ("call", "launcher", "device", "expected"),
    [
        (attention(), None, "h100", STOCK),
        (attention(1024, is_causal=False), None, "h100", STOCK),
        (attention(widths=(256, 256)), None, "h100", STOCK),
        (attention(widths=(256, 256)), None, "b200", FLASH_2),
        (attention(widths=(192, 128)), None, "b200", STOCK),
        (attention(1024), None, "h100", FLASH_2),
        (attention(is_causal=False, **{IN_RING: True}), None, "h100", FLASH_2),
        (attention(window=512), None, "h100", FLASH_2),
        (attention(document_length=512), None, "h100", FLASH_2),
        (attention(document_length=512), "torchtitan", "h100", FLASH_3),
        (attention(document_length=4096), None, "h100", STOCK),
        (attention(1024, dtype="float32"), None, "b200", STOCK),
        (attention(1024), "torchtitan", "h100", FLEX),
        (attention(1024), "accelerate", "h100", STOCK),
        (attention(1024, window=512), "megatron", "h100", TUNED),
    ],
)
def test_a_call_gets_the_kernel_that_its_launcher_would_run(call, launcher, device, expected):
    assert kernel_for(call, profile_of(launcher), preset(device).device) is expected


def long_step(cluster, recipe, model=LLAMA, **options):
    return shardplan.estimate(model, cluster, recipe=recipe, batch=2, seq=LONG, **options)


@pytest.mark.parametrize("launcher", [None, "torch", "torchtitan", "transformers", "deepspeed", "megatron"])
def test_a_step_of_attention_on_hopper_beats_what_flash_attention_2_could_do(launcher):
    """FlashAttention-2 reaches 35% of an H100's peak, and FlashAttention-3 at most 75% (Shah and others, 2024)."""
    assert 0.4 < long_step("h100:2", "shard=2", launcher=launcher).causal_mfu < 0.75


def test_the_runtime_splits_queries_with_flash_attention_2_which_only_newer_gpus_feel():
    def loss(cluster):
        return long_step(cluster, "cp=2").step_seconds / long_step(cluster, "ulysses=2").step_seconds

    assert loss("a100-80gb:2") == pytest.approx(1, abs=0.05)
    assert 1.5 < loss("h100:2") < loss("b200:2")


def test_a_cluster_file_can_describe_an_older_torch():
    def cluster(**shares):
        return {
            "device": {"preset": "h100", "efficiency": shares},
            "levels": [{"size": 2, "bandwidth": "450 GB/s"}],
        }

    older = cluster(attention=0.3, attention_backward=0.27)
    assert long_step(older, "shard=2").causal_mfu < 0.3
    usual = long_step("h100:2", "shard=2", launcher="megatron").step_seconds
    assert long_step(older, "shard=2", launcher="megatron").step_seconds == pytest.approx(usual, rel=0.02)
    assert long_step(cluster(flash_attention=0.1), "cp=2").causal_mfu < 0.1


def by_numbers(compute, **more):
    device = {"memory": "80 GiB", "compute": compute, "memory_bandwidth": "3.35 TB/s"} | more
    return {"device": device, "levels": [{"size": 2, "bandwidth": "450 GB/s"}]}


@pytest.mark.parametrize(("name", "compute"), [("a100-80gb", 312e12), ("h100", 989e12), ("b200", 2250e12)])
@pytest.mark.parametrize("more", [{}, {"multiprocessors": 132}, {"efficiency": 0.55}])
def test_a_device_given_by_its_numbers_splits_queries_about_as_fast_as_its_preset(name, compute, more):
    given, known = (
        long_step(each, "cp=2").step_seconds for each in (by_numbers(compute, **more), f"{name}:2")
    )
    assert given == pytest.approx(known, rel=0.15)


@pytest.mark.parametrize("kernel", AttentionKernel)
def test_more_compute_never_slows_attention(kernel):
    devices = [load_cluster(by_numbers(100e12 * 1.1**n)).device for n in range(60)]
    speeds = [round(each.attention_share(kernel) * each.peak_flops("bfloat16"), -6) for each in devices]
    assert speeds == sorted(speeds)


def test_torchtitan_compiles_its_split_attention_however_slow_the_stock_kernel_is():
    """The release's plans describe an H100 so."""
    slow = by_numbers(
        989e12, efficiency={"attention": 0.19, "attention_backward": 0.18, "tuned_attention": 3.3}
    )
    given, known = (long_step(each, "cp=2", launcher="torchtitan").step_seconds for each in (slow, "h100:2"))
    assert given == pytest.approx(known, rel=0.15)


def test_odd_widths_slow_a_device_whose_numbers_show_tensor_cores():
    def loss(compute):
        odd, even = (
            shardplan.estimate(
                LLAMA | {"vocab_size": n}, by_numbers(compute), recipe="shard=2", batch=16, seq=1024
            )
            for n in (65_535, 65_536)
        )
        return odd.step_seconds / even.step_seconds

    assert loss({"float32": 67e12, "bfloat16": 989e12}) > 1.3
    assert loss(989e12) == pytest.approx(1, abs=0.01)


def test_torchtitan_has_no_kernel_of_its_own_on_amd():
    own, titan = (
        long_step("mi300x:2", "shard=2", launcher=each).step_seconds for each in (None, "torchtitan")
    )
    assert titan == pytest.approx(own, rel=0.05)


@pytest.mark.parametrize("name", all_presets())
@pytest.mark.parametrize("blend", [slowest_device, fastest_device])
def test_a_blend_of_equal_devices_has_their_attention(name, blend):
    device = preset(name).device
    shares = [[*map(each.attention_share, AttentionKernel)] for each in (blend([device] * 2), device)]
    assert shares[0] == pytest.approx(shares[1])


def test_a_mixed_cluster_keeps_the_narrowest_limit_on_heads():
    wide = LLAMA | {"num_attention_heads": 4}
    mixed, slow = (long_step(each, "shard=2", wide).step_seconds for each in ("h100:1+b200:1", "b200:2"))
    assert mixed >= 0.98 * slow


def test_only_the_runtime_skips_the_scores_outside_a_window():
    windowed = LLAMA | {"model_type": "mistral", "sliding_window": 4096}
    causal = long_step("h100:2", "shard=2", launcher="transformers", recompute="none")
    masked, skipping = (
        long_step("h100:2", "shard=2", windowed, launcher=each, recompute="none")
        for each in ("transformers", "torch")
    )
    assert skipping.step_seconds < causal.step_seconds / 2 < masked.step_seconds / 4
    assert masked.memory.peak_bytes - causal.memory.peak_bytes >= 2 * 2 * LONG**2
    assert "shardplan.parallelize" in shardplan.export(skipping, "torch").files["train.py"]


def head_seconds(width, dtype="bfloat16", tokens=8192, device="a100-80gb", launcher=None):
    call = Call(((tokens, 2048), (width, 2048)), (dtype,) * 2, (tokens, width), dtype, {})
    kernels = Kernels(preset(device).device, profile_of(launcher))
    row = OPERATORS["linear"]
    return sum(
        run.seconds for run in kernels._product(row, call, (1, 1), kernels.misalignment(row, call, call))
    )


def test_a_width_that_is_no_multiple_of_8_slows_a_product_in_half_precision_on_a_gpu():
    assert head_seconds(50_257) > 1.5 * head_seconds(50_258) > 2.7 * head_seconds(50_264)
    assert head_seconds(50_264, tokens=8191) <= head_seconds(50_264)
    for unaffected in ({"dtype": "float32"}, {"device": "cpu"}):
        assert head_seconds(50_257, **unaffected) <= head_seconds(50_264, **unaffected)


@pytest.mark.parametrize(("vocabulary", "warns"), [(50_257, True), (50_304, False)])
def test_a_plan_names_a_head_that_padding_would_speed_up(vocabulary, warns):
    plan = shardplan.estimate(
        LLAMA | {"vocab_size": vocabulary}, "h100:2", recipe="shard=2", batch=16, seq=1024
    )
    assert any("no multiples of 8" in each and "'lm_head'" in each for each in plan.warnings) == warns


def short_step(recipe="shard=2", launcher=None, **changes):
    options = {"recipe": recipe, "launcher": launcher, "batch": 16, "seq": 1024}
    return shardplan.estimate(LLAMA | {"vocab_size": 65_536} | changes, "h100:2", **options).step_seconds


def test_the_rank_with_the_odd_part_of_a_head_sets_the_pace():
    assert short_step("tp=2", vocab_size=65_535) > 1.3 * short_step("tp=2")


def test_megatron_pads_its_vocabulary_and_no_other_width():
    usual = short_step(launcher="megatron")
    assert short_step(launcher="megatron", vocab_size=65_535) == pytest.approx(usual, rel=0.01)
    assert short_step(launcher="megatron", intermediate_size=2047) > 1.1 * usual


def test_joined_projections_quantize_their_input_once():
    graph = at_precision(from_config(LLAMA).graph(1024), "bf16-mixed")

    def conversions(launcher):
        marked = with_kernels(graph, [MXFP8.requirement], profile_of(launcher))
        return sum(node.attrs[QUANTIZED].converts_input for node in marked.nodes if QUANTIZED in node.attrs)

    assert (conversions(None), conversions("torchtitan")) == (2 * 7, 2 * 4)


@pytest.mark.parametrize("name", ["a100-40gb", "l40s", "rtx4090", "h100", "gb300", "cpu"])
def test_torch_has_the_best_attention_of_a_timed_device(name):
    device = preset(name).device
    assert device.attention_share(TUNED) == device.attention_share(STOCK)


@pytest.mark.parametrize("name", ["l40s", "mi300x", "h100"])
@pytest.mark.parametrize("recipe", ["shard=8", "shard=4,tp=2,sp=1"])
def test_a_faster_link_never_slows_a_step(name, recipe):
    def step(share):
        level = {"size": 8, "bandwidth": share * preset(name).node.bytes_per_second, "latency": "5 us"}
        cluster = {"device": name, "levels": [level]}
        return shardplan.estimate(
            LLAMA, cluster, recipe=recipe, batch=8, seq=1024, recompute="none"
        ).step_seconds

    assert step(0.49) >= step(0.51) >= step(1)


def test_a_preset_with_other_peaks_is_an_unchecked_device():
    def warns(**changes):
        cluster = {"device": {"preset": "b200"} | changes, "levels": [{"size": 2, "bandwidth": "900 GB/s"}]}
        return any("the device b200" in each for each in long_step(cluster, "shard=2").warnings)

    assert [warns(memory="100 GiB"), warns(compute=9e15), warns(memory_bandwidth="22 TB/s")] == [
        False,
        True,
        True,
    ]
