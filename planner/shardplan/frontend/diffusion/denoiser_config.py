"""Finds the class that a diffusers config names, and checks the config's keys against its constructor."""

import difflib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from shardplan.errors import InputError, suggestion
from shardplan.frontend.huggingface.config_reading import check_quantization
from shardplan.frontend.silence import quiet

_HOME = "diffusers.models.transformers."
_NOT_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config")
_KINDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "bool": ("true or false", (bool,)),
    "int": ("a whole number", (int,)),
    "float": ("a number", (int, float)),
    "str": ("a string", (str,)),
    "tuple": ("a list", (list,)),
    "list": ("a list", (list,)),
    "dict": ("an object", (dict,)),
    "None": ("null", (type(None),)),
}
"""By the name of a Python type: how JSON calls it, and the types of the values that may stand for it."""


def denoiser_class(name: str) -> Any:
    """Returns one of diffusers' own transformer classes, so that a config cannot name code to import."""
    try:
        with quiet():
            import diffusers
            from diffusers.models import transformers as classes
    except ImportError as error:
        raise InputError(
            f"{name[:100]} is a diffusers model, and diffusers cannot be imported ({error}). "
            "Install it with: pip install 'shardplan[diffusion]'"
        ) from error
    known = {
        key: kind
        for key, kind in vars(classes).items()
        if isinstance(kind, type)
        and issubclass(kind, diffusers.ModelMixin)
        and kind.__module__.startswith(_HOME)
    }
    if name.endswith("Pipeline"):
        raise InputError(f"{name[:100]} is a pipeline. Give its folder, or its transformer/config.json.")
    if name not in known:
        raise InputError(
            f"diffusers {diffusers.__version__} has no transformer '{name[:100]}'.{suggestion(name[:100], known)} "
            "For a U-Net, an autoencoder or a model with its own code, use file.py:function."
        )
    return known[name]


def constructor_arguments(kind: Any, settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the arguments that the config gives, and the warnings. diffusers would ignore a misspelt key."""
    parameters = {
        name.lower(): parameter
        for name, parameter in list(inspect.signature(kind.__init__).parameters.items())[1:]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    given = {
        key.lower(): value for key, value in settings.items() if key[:1] != "_" and key not in _NOT_ARGUMENTS
    }
    left_out = [name for name in parameters if name not in given]
    sizes = [name for name in left_out if type(parameters[name].default) is int]
    arguments, ignored = {}, []
    for key, value in given.items():
        if key in parameters:
            arguments[parameters[key].name] = _checked(parameters[key], value)
        elif difflib.get_close_matches(key, left_out, 1, 0.85) or (sizes and type(value) is int):
            hint = suggestion(key[:100], left_out) or f" The config leaves out {', '.join(sizes)}."
            raise InputError(f"{kind.__name__} has no setting '{key[:100]}'.{hint}")
        else:
            ignored.append(key[:100])
    warnings = check_quantization(settings)
    if ignored:
        warnings.append(f"{kind.__name__} does not read these keys of the config: {', '.join(ignored)}.")
    if sizes:
        defaults = ", ".join(f"{name}={parameters[name].default}" for name in sizes)
        warnings.append(f"The config leaves sizes out, so diffusers' defaults were used: {defaults}.")
    return arguments, warnings


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    """diffusers' annotations and defaults often disagree, so a value may have the type of either."""
    annotation = parameter.annotation
    text = annotation.__name__ if type(annotation) is type else re.sub(r"\[.*?\]+", "", str(annotation))
    names = [name for name in _KINDS if name in re.findall(r"\w+", text)]
    if names:
        names += [name for name, (_, types) in _KINDS.items() if type(parameter.default) is types[-1]]
        names += ["tuple"] * (type(parameter.default) is tuple)
        if type(value) is float and value.is_integer() and "float" not in names:
            value = int(value)
        if not any(type(value) in _KINDS[name][1] for name in names):
            wanted = " or ".join(dict.fromkeys(_KINDS[name][0] for name in names))
            raise InputError(f"The config's '{parameter.name}' must be {wanted}, not {repr(value)[:100]}.")
    is_size = type(parameter.default) is int and parameter.default > 0 and type(value) is int
    if is_size and value < (least := 0 if re.search("layers|blocks|shift", parameter.name) else 1):
        raise InputError(f"The config's '{parameter.name}' must be at least {least}, not {value}.")
    return value
