import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import shardplan
from shardplan.calibration.fitting.fit_kernels import fit_device
from shardplan.calibration.timings import KernelTiming, Machine, Measurements
from shardplan.cluster import load_cluster
from shardplan.cluster.blending import fastest_device, slowest_device
from shardplan.cluster.hardware import AttentionKernel
from shardplan.cluster.presets import all_presets
from shardplan.costs.kernel_time import Product, Scores, kernel_rates, kernel_seconds
from shardplan.costs.launcher_profiles import OWN
from shardplan.graph.nodes import Call
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.ops.scan_ops import SCANS, SSD_SCAN
from shardplan.pricing.operator_kernels import Kernels, product_of

GPUS = {name: preset.device for name, preset in all_presets().items() if name != "cpu"}
BY_NUMBERS = {"memory": "80 GiB", "compute": "989 TFLOP/s", "memory_bandwidth": "3.35 TB/s"}


def device_of(fields):
    return load_cluster({"device": fields, "levels": [{"size": 2, "bandwidth": "100 GB/s"}]}).device


def product_seconds(device, shape, narrow=""):
    m, n, k, groups, batch = shape
    moved = 2 * (m * k + n * k + m * n) * groups * batch
    return Kernels(device, OWN).product(shape, moved, "float16", narrow=narrow).seconds


def attention_seconds(device, heads, seq, size=128, kernel=AttentionKernel.TUNED):
    shape = Scores(heads * seq, seq / 2, seq, size)
    return kernel_rates(device, "float16", "attention", kernel).attention_seconds(
        shape, 8 * heads * seq * size
    )


