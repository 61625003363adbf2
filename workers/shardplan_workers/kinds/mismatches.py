"""Where a named plan is not what a request asks for."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardplan.cluster import Cluster, load_cluster
from shardplan.cluster.presets import find_preset
from shardplan.errors import InputError
from shardplan.frontend.huggingface.configs import preset_config
from shardplan.frontend.models import Config, from_config
from shardplan.graph.graph import Graph
from shardplan.inputs.shapes import format_shape
from shardplan.plans.plan import Plan
from shardplan.request import Request
from shardplan.search.candidates.recipes import exact_recipe
from shardplan.sharding.config import HOST_MARGIN
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe, spell
from shardplan_workers.store.payloads import unpack_plan, unpack_request

_SEARCHED = {
    "micro_batch",
    "recompute",
    "launcher",
    "mesh",
    "recipe",
    "stages",
    "interleave",
    "schedule",
    "fused_loss",
    "mtp",
    "offload",
    "pins",
    "memory_limit",
}
"""The options that the search chooses, so that a request which leaves them out accepts any value."""


def between(asked: Request, plan_id: str, packed_plan: bytes, packed_request: bytes | None) -> list[str]:
    """A phrase for each difference. An upgrade may change a preset or a capture, which is no difference."""
    if asked.id == plan_id:
        return []
    plan, earlier = unpack_plan(packed_plan), None
    with contextlib.suppress(InputError):  # an earlier release took what this one refuses
        earlier = unpack_request(packed_request) if packed_request else None
    is_upgraded = earlier is None or earlier.id != plan_id
    found = []
    if not _is_same_model(asked.model, plan, earlier.model if earlier else None, is_upgraded):
        found.append(_phrase("model", plan.workload.model, asked.model.name))
    cluster = load_cluster(plan.cluster, allow_files=False)
    if not _is_same_cluster(asked.cluster, cluster, is_upgraded):
        found.append(_phrase("cluster", cluster.name, asked.cluster.name))
    if not (plan.fits or asked.estimate):
        found.append("it is an estimate that does not fit")
    return [*found, *_options(asked, plan)]


def _is_same_model(
    asked: Graph | Config, plan: Plan, saved: Graph | Config | None, is_upgraded: bool
) -> bool:
    if isinstance(asked, Config):
        is_preset = preset_config(asked.name) == (asked.name, asked.settings)
        if is_upgraded and is_preset and asked.name == plan.workload.model:
            return True
        if isinstance(saved, Config):
            return from_config(saved.settings).settings == from_config(asked.settings).settings
    elif isinstance(saved, Graph):
        return _outline(asked) == _outline(saved) if is_upgraded else asked.to_dict() == saved.to_dict()
    return saved is None and asked.name == plan.workload.model


def _outline(graph: Graph) -> object:
    """What every release's capture of one model agrees on."""
    tensors = [*graph.sources("input"), *graph.sources("parameter")]
    return graph.name, graph.symbols, {node.name: (node.shape, node.dtype, node.attrs) for node in tensors}


def _is_same_cluster(asked: Cluster, saved: Cluster, is_upgraded: bool) -> bool:
    if not is_upgraded:
        return asked.to_dict() == saved.to_dict()
    if asked.pools or saved.pools:
        pairs = zip(asked.pools, saved.pools, strict=True)
        networks = [each.network and each.network.bytes_per_second for each in (asked, saved)]
        is_alike = len(asked.pools) == len(saved.pools) and networks[0] == networks[1]
        return is_alike and all(_is_same_cluster(*pair, is_upgraded) for pair in pairs)
    links = [[(level.size, level.bytes_per_second) for level in each.levels] for each in (asked, saved)]
    preset = find_preset(asked.device.name)
    own, usual = asked.device.to_dict(), preset.device.to_dict() if preset else {}
    stated = [key for key in ("memory", "memory_bandwidth", "compute") if own[key] != usual.get(key)]
    devices = [[each.device.to_dict()[key] for key in ("name", *stated)] for each in (asked, saved)]
    return links[0] == links[1] and devices[0] == devices[1]


def _options(asked: Request, plan: Plan) -> Iterator[str]:
    """An option agrees if the plan's request gave the same, or if the plan turned out so."""
    defaults = Options.read({}).model_dump(mode="json")
    given, saved = asked.options.model_dump(mode="json"), defaults | plan.options
    if tokens := asked.options.batch_tokens:
        given["batch"] = tokens / (plan.workload.seq or 1)
    for options in (given, saved):
        options["freeze"] = sorted(set(options["freeze"]))
    chosen = {
        "batch": plan.workload.batch,
        "seq": plan.workload.seq,
        "micro_batch": plan.micro_batch,
        "recompute": plan.recompute,
        "mesh": plan.mesh.shape,
        "stages": len(plan.stages),
        "interleave": plan.interleave,
        "schedule": plan.schedule,
        "fused_loss": "fused-loss" in plan.requires,
        "mtp": "multi-token-prediction" in plan.requires,
        "offload": "activations" if plan.memory.host_bytes else "none",
        "recipe": plan.recipe or saved["recipe"],
        **plan.workload.sample,
    }
    for name, value in given.items():
        if name in ("time_limit", "batch_tokens") or (name in _SEARCHED and value == defaults[name]):
            continue
        if name == "recipe" and plan.recipe:
            degrees = Recipe(**plan.recipe)
            if asked.estimate:  # the keys that it leaves out are 1
                is_met = exact_recipe(asked.options.degrees, asked.cluster) == degrees
            else:
                is_met = Recipe(**plan.recipe | value) == degrees or value == saved[name]
        elif name == "memory_limit":
            is_met = value == saved[name] or plan.memory.peak_bytes + plan.memory.reserve_bytes <= value
        elif name == "offload":  # any other value only allows it
            is_met = value != "none" or not plan.memory.host_bytes
        elif name == "host_memory":
            room = (1 - HOST_MARGIN) * asked.cluster.host_share_bytes(value)
            is_met = value == saved[name] or plan.memory.host_bytes <= room
        else:
            is_met = value in (saved[name], chosen.get(name, saved[name]))
        if not is_met:
            yield _phrase(name, _shown(name, chosen.get(name, saved[name])), _shown(name, value))


def _shown(name: str, value: Any) -> str:
    if value in (None, [], {}):
        return "left out"
    if isinstance(value, dict):
        return spell(value)
    if isinstance(value, list):
        return format_shape(value) if isinstance(value[0], int) else " ".join(value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _phrase(what: str, saved: str, asked: str) -> str:
    if saved == asked:
        return f"its {what} differs from this one, though both are called {saved[:100]}"
    return f"its {what} is {saved[:100]}, and this one's is {asked[:100]}"
