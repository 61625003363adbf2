"""Fills the scripts under scripts/. A user's text enters a script only as a Python literal."""

import json
import pprint
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from shardplan.graph.analysis.slot_dims import slot_symbols
from shardplan.graph.dtypes import DIFFERENTIABLE
from shardplan.graph.sizes import bind_shape
from shardplan.launchers.job import TrainingJob

_NAMES_CODE = ("implementation", "auto_map", "kernel", "custom_pipelines", "quantization")
SAVES_AT_END = (
    "Unless its inputs are random, train.py saves the weights at the end, under ./output or in --save FOLDER."
)
NO_CHECKPOINTS = f"{SAVES_AT_END} It keeps no checkpoints on the way"


def script_text(name: str) -> str:
    return resources.files(__package__).joinpath("scripts", f"{name}.in").read_text("utf-8")


def filled(script: str, **values: object) -> str:
    return Template(script_text(f"{script}.py")).substitute(values)


def training_script(script: str, job: TrainingJob, settings: Mapping[str, Any], **values: object) -> str:
    """`settings` join those that every training script has in its PLAN."""
    model, options = job.model, job.options
    plan = {
        "model": model.name,
        "parameter_count": model.graph.parameter_count,
        "ranks": job.cluster.devices,
        "batch": job.batch,
        "seq": job.seq,
        "precision": options.precision,
        "attention": "eager" if options.attention == "unfused" else None,
        "freeze": list(options.freeze),
        "lora": model.lora and model.lora.for_peft(),
        **settings,
        "class": model.class_name,
        "causal": model.is_causal,
        "inputs": _inputs(job) if model.config else {},
        "config": {key: v for key, v in model.config.items() if not any(word in key for word in _NAMES_CODE)},
    }
    lines = [
        f"    {key!r}: "
        + pprint.pformat(value, width=96, compact=True, sort_dicts=False).replace("\n", "\n        ")
        for key, value in plan.items()
    ]
    parts = {name: script_text(f"{name}.py") for name in ("shared", "own")}
    return filled(script, plan="{\n" + ",\n".join(lines) + ",\n}", **parts, **values)


def as_json(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"


def _inputs(job: TrainingJob) -> dict[str, tuple[tuple[int, ...], int, int]]:
    """For each input, the shape of one sample and the range of its integers, which is empty for floats."""
    graph, inputs = job.model.graph, {}
    sample = graph.origin.get("sample", {})
    if slot_symbols(graph) or sample.get("images") or sample.get("audio_seconds"):
        return {}  # random tokens would not agree with the images, and the graph's inputs are not the model's
    for node in graph.sources("input"):
        low, high = (0, 0) if node.dtype in DIFFERENTIABLE else node.attrs.get("range", (0, 2))
        low, high = (1, 2) if node.name.endswith("attention_mask") else (low, high)
        inputs[node.name] = (tuple(bind_shape(node.shape, graph.symbols)[1:]), low, high)
    return inputs
