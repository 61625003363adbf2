"""What the user called the model, to a Graph. torch is imported only if something must be traced."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardplan.errors import InputError, suggestion
from shardplan.frontend.cache import cached_graph
from shardplan.frontend.huggingface.configs import (
    PIPELINES_CONFIG,
    clean_config,
    folder_name,
    hub_config,
    is_diffusers,
    model_presets,
    name_in,
    preset_config,
)
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.graph import Graph
from shardplan.inputs.documents import read_json
from shardplan.inputs.hub_ids import HubId
from shardplan.sharding.sample import USUAL_SAMPLE, Sample

FILE_AND_FUNCTION = re.compile(r"(.+\.py):(\w+)")
_OTHER_FORMS = (
    "a Hugging Face id such as owner/name, a folder, a config.json, a saved graph or file.py:function"
)


@dataclass(frozen=True)
class Config:
    """A Hugging Face model that has yet to be captured."""

    name: str
    settings: Mapping[str, Any]

    def graph(self, seq: int | None, sample: Sample = USUAL_SAMPLE) -> Graph:
        """Returns the model's graph. One capture serves every length for which its trace holds."""
        if is_diffusers(self.settings):  # whose `seq` is the text's length
            return self._captured(seq, sample)
        graph = self._captured(None, sample)
        if seq is None or ("seq" in graph.symbols and not graph.broken_guard({**graph.symbols, "seq": seq})):
            return graph
        return self._captured(seq, sample)

    @seldom_collected()
    def _captured(self, seq: int | None, sample: Sample) -> Graph:
        def capture() -> Graph:
            if is_diffusers(self.settings):
                from shardplan.frontend.diffusion.denoiser_capture import capture_denoiser

                return capture_denoiser(self.settings, self.name, seq, sample)
            from shardplan.frontend.config_capture import capture_config

            return capture_config(self.settings, self.name, seq, sample)

        request = {"name": self.name, "config": self.settings, "seq": seq, "sample": sample.given()}
        return cached_graph(request, capture)


Model = Graph | Config | str | Path | Mapping[str, Any]


def find_model(model: Model) -> Graph | Config:
    if isinstance(model, Graph | Config):
        return model
    if isinstance(model, Mapping):
        return from_document(model, None)
    if not isinstance(model, str | Path):
        raise InputError(
            f"The model must be a Graph, a name or a config, not {type(model).__name__}. "
            "Capture a torch module first: shardplan.capture(model, example_inputs)."
        )
    text = str(model).strip()
    if isinstance(model, str) and preset_config(text):
        return preset(text)
    if match := FILE_AND_FUNCTION.fullmatch(text):
        from shardplan.frontend.user_code import capture_function

        return capture_function(Path(os.path.expanduser(match[1])), match[2])
    if text.endswith(".py"):
        raise InputError(f"Name the function that returns (model, example_inputs): {text}:build.")
    return _from_place(text)


def preset(name: str, otherwise: str = _OTHER_FORMS) -> Config:
    if found := preset_config(name):
        return Config(*found)
    raise InputError(
        f"There is no model '{name[:200]}'.{suggestion(name[:200], model_presets())} "
        f"Give a preset ({', '.join(model_presets())}), {otherwise}."
    )


def from_config(document: Any, name: str | None = None) -> Config:
    settings = clean_config(document)
    return Config(name or name_in(settings) or settings.get("model_type", "model"), settings)


def _from_place(text: str) -> Graph | Config:
    path = Path(os.path.expanduser(text))
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, ValueError):
        is_folder = exists = False
    if is_folder and text:
        is_pipeline = not (path / "config.json").exists() and (path / PIPELINES_CONFIG).exists()
        path = path / (PIPELINES_CONFIG if is_pipeline else "config.json")
    elif not exists and not text.lower().endswith(".json"):
        hub_id = HubId.parse(text)
        # A bare word is a misspelt preset, and a path in a folder that exists is a missing file.
        if hub_id and (hub_id.revision or not Path(text).parent.is_dir()):
            return from_config(hub_config(hub_id), text)
        return preset(text)
    name = folder_name(Path(os.path.abspath(path)).parent) if path.name == "config.json" else path.stem
    return from_document(read_json(path, "model"), name)


def from_document(document: Any, name: str | None) -> Graph | Config:
    keys = set(document) if isinstance(document, Mapping) else set()
    if {"stages", "graph"} <= keys:
        raise InputError("This is a saved plan. Give the model, or a graph from `shardplan capture`.")
    if "model_type" not in keys and {"nodes", "format", "loss"} & keys:
        return Graph.from_dict(document)
    return from_config(document, name)
