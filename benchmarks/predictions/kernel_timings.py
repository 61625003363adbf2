"""Published timings of single kernels, each with what shardplan's pricing predicts for it on a given device."""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.predictions.cheap_operators import work
from benchmarks.predictions.fitting import Constants, Row
from benchmarks.predictions.published import preset_name, table
from shardplan.cluster import Device
from shardplan.costs.kernel_time import KernelKind, KernelRates, Product, Scores, kernel_rates
from shardplan.pricing.operator_kernels import ATTENTION_BACKWARD

TRAINING_ROWS = 512
"""Products with fewer rows are those of inference. A group of experts' rows may be a quarter of this."""
TRAINING_TOKENS = 2048
HOST_BOUND_SECONDS = 3.5e-4
"""Liger-Kernel's timings of a backward never fall far below this, whatever the size."""
POWER_LIMITED_TOKENS = 131_072
"""SimuMax's shorter attention runs a fifth faster than this, so its timing ends before the power limit sets in."""
_DTYPES = {"bf16": ("bfloat16", 2), "fp8": ("float8", 1), "nvfp4": ("float4", 9 / 16)}
"""With the bytes of an element and its share of a scale. fp8_block's rows ran outside CUDA graphs, so are left out."""


class Bench:
    """A device, and the constants of what its benchmark times beside the kernel."""

    def __init__(self, device: Device, constants: Constants) -> None:
        known = {key: value for key, value in constants.items() if key in device.efficiency._fields}
        self.constants = constants
        self.device = replace(
            device, launch_seconds=constants["launch"], efficiency=device.efficiency._replace(**known)
        )
        self.rates: Callable[[str, KernelKind], KernelRates] = cache(partial(kernel_rates, self.device))

    def beside(self, nbytes: float) -> float:
        return self.constants["other_seconds"] + nbytes * self.rates("float32", "memory").seconds_per_byte


class Timing(NamedTuple):
    kind: str
    device: str
    shape: Hashable
    is_large: bool
    """As in training."""
    seconds: float
    predict: Callable[[Bench], float]


def _sizes(row: Row, columns: str) -> list[int]:
    return [int(row[column]) for column in columns.split()]


def _bytes(shape: Product, itemsize: float = 2, result_itemsize: int = 2) -> float:
    m, n, k, groups, _ = shape
    return groups * ((m + n) * k * itemsize + m * n * result_itemsize)


def _product(row: Row) -> Timing:
    """A layer in a narrow type also converts its input."""
    shape, (dtype, itemsize) = Product(*_sizes(row, "m n k")), _DTYPES[row["dtype"]]
    moved = _bytes(shape, itemsize, 4 if "out=fp32" in row["notes"] else 2)

    def predict(bench: Bench) -> float:
        seconds = bench.rates(dtype, "matmul").product_seconds(shape, moved)
        return seconds + (
            bench.beside(bench.constants["cast_bytes"] * shape.m * shape.k) if itemsize < 2 else 0
        )

    is_large = shape.m >= TRAINING_ROWS
    return Timing(dtype, preset_name(row["gpu"]), shape, is_large, float(row["seconds"]), predict)


def _attention(row: Row) -> Timing:
    batch, seq, heads, key_heads, size = sizes = _sizes(row, "batch seq heads kv_heads head_dim")
    scores, moved = (
        Scores(batch * heads * seq, seq / 2, seq, size),
        4 * batch * seq * size * (heads + key_heads),
    )
    kind = "attention_backward" if row["direction"] == "bwd" else "attention"
    given = (scores, 2 * moved, ATTENTION_BACKWARD) if row["direction"] == "bwd" else (scores, moved)
    return Timing(
        kind,
        preset_name(row["gpu"]),
        tuple(sizes),
        seq >= TRAINING_TOKENS,
        float(row["seconds"]),
        lambda bench: bench.rates("bfloat16", kind).attention_seconds(*given),
    )


def _in_burst(predict: Callable[[Bench], float], bench: Bench) -> float:
    return predict(Bench(bench.device, bench.constants | {"sustained": 1}))


def _experts(row: Row) -> Timing:
    """Two grouped products and an activation. The layer also passes over buffers with the rows of all its ranks."""
    tokens, hidden, width, experts, top_k, etp, ep = _sizes(
        row, "tokens hidden expert_ffn experts top_k etp ep"
    )
    rows, width = tokens * top_k, width / etp
    up = Product(rows / experts, 2 * width, hidden, experts / ep)
    products = [(shape, _bytes(shape)) for shape in (up, up._replace(n=hidden, k=width))]

    def predict(bench: Bench) -> float:
        rates, constants = bench.rates("bfloat16", "grouped_matmul"), bench.constants
        buffers = rows * (constants["row_bytes"] * hidden + constants["inner_bytes"] * width)
        return sum(rates.product_seconds(*each) for each in products) + bench.beside(
            buffers + 6 * rows / ep * width
        )

    # Blackwell's kernel halves its speed on wider experts, which training multiplies one by one.
    is_large = 4 * up.m >= TRAINING_ROWS and width <= 4096
    return Timing("grouped", preset_name(row["gpu"]), up, is_large, float(row["seconds"]), predict)


