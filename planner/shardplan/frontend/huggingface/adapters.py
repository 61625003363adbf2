"""Models that peft has wrapped. peft is imported only to wrap one; it need not be installed otherwise."""

import re
import sys
from typing import Any, cast

from torch import nn

from shardplan.compat.modules import parameter_table
from shardplan.errors import InputError
from shardplan.frontend.huggingface.configs import config_document
from shardplan.frontend.huggingface.hf_experts import is_mixture
from shardplan.frontend.silence import without_warnings
from shardplan.graph.lora_settings import Lora
from shardplan.graph.passes.forms.stacked_targets import FUSED, RENAMED, rank_of

# The settings that the layers themselves show, or that change nothing in a forward pass.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|dropout)|(target|exclude)_modules|layers_(to_transform|pattern)|modules_to_save|use_rslora"
    r"|fan_in_fan_out|init_lora_weights|inference_mode|task_type|peft_(type|version)|auto_mapping|revision"
    r"|base_model_name_or_path|(runtime|loftq)_config"
)


def is_peft(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def base_model(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def plain_lora(model: Any) -> Lora | str:
    """The model's settings or, if `--lora` cannot say them, what stands in the way."""
    modules = dict(base_model(model).named_modules())
    layers = {}
    if is_peft(model):
        from peft.tuners.tuners_utils import BaseTunerLayer

        layers = {path: module for path, module in modules.items() if isinstance(module, BaseTunerLayer)}
    if not layers or list(model.peft_config) != ["default"]:
        return "it is not a peft model with one adapter, named 'default'"
    config = model.peft_config["default"]
    if type(config).__name__ != "LoraConfig":
        return f"it has a {type(config).__name__}"
    usual, given = type(config)().to_dict(), config.to_dict()
    old_names = _old_names(base_model(model), given)
    for key, value in given.items():
        is_pefts = old_names is not None and key in ("target_parameters", "rank_pattern", "alpha_pattern")
        if not _UNDERSTOOD.fullmatch(key) and value != usual.get(key) and not is_pefts:
            return f"its LoraConfig has {key} = {value}"
    switches = {(each.disable_adapters, each.merged, tuple(each.active_adapters)) for each in layers.values()}
    if switches != {(False, False, ("default",))}:
        return "its adapters are merged or turned off"
    power = 0.5 if config.use_rslora else 0  # a fused adapter's higher rank then raises its scale
    scales = {
        round(layer.scaling["default"] * (config.r / layer.r["default"]) ** power, 12)
        for layer in layers.values()
    }
    if len(scales) > 1:
        return "its adapters differ in scale"
    ranks = {
        layer.r["default"] == rank_of(getattr(layer, "parameter_name", ""), config.r)
        for layer in layers.values()
    }
    if ranks != {True}:
        return "its adapters differ in rank"
    layers = {path: layer for path, layer in layers.items() if not hasattr(layer, "parameter_name")}
    leaves = {path.rpartition(".")[2] for path in layers}
    everywhere = all(path in layers for path in modules if path.rpartition(".")[2] in leaves)
    saved = [name for name in config.modules_to_save or () if any(path.endswith(name) for path in modules)]
    alpha = scales.pop() * config.r
    settings = {"r": config.r, "alpha": alpha, "dropout": config.lora_dropout, "save": saved}
    try:
        return Lora.read(
            settings | {"targets": (leaves if everywhere else set(layers)) | (old_names or set())}
        )
    except InputError as error:
        return str(error).rstrip(".")


def _old_names(model: Any, settings: dict[str, Any]) -> set[str] | None:
    """In a mixture, the targets of which peft has made its `target_parameters`, if that is how they came about."""
    renamed = RENAMED.get(getattr(getattr(model, "config", None), "model_type", ""), {})
    parameters = set(settings.get("target_parameters") or ())
    patterns = {*(settings.get("rank_pattern") or ()), *(settings.get("alpha_pattern") or ())}
    if not parameters <= set(renamed.values()) or not patterns <= {rf".*\.{FUSED}"}:
        return None
    return {old for old, new in renamed.items() if new in parameters}


def _odd_layers(model: nn.Module) -> dict[str, list[str]]:
    """What a mixture's graph does not show of its layers: which have a linear one's class, and which its code."""
    found: dict[str, list[str]] = {"not_linear": [], "own_forward": []}
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            found["own_forward"] += [path] * (type(module).forward is not nn.Linear.forward)
        elif getattr(parameter_table(module).get("weight"), "ndim", 0) == 2:
            found["not_linear"].append(path)
    return found


def peft_origin(model: nn.Module) -> dict[str, Any]:
    """What it takes to wrap a mixture's graph as peft would, or to build a wrapped Hugging Face model again."""
    base = base_model(model)
    if base is model:
        return _odd_layers(model) if is_mixture(model) else {}
    if not hasattr(getattr(base, "config", None), "to_diff_dict"):
        return {}
    if not isinstance(lora := plain_lora(model), Lora):
        return {}
    return {"config": config_document(base), "lora": str(lora), "peft": True}


def wrapped(model: nn.Module, lora: Lora, *, wide_adapters: bool = True) -> nn.Module:
    try:
        import peft
    except ImportError as error:
        raise InputError("Building this model again takes peft. Install it, or use --dry-run.") from error
    config = peft.LoraConfig(**lora.for_peft())
    try:
        with without_warnings():
            return cast(nn.Module, peft.get_peft_model(model, config, autocast_adapter_dtype=wide_adapters))
    except ValueError as error:
        raise InputError(f"peft cannot adapt the model with {lora}: {str(error)[:300]}") from error
