"""Single kernels and collectives: predicted over measured, as logarithms."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.predictions.constants import Constants, fit, robust, tables
from benchmarks.predictions.published import preset_name, with_network
from shardplan.cluster import Cluster, Mesh
from shardplan.cluster.mesh import crossings
from shardplan.cluster.presets import presets_with
from shardplan.costs.algorithms import Tuning, algorithms
from shardplan.costs.kernel_time import kernel_rates
from shardplan.pricing.operator_kernels import ATTENTION_BACKWARD, float8_cast_bytes

Row = Mapping[str, str]
Errors = Callable[[Constants, Sequence[Row]], np.ndarray]
FOLDS = 5

_GIGABITS = {"p4d": 400, "A3 High": 800, "A3 Mega": 1600}
"""A node's network, as its cloud states it, where that is not the preset's."""


def kernel_errors(constants: Constants, rows: Sequence[Row]) -> np.ndarray:
    """aiconfigurator times short bursts. SimuMax's kernels run as in training, under the power limit."""
    devices = {name: preset.device for name, preset in presets_with(tables(constants)).items()}
    bursts = {name: replace(d, efficiency=d.efficiency._replace(sustained=1)) for name, d in devices.items()}
    predicted = []
    for row in rows:
        device = (devices if row["source"] == "simumax" else bursts)[preset_name(row["gpu"])]
        if row["kind"] == "attention":
            batch, seq, heads, kv_heads, size = (
                int(row[c]) for c in ("batch", "seq", "heads", "kv_heads", "head_dim")
            )
            flops, moved = 2 * batch * heads * seq * seq * size, 4 * batch * seq * size * (heads + kv_heads)
            if row["direction"] == "bwd":
                seconds = kernel_rates(device, "bfloat16", "attention_backward", 1).seconds(
                    ATTENTION_BACKWARD * flops, 2 * moved
                )
            else:
                seconds = kernel_rates(device, "bfloat16", "attention", 1).seconds(flops, moved)
        else:
            m, n, k = (int(row[c]) for c in "mnk")
            dtype, itemsize = ("float8", 1) if row["dtype"] == "fp8" else ("bfloat16", 2)
            moved = (m + n) * k * itemsize + m * n * (4 if "out=fp32" in row["notes"] else 2)
            seconds = kernel_rates(device, dtype, "matmul").seconds(2 * m * n * k, moved)
            if dtype == "float8":  # the input is converted first, and the weight is stored so
                cast = float8_cast_bytes(2 * m * k, training=False)
                seconds += kernel_rates(device, dtype, "memory").seconds(0, cast)
        predicted.append(seconds)
    return np.log(np.array(predicted) / [float(row["seconds"]) for row in rows])


def teaches_kernels(row: Row) -> bool:
    """Off Hopper, vLLM's float8 layers were hardly faster than bfloat16 or slower, unlike those of training."""
    return row["dtype"] != "fp8" or row["gpu"].startswith("h")


def teaches_links(row: Row) -> bool:
    """The first generations of EFA and TCPX have latencies of their own, many times those of RDMA."""
    return not row["notes"].startswith(("p4d", "A3 High"))


def kernel_shape(row: Row) -> Hashable:
    return tuple(row[column] for column in ("m", "n", "k", "batch", "seq", "heads"))


def collective_series(row: Row) -> Hashable:
    return tuple(row[column] for column in ("source", "gpu", "ranks", "nodes", "op", "notes"))


def collective_errors(constants: Constants, rows: Sequence[Row]) -> np.ndarray:
    fitted = tables(constants)
    presets, tuning = presets_with(fitted), Tuning(**fitted["nccl"])
    offers, errors = {}, []
    for row in rows:
        if (series := collective_series(row)) not in offers:
            ranks, nodes = int(row["ranks"]), int(row["nodes"])
            cluster = Cluster.of_preset(presets[preset_name(row["gpu"])], (nodes, ranks // nodes))
            for instance, gigabits in _GIGABITS.items():
                cluster = with_network(cluster, gigabits) if row["notes"].startswith(instance) else cluster
            kind = row["op"].replace("send_recv", "permute")
            offers[series] = list(algorithms(kind, crossings(Mesh((ranks,), cluster), (0,)), ranks, tuning))
        seconds = min(start + int(row["bytes"]) * per_byte for start, per_byte in offers[series])
        errors.append(seconds / float(row["seconds"]))
    return np.log(errors)


def fitted_to(start: Constants, errors: Errors, rows: Sequence[Row], prior: Constants) -> Constants:
    """Messages under 1 MiB hardly matter to a step, and those from 64 MiB matter most."""
    weights = np.array([np.interp(np.log2(int(row.get("bytes", 2**26))), (16, 26), (0.2, 1)) for row in rows])
    return fit(start, lambda constants: weights * robust(errors(constants, rows)), prior, pull=0.1)


def held_out(
    start: Constants,
    errors: Errors,
    rows: Sequence[Row],
    prior: Constants,
    group: Callable[[Row], Hashable],
    teaches: Callable[[Row], bool],
) -> np.ndarray:
    """Each row's error under constants that were fitted without any row of its group."""
    groups = list(dict.fromkeys(map(group, rows)))
    fold_of = dict(zip(groups, np.random.default_rng(0).permutation(len(groups)) % FOLDS, strict=True))
    folds, found = np.array([fold_of[group(row)] for row in rows]), np.zeros(len(rows))
    for fold in range(FOLDS):
        rest = [row for row, other in zip(rows, folds, strict=True) if other != fold and teaches(row)]
        found[folds == fold] = errors(fitted_to(start, errors, rest, prior), rows)[folds == fold]
    return found