def _cheap(row: Row, op: str, sizes: tuple[int, ...], direction: str, *, fused: bool) -> Timing:
    nbytes, launches = work(op, *sizes, fused=fused)[[word in direction for word in ("fwd", "bwd")]].sum(
        axis=0
    )

    def predict(bench: Bench) -> float:
        moved = nbytes if fused else nbytes / bench.device.efficiency.eager
        return bench.rates("float32", "memory").seconds(0, moved, launches)

    kind = "fused" if fused else "eager"
    return Timing(kind, preset_name(row["gpu"]), (op, *sizes), True, float(row["seconds"]), predict)


def _liger(rows: list[Row]) -> Iterator[Timing]:
    """Its SwiGLU and fused head are nearly all products, and its loss's backward also adds to the last gradient."""
    for row in rows:
        op, fused, direction = row["op"], row["implementation"] == "liger", row["direction"]
        if not row["seconds"] or op in ("swiglu", "fused_linear_cross_entropy"):
            continue
        if direction != "fwd" and (op == "cross_entropy" or float(row["seconds"]) < HOST_BOUND_SECONDS):
            continue
        given = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)\b", row["shape"])}
        if op == "rope":
            tokens, width = given.get("seq_len") or given["T"], given.get("hidden_size") or given["H"]
            sizes = tokens, width, given["num_q_heads"], given["num_kv_heads"]
        elif op == "cross_entropy":
            sizes = given["B"] * given["T"], given["V"]
        else:
            sizes = given["M"], given.get("N") or given["H"]
        yield _cheap(
            row, "half_rms_norm" if fused and op == "rms_norm" else op, sizes, direction, fused=fused
        )


def _vidur(rows: list[Row]) -> Iterator[Timing]:
    """Whole layers' kernels of an older vLLM, which no constant is fitted to."""
    for row in rows:
        tokens, tp, hidden, heads, key_heads, ffn = _sizes(row, "tokens tp hidden heads kv_heads ffn")
        projections = {
            "attn_pre_proj": (hidden // heads * (heads + 2 * key_heads) // tp, hidden),
            "attn_post_proj": (hidden, hidden // tp),
            "mlp_up_proj": (2 * ffn // tp, hidden),
            "mlp_down_proj": (hidden, ffn // tp),
        }
        cheap = {
            "input_layernorm": ("half_rms_norm", (tokens, hidden)),
            "attn_rope": ("rope", (tokens, hidden, heads, key_heads)),
            "mlp_act": ("swiglu", (tokens, ffn)),
            "add": ("add", (tokens, hidden)),
        }
        if row["gpu"].startswith("a40"):  # it has no preset
            continue
        if row["op"] in projections:
            sizes = dict(zip("mnk", (tokens, *projections[row["op"]]), strict=True))
            yield _product({**row, **sizes, "dtype": "bf16", "notes": ""})._replace(kind="vidur products")
        elif tokens == 4096 and tp == 1:
            yield _cheap(row, *cheap[row["op"]], "fwd", fused=True)._replace(kind=f"vidur {row['op']}")


@cache
def timings(folder: Path) -> list[Timing]:
    """Those of aiconfigurator and Liger-Kernel run in short bursts, and SimuMax's as in training."""
    found = [_product(row) for row in table(folder, "kernels_gemm") if row["dtype"] in _DTYPES]
    found += [_attention(row) for row in table(folder, "kernels_attention") if row["kind"] == "attention"]
    found += [
        _experts(row)
        for row in table(folder, "kernels_moe")
        if (row["dtype"], row["routing"]) == ("bf16", "balanced")
        and int(row["tokens"]) * int(row["top_k"]) >= int(row["experts"])  # so that every weight is read
    ]
    for row in table(folder, "kernels"):
        if row["source"] == "simumax":
            timing = _product(row) if row["kind"] == "gemm" else _attention(row)
            if row["kind"] != "gemm" and int(row["seq"]) < POWER_LIMITED_TOKENS:
                timing = timing._replace(predict=partial(_in_burst, timing.predict))
            found.append(timing._replace(kind=f"training {timing.kind}"))
    return [*found, *_liger(table(folder, "kernels_eager_vs_fused"))]


def unfitted_timings(folder: Path) -> list[Timing]:
    return list(_vidur(table(folder, "kernels_layer_ops")))
