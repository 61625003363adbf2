"""Published measurements, and the request to shardplan that each training run amounts to."""

import csv
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from benchmarks.predictions.configs import config_of
from shardplan.cluster import Cluster
from shardplan.cluster.presets import Preset, all_presets, find_preset
from shardplan.frontend.models import from_config
from shardplan.graph.graph import Graph

FOLDER = Path(__file__).parents[3] / "shared" / "measurements"
TABLES = {"older": "training_runs", "large": "training_runs_large", "sweep": "training_runs_ultrascale"}
GIB = 2**30
SLOW_H100 = "h100-96gb-hbm2e-500w"
SLOW_H100_PEAK = 0.92
"""torchtitan says only that it lies between the SXM's peak and the NVL's, which is 0.84 of that."""
DESIGN_MODELS = frozenset(
    {"gpt-2048", "gpt-3072", "gpt-4096", "gpt-8192", "mpt-768", "mpt-1536", "mpt-4096", "mpt-8192"}
    | {"llama-4096", "llama-8192", "nanotron-1b", "deepseek-v3", "qwen3-30b-a3b", "nemotron-3-nano"}
)
"""The half on which the formulas were chosen, before the other half was scored."""
_LAUNCHERS = {"composer": "torch", "torchtitan": "torchtitan", "automodel": "torchtitan"}
_BOARDS = {"a100-sxm": "a100-80gb", "v100-sxm": "v100", "l40s-48gb-pcie": "l40s", SLOW_H100: "h100"}
_TUNED = ("nemo", "megatron-bridge", "bridge-cards", "dgxc", "megatron-lm", "automodel")


