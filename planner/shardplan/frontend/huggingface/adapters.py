"""Models that peft has wrapped. peft is imported only to wrap one; it need not be installed otherwise."""

import re
import sys
from typing import Any, cast

from torch import nn

from shardplan.errors import InputError
from shardplan.frontend.huggingface.configs import config_document
from shardplan.frontend.silence import without_warnings
from shardplan.graph.lora_settings import Lora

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
    usual = type(config)().to_dict()
    for key, value in config.to_dict().items():  # in a mixture of experts, peft makes a set of no parameters
        if not _UNDERSTOOD.fullmatch(key) and value not in (usual.get(key), set()):
            return f"its LoraConfig has {key} = {value}"
    switches = {(each.disable_adapters, each.merged, tuple(each.active_adapters)) for each in layers.values()}
    if switches != {(False, False, ("default",))}:
        return "its adapters are merged or turned off"
    scales = {layer.scaling["default"] for layer in layers.values()}
    if len(scales) > 1:
        return "its adapters differ in scale"
    leaves = {path.rpartition(".")[2] for path in layers}
    everywhere = all(path in layers for path in modules if path.rpartition(".")[2] in leaves)
    saved = [name for name in config.modules_to_save or () if any(path.endswith(name) for path in modules)]
    alpha = scales.pop() * config.r
    settings = {"r": config.r, "alpha": alpha, "dropout": config.lora_dropout, "save": saved}
    try:
        return Lora.read(settings | {"targets": leaves if everywhere else set(layers)})
    except InputError as error:
        return str(error).rstrip(".")


def peft_origin(model: nn.Module) -> dict[str, Any]:
    """What it takes to build a wrapped Hugging Face model again, where its settings can be written down."""
    base = base_model(model)
    if base is model or not hasattr(getattr(base, "config", None), "to_diff_dict"):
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