def random_products(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        sizes = (2 ** rng.uniform(0, 13, 3)).astype(int).tolist()
        yield Product(*sizes, groups=int(rng.choice([1, 1, 4, 64])))


@pytest.mark.parametrize(
    ("op", "left", "right", "result", "expected"),
    [
        ("linear", (2, 5, 7), (3, 7), (2, 5, 3), Product(10, 3, 7)),
        ("matmul", (2, 5, 7), (7, 3), (2, 5, 3), Product(10, 3, 7)),
        ("bmm", (2, 5, 7), (2, 7, 3), (2, 5, 3), Product(5, 3, 7, batch=2)),
        ("conv2d", (2, 4, 8, 8), (6, 4, 3, 3), (2, 6, 6, 6), Product(72, 6, 36)),
    ],
)
def test_an_operator_is_priced_by_its_own_matrices(op, left, right, result, expected):
    call = Call((left, right), ("bfloat16",) * 2, result, "bfloat16", {})
    assert product_of(OPERATORS[op], call) == expected


def test_the_gradients_of_a_layer_have_the_shapes_of_its_input_and_its_weight():
    tokens, outputs, inputs = 10, 3, 7
    gradients = [Product(tokens, outputs, inputs).gradient(slot)[:3] for slot in (0, 1)]
    assert gradients == [(tokens, inputs, outputs), (outputs, inputs, tokens)]


@pytest.mark.parametrize("name", GPUS)
def test_no_way_of_splitting_a_product_beats_its_share_of_the_whole_or_the_peak(name):
    """The search's lower bounds rest on this."""
    device = GPUS[name]
    for part in random_products(30):
        seconds = product_seconds(device, part)
        assert seconds >= Kernels(device, OWN).arithmetic_seconds(part.flops, "float16")
        assert seconds > part.flops / device.peak_flops("float16")
        for field in ("m", "n", "k", "groups"):
            whole = product_seconds(device, part._replace(**{field: 3 * getattr(part, field)}))
            assert seconds <= whole <= 3 * seconds * (1 + 1e-9)


@pytest.mark.parametrize("name", GPUS)
def test_small_short_and_ragged_kernels_are_less_efficient(name):
    device = GPUS[name]

    def rate(*sizes):
        return Product(*sizes).flops / product_seconds(device, Product(*sizes))

    assert rate(8192, 8192, 8192) > rate(32768, 16384, 1024) > rate(32768, 16384, 256)
    assert rate(1024, 8192, 8192) > rate(1025, 8192, 8192)
    assert rate(8192, 8192, 8192) > rate(1024, 1024, 8192)
    assert rate(8192, 1024, 2048) > rate(128, 1024, 2048, 64)
    usual = attention_seconds(device, 64, 8192)
    assert attention_seconds(device, 1, 8192) > usual / 64
    assert attention_seconds(device, 64 * 64, 1024) > usual
    assert attention_seconds(device, 128, 8192, size=64) > usual
    assert attention_seconds(device, 64, 8192, kernel=AttentionKernel.FLASH_2) >= usual


def test_blackwell_ultra_gains_most_on_narrow_heads_whose_exponentials_dominate():
    gains = [
        attention_seconds(GPUS["b200"], 64, 16384, size) / attention_seconds(GPUS["b300"], 64, 16384, size)
        for size in (64, 128, 256)
    ]
    assert gains[0] > gains[1] > gains[2]


def test_a_narrow_type_helps_only_a_device_that_has_it():
    def times(name):
        return [
            product_seconds(GPUS[name], Product(8192, 8192, 8192), each) for each in ("", "float8", "float4")
        ]

    half, eight, four = times("b200")
    assert half / 4 <= four < eight < half
    assert len(set(times("a100-80gb"))) == 1


def test_the_power_limit_slows_only_the_kernels_that_would_exceed_it():
    shares = {"matmul": 0.8, "attention": 0.3, "tuned_attention": 2.5, "float8": 0.5, "sustained": 0.75}
    device = device_of({"preset": "h100", "efficiency": shares})
    assert [*map(device.product_share, ("bfloat16", "float8"))] == pytest.approx([0.6, 0.4])
    assert [*map(device.attention_share, AttentionKernel)] == pytest.approx([0.3, 0.6, 0.6, 0.3, 0.35])


@pytest.mark.parametrize("fields", [BY_NUMBERS, "cpu", {"preset": "h100", "efficiency": 0.5}])
def test_without_constants_for_tiles_only_flops_and_bytes_count(fields):
    device = device_of(fields)
    for shape in (*random_products(10), Scores(300, 50, 100, 64)):
        kind = "matmul" if isinstance(shape, Product) else "attention"
        work = {"flops": shape.flops, "moved_bytes": 1e3, "dtype": "bfloat16", "kind": kind}
        assert kernel_seconds(device, shape=shape, **work) == pytest.approx(kernel_seconds(device, **work))


def test_blends_bracket_kernels_of_any_shape():
    shapes = list(random_products(4))
    for pair in combinations([GPUS[name] for name in ("a100-80gb", "h100", "gb300", "l40s", "mi300x")], 2):
        least, *own, most = (
            np.array(
                [product_seconds(device, shape) for shape in shapes]
                + [
                    attention_seconds(device, 8, 4096, size, kernel)
                    for size in (64, 256)
                    for kernel in AttentionKernel
                ]
            )
            for device in (fastest_device(pair), *pair, slowest_device(pair))
        )
        assert (least <= np.min(own, axis=0) * (1 + 1e-9)).all()
        assert (most >= np.max(own, axis=0) * (1 - 1e-9)).all()


def test_calibration_tells_a_slow_device_from_what_small_shapes_lose():
    usual = GPUS["h100"]
    slow = replace(usual, efficiency=usual.efficiency._replace(matmul=0.6, attention=0.15, sustained=1))
    timings = []
    for size in (1024, 2048, 4096):
        for kind, shape in (
            ("matmul", Product(size, size, size)),
            ("attention", Scores(64 * size, size / 2, size, 128)),
        ):
            seconds = kernel_seconds(
                slow, flops=shape.flops, moved_bytes=1e6, dtype="bfloat16", kind=kind, shape=shape
            )
            timings.append(KernelTiming(kind, "bfloat16", shape.flops, 1e6, seconds, shape))
    found, _ = fit_device(usual, Measurements(Machine("h100", 1, 1), tuple(timings), ()), has_datasheet=True)
    assert found.efficiency[:2] == pytest.approx((0.6, 0.15), rel=0.02)
    tuned = found.efficiency.attention * found.efficiency.tuned_attention
    assert tuned / 0.6 == pytest.approx(usual.efficiency.attention / usual.efficiency.matmul, rel=0.02)


@pytest.mark.parametrize(
    "shares", [{"matmul_startup": -1}, {"attention_tail": 5}, {"head_64": 0}, {"eager": math.nan}]
)
def test_an_impossible_constant_is_refused_by_name(shares):
    with pytest.raises(shardplan.InputError, match=f"'{next(iter(shares))}'"):
        device_of({"preset": "h100", "efficiency": shares})


def test_a_mamba_scan_gains_nothing_from_bandwidth_that_its_multiprocessors_cannot_use():
    values, keys = (1, 8192, 64, 64), (1, 8192, 8, 128)
    call = Call((values, values[:3], (64,), keys, keys), ("bfloat16",) * 5, values, "bfloat16", {})

    def seconds(**changes):
        return Kernels(replace(GPUS["b200"], **changes), OWN)._scan(SCANS[SSD_SCAN], call)[0].seconds

    assert seconds(multiprocessors=74) > seconds() == seconds(memory_bytes_per_second=2e13)