def table(folder: Path, name: str) -> list[dict[str, str]]:
    with (folder / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def preset_name(gpu: str) -> str:
    return _BOARDS.get(gpu) or find_preset(gpu).device.name


def with_network(cluster: Cluster, gigabits_per_node: float) -> Cluster:
    network, node = cluster.levels
    return replace(
        cluster, levels=(replace(network, bytes_per_second=gigabits_per_node * 1e9 / 8 / node.size), node)
    )


def with_probe(cluster: Cluster, bus_bytes_per_second: float) -> Cluster:
    """Two nodes keep the rated speed, and it falls from there to what an all-reduce over all nodes reached."""
    network, node = cluster.levels
    slower = max(network.achieved_bytes_per_second("all_reduce") * node.size / bus_bytes_per_second, 1)
    if network.size == 2:
        network = replace(network, bytes_per_second=network.bytes_per_second / slower)
    else:
        network = replace(network, crowding=round(math.log(slower, network.size / 2), 2))
    return replace(cluster, levels=(network, node))


@dataclass(frozen=True, eq=False)
class Run:
    table: str
    row: Mapping[str, str]

    def count(self, column: str) -> int:
        return int(self.row.get(column) or 1)

    def note(self, key: str) -> str | None:
        stated = re.search(rf"\b{key}=([^;]*)", self.row["notes"])
        return stated and stated[1]

    @property
    def source(self) -> str:
        return "vtrain" if self.row["source"].startswith("vtrain") else self.row["source"]

    @property
    def seconds(self) -> float:
        return float(self.row["step_seconds"])

    @property
    def ran(self) -> bool:
        return self.row["status"] == "ok"

    @property
    def model(self) -> str:
        """Models that differ only in depth, or in their vocabulary or key heads, count as one."""
        row = self.row
        if self.table == "sweep":
            return "-".join(row["model"].split("-")[:2])
        if self.is_mixture:
            return re.sub(r"-l\d+$", "", row["model"]).replace("3.5-lightning", "3-nano")
        return f"{row['family']}-{row['hidden']}"

    @property
    def is_mixture(self) -> bool:
        return bool(self.row.get("experts")) or not self.row["hidden"]

    @property
    def is_tuned(self) -> bool:
        """NVIDIA's runs, but for those of its tests."""
        return self.source in _TUNED

    @property
    def may_have_cuda_graphs(self) -> bool:
        """Megatron Bridge's recipes say so. Its rows with no recipe may have had them, and older software had none."""
        if self.row.get("recipe") or self.note("cuda_graph_impl"):
            return self.note("cuda_graph_impl") not in (None, "none")
        return self.table == "large" and self.source in ("megatron-bridge", "bridge-cards")

    @property
    def is_pipelined(self) -> bool:
        return self.count("pp") > 1

    @property
    def interleave(self) -> int:
        """torchtitan's tables name only the schedule, whose default was two chunks a stage."""
        stated = self.row.get("vp") or self.note("virtual_stages")
        return int(stated) if stated else 2 if "interleaved" in self.row["notes"] else 1

    @property
    def micro_batch(self) -> int:
        """torchtitan's tables give none for a pipeline. Its default was one pass for each stage."""
        return int(
            self.row["micro_batch"] or self.count("global_batch") / self.count("dp") / self.count("pp")
        )

    @property
    def launcher(self) -> str:
        return _LAUNCHERS.get(self.row["framework"].partition("-")[0], "megatron")

    @property
    def recipe(self) -> dict[str, int]:
        """Where NVIDIA's tables are silent, Megatron's usual settings: ZeRO-1, and whole experts on each rank."""
        row, tp = self.row, self.count("tp")
        zero = self.count("zero_stage")
        if self.is_pipelined and self.launcher == "torchtitan":
            zero = 1  # torch's schedules keep FSDP's whole weights and gradients until the last pass
        recipe = {"shard": self.count("dp"), "zero": zero} if zero else {"replicate": self.count("dp")}
        is_split = tp > 1 and (row["sequence_parallel"] != "false" or self.is_mixture)
        recipe |= {"tp": tp, "sp": int(is_split), "pp": self.count("pp")}
        recipe["ulysses" if "all-to-all" in row["notes"] else "cp"] = self.count("cp")
        if (ep := int(self.note("recipe has ep") or self.count("ep"))) > 1:
            recipe |= {"ep": ep, "etp": self.count("etp")}
        return recipe

    @property
    def bf16_state(self) -> str | None:
        """NVIDIA's recipes reduce gradients in 16 bits, as vTrain's simulator has its runs do."""
        return (
            "gradients"
            if self.launcher == "megatron" and (self.is_tuned or self.source == "vtrain")
            else None
        )

    @property
    def lora(self) -> str | None:
        """NeMo's and Megatron Bridge's performance recipes adapt `linear_qkv` alone."""
        targets = "q_proj+k_proj+v_proj" if self.launcher == "megatron" else "all-linear"
        return (
            f"r={self.note('lora_rank') or 32},targets={targets}" if self.row.get("task") == "lora" else None
        )

    @cached_property
    def options(self) -> dict:
        """Where a source says nothing of overlap, only NVIDIA's tuned runs are taken to have it."""
        row, notes = self.row, self.row["notes"]
        without_headroom = self.cluster().device.memory_bytes
        return {
            "recipe": self.recipe,
            "interleave": self.interleave if self.is_pipelined else None,
            "batch": self.count("global_batch"),
            "seq": self.count("seq"),
            "micro_batch": self.micro_batch,
            "recompute": row["recompute"] or "auto",
            "memory_limit": None if row["recompute"] else without_headroom,
            "precision": row["precision"] if re.search("fp[48]", row["precision"]) else "bf16-mixed",
            "attention": "unfused" if row["attention"] not in ("flash", "") else "fused",
            "compile": row["compiled"] != "false" and self.launcher == "torchtitan",
            "fused_loss": True if self.source in ("llm-foundry", "automodel") else None,
            "overlap": "auto" if self.is_tuned or "async tp" in notes else "none",
            "cuda_graphs": "auto" if self.may_have_cuda_graphs else "none",
            "launcher": self.launcher,
            "mtp": False if re.search("(w/o|no) MTP", notes) else None,
            "lora": self.lora,
            "dispatcher": row.get("dispatcher") or None,
            "bf16_state": self.bf16_state,
            "offload": row.get("offload") or None,
            "imbalance": 1 if row.get("routing") not in (None, "", "natural") else None,
        }

    @cached_property
    def request(self) -> str:
        """Equal for runs that get the same prediction."""
        machine = [
            self.row.get(key) for key in ("gpu", "gpus", "inter_node_gbps_per_node", "probe_all_reduce_gb_s")
        ]
        return json.dumps([self.config, self.options, self.source, machine])

    @property
    def config(self) -> dict:
        return config_of(self.row)

    @property
    def graph(self) -> Graph:
        return _graph(json.dumps(self.config), self.count("seq"))

    def cluster(self, presets: Mapping[str, Preset] | None = None) -> Cluster:
        row, gpus, full = self.row, self.count("gpus"), self.count("gpus_per_node")
        presets, name = presets or all_presets(), preset_name(row["gpu"])
        preset = presets.get(f"{self.source} {name}", presets[name])
        cluster = Cluster.of_preset(preset, (gpus,) if gpus <= full else (gpus // full, full))
        if gpus > full and row["inter_node_gbps_per_node"]:
            cluster = with_network(cluster, float(row["inter_node_gbps_per_node"]))
        if gpus > full and row.get("probe_all_reduce_gb_s"):
            cluster = with_probe(cluster, float(row["probe_all_reduce_gb_s"]) * 1e9)
        if row["gpu"] != SLOW_H100:
            return cluster
        flops = tuple(peak * SLOW_H100_PEAK for peak in preset.device.flops)
        device = replace(preset.device, memory_bytes=95 * GIB, memory_bytes_per_second=2.4e12, flops=flops)
        return replace(cluster, device=device)


@cache
def _graph(config: str, seq: int) -> Graph:
    return from_config(json.loads(config)).graph(seq)


def _is_trusted(row: Mapping[str, str]) -> bool:
    """A run needs a step time. Of the sweep, only those count that MORE.md says to trust."""
    if row["source"] != "ultrascale":
        return bool(row["step_seconds"])
    return (
        row["clean"] == "true" if row["status"] == "ok" else row["pp"] == "1" or row["after_pp_fix"] == "true"
    )


def runs(folder: Path) -> list[Run]:
    return [
        Run(name, row) for name, file in TABLES.items() for row in table(folder, file) if _is_trusted(row)
    ]
