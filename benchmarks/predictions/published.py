"""Published measurements, and the request to shardplan that each training run amounts to."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from shardplan.cluster import Cluster
from shardplan.cluster.presets import Preset, find_preset
from shardplan.frontend.models import from_config
from shardplan.graph.graph import Graph

FOLDER = Path(__file__).parents[3] / "shared" / "measurements"
GIB = 2**30
SLOW_H100 = "h100-96gb-hbm2e-500w"
_LAUNCHERS = {"composer": "torch", "torchtitan": "torchtitan"}
_SOURCES = {"vtrain-single": "vtrain", "vtrain-multi": "vtrain", "megatron-bridge": "nemo"}
_BOARDS = {"a100-sxm": "a100-80gb", "v100-sxm": "v100", "l40s-48gb-pcie": "l40s", SLOW_H100: "h100"}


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


@dataclass(frozen=True, eq=False)
class Run:
    row: Mapping[str, str]

    def count(self, column: str) -> int:
        return int(self.row[column])

    @property
    def source(self) -> str:
        return _SOURCES.get(self.row["source"], self.row["source"])

    @property
    def seconds(self) -> float:
        return float(self.row["step_seconds"])

    @property
    def fold(self) -> str:
        """Models that differ only in depth are left out together."""
        return f"{self.row['family']}-{self.row['hidden']}"

    @property
    def is_pipelined(self) -> bool:
        return self.count("pp") > 1

    @property
    def interleave(self) -> int:
        """torchtitan's tables name only the schedule, whose default was two chunks a stage."""
        stated = re.search(r"virtual_stages=(\d+)", self.row["notes"])
        return int(stated[1]) if stated else 2 if "interleaved" in self.row["notes"] else 1

    @property
    def micro_batch(self) -> int:
        """torchtitan's tables give none for a pipeline. Its default was one pass for each stage."""
        return int(
            self.row["micro_batch"] or self.count("global_batch") / self.count("dp") / self.count("pp")
        )

    @property
    def passes(self) -> int:
        return self.count("global_batch") // self.count("dp") // self.micro_batch

    @property
    def overlap(self) -> str:
        """SimuMax states that it had none, and torchtitan where it had. Of the silent, only NVIDIA's runs are tuned."""
        return "auto" if self.source == "nemo" or "async tp" in self.row["notes"] else "none"

    @property
    def is_expressed(self) -> bool:
        """Whether the request says all that the run did, and its source all that the request needs."""
        unsaid = "" in (self.row["recompute"], self.row["compiled"])
        return not unsaid and "async tp" not in self.row["notes"] and "rowwise" not in self.row["notes"]

    @property
    def graph(self) -> Graph:
        return _graph(tuple(self._config().items()))

    def _config(self) -> dict:
        layers, hidden, heads, inner, vocab = map(self.count, ("layers", "hidden", "heads", "ffn", "vocab"))
        if self.row["gated_mlp"] == "true":
            sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocab}
            heads = {"num_attention_heads": heads, "num_key_value_heads": self.count("kv_heads")}
            return {"model_type": "llama", "num_hidden_layers": layers, **sizes, **heads}
        # MPT and NeMo's GPT train without dropout, and Megatron's own default is 0.1.
        dropout = 0.1 if self.source == "vtrain" else 0.0
        return {
            "model_type": "gpt2",
            "n_layer": layers,
            "n_embd": hidden,
            "n_head": heads,
            "n_inner": inner,
            "vocab_size": vocab,
            "n_positions": max(self.count("seq"), 2048) if self.count("seq") <= 8192 else 65536,
            "activation_function": "gelu",
            **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout),
        }

    @cached_property
    def options(self) -> dict:
        """Where NVIDIA's tables are silent, Megatron's usual settings: ZeRO-1 and no recompute."""
        row = self.row
        zero = int(row["zero_stage"] or 1)
        if self.is_pipelined and self.source == "torchtitan":
            zero = 1  # torch's schedules keep FSDP's whole weights and gradients until the last pass
        recipe = {"shard": self.count("dp"), "zero": zero} if zero else {"replicate": self.count("dp")}
        recipe |= {
            "tp": self.count("tp"),
            "sp": int(row["sequence_parallel"] != "false" and row["tp"] != "1"),
        }
        recipe["ulysses" if "all-to-all" in row["notes"] else "cp"] = self.count("cp")
        return {
            "recipe": recipe | {"pp": self.count("pp")},
            "interleave": self.interleave if self.is_pipelined else None,
            "batch": self.count("global_batch"),
            "seq": self.count("seq"),
            "micro_batch": self.micro_batch,
            "recompute": row["recompute"] or "none",
            "precision": "fp8" if row["precision"] == "fp8" else "bf16-mixed",
            "attention": "fused" if row["attention"] == "flash" else "unfused",
            "compile": row["compiled"] != "false" and self.source == "torchtitan",
            "overlap": self.overlap,
            "launcher": _LAUNCHERS.get(row["framework"].partition("-")[0], "megatron"),
        }

    def cluster(self, presets: Mapping[str, Preset], slow_h100_peak: float) -> Cluster:
        preset, gpus, full = (
            presets[preset_name(self.row["gpu"])],
            self.count("gpus"),
            self.count("gpus_per_node"),
        )
        cluster = Cluster.of_preset(preset, (gpus,) if gpus <= full else (gpus // full, full))
        if gpus > full and self.row["inter_node_gbps_per_node"]:
            cluster = with_network(cluster, float(self.row["inter_node_gbps_per_node"]))
        if self.row["gpu"] != SLOW_H100:
            return cluster
        flops = tuple(peak * slow_h100_peak for peak in preset.device.flops)
        device = replace(preset.device, memory_bytes=95 * GIB, memory_bytes_per_second=2.4e12, flops=flops)
        return replace(cluster, device=device)


@cache
def _graph(config: tuple) -> Graph:
    return from_config(dict(config)).graph(None)


def runs(folder: Path) -> list[Run]:
    return [Run(row) for row in table(folder, "training_runs")]
