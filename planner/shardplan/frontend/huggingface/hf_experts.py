"""Makes transformers trace each block of experts as one operator."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.huggingface import (
    apply_gate,
    apply_post_expert_norm,
    collected_outputs,
    is_collecting_hook,
    using_experts,
)
from shardplan.errors import InputError
from shardplan.frontend.ops.expert_tracing import (
    BOTH,
    INPUT,
    NUMBERS,
    WEIGHT,
    Formula,
    NoBodyError,
    trace_rows,
)
from shardplan.frontend.ops.experts import Projection, routed_experts
from shardplan.frontend.refusal import NoGraphError

NAME = "shardplan"
_FLAGS = ("config", "has_gate", "has_bias", "is_transposed")
_PATH = "_shardplan_path"


def expert_blocks(model: torch.nn.Module) -> dict[str, Any]:
    """The modules that run through transformers' table of experts functions, by path."""
    return {path: part for path, part in model.named_modules() if all(flag in vars(part) for flag in _FLAGS)}


def _expert_classes(model: torch.nn.Module) -> list[str]:
    classes = {type(part) for part in model.modules() if type(part).__module__.startswith("transformers.")}
    return sorted(kind.__name__ for kind in classes if kind.__name__.endswith("Experts"))


def is_mixture(model: torch.nn.Module) -> bool:
    return bool(expert_blocks(model) or _expert_classes(model))


def check_routing(model: torch.nn.Module) -> None:
    """transformers builds a model whose router asks for more experts than there are, and fails only in it."""
    for block in expert_blocks(model).values():
        count, config = block.down_proj.shape[0], block.config
        chosen = getattr(config, "num_experts_per_tok", None)
        groups, kept = getattr(config, "n_group", None), getattr(config, "topk_group", None)
        if isinstance(chosen, int) and not 1 <= chosen <= count:
            fault = f"num_experts_per_tok must be from 1 to its {count} experts, not {chosen}"
        elif not isinstance(groups, int) or not isinstance(kept, int):
            continue
        elif groups < 1 or count % groups:
            fault = f"n_group must divide its {count} experts, which {groups} does not"
        elif not 1 <= kept <= groups:
            fault = f"topk_group must be from 1 to its n_group of {groups}, not {kept}"
        else:
            continue
        raise InputError(f"The config's {fault}.")


def unmarked_experts(model: torch.nn.Module) -> list[str]:
    """Warnings for transformers' blocks of experts that bypass its table, for a graph that has none as an operator."""
    return [
        f"{kind} does not use transformers' experts interface, so it is planned as its code computes it, "
        "with no expert parallelism."
        for kind in _expert_classes(model)
        if not expert_blocks(model)
    ]


def router_scores() -> list[Tensor] | None:
    """The list in which transformers' hooks now collect the routers' scores, if they collect nothing else."""
    collected = collected_outputs()
    return collected["router_logits"] if list(collected) == ["router_logits"] else None


def only_collects_scores(hook: Callable[..., Any]) -> bool:
    return is_collecting_hook(hook) and router_scores() is not None


@contextmanager
def whole_experts(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        blocks = expert_blocks(model)
        if blocks:
            from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

            ALL_EXPERTS_FUNCTIONS.register(NAME, _traced_experts)
        for path, block in blocks.items():
            setattr(block, _PATH, path)
            stack.callback(delattr, block, _PATH)
        for config in {id(block.config): block.config for block in blocks.values()}.values():
            stack.enter_context(using_experts(config, NAME))
        yield


def _traced_experts(block: Any, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return _experts(block, *args, **kwargs)
    except NoBodyError as error:
        raise NoGraphError(getattr(block, _PATH), f"each of its experts {error}") from error


def experts_or_stock(stock: Callable[..., Tensor], block: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The block's call as one operator or, if no body can hold its experts, by transformers' `stock` function."""
    with suppress(NoBodyError):
        return _experts(block, *args, **kwargs)
    return stock(block, *args, **kwargs)


def _experts(block: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the tokens, their experts and their weights, whatever a class calls them."""
    x, chosen, weights = inspect.signature(block.forward).bind(*args, **kwargs).arguments.values()
    fused = "gate_up_proj" if block.has_gate else "up_proj"
    up, down = (_projection(block, name) for name in (fused, "down_proj"))
    _, features, width = map(int, down.matrices.shape)
    if block.has_gate:
        inner = trace_rows(partial(apply_gate, block), {BOTH: 2 * width}, width, x.dtype, block)
    else:
        inner = trace_rows(block.act_fn, {"up": width}, width, x.dtype, block)
    after = None
    if getattr(block, "has_post_expert_norm", False):
        given = {"down": features, NUMBERS: 1}
        after = trace_rows(partial(apply_post_expert_norm, block), given, features, x.dtype, block)
    _check_all_weights_are_read(block, [fused, "down_proj"], [inner, after])
    layers, read = {"up": up, "down": down}, set(inner.leaves(INPUT))
    if block.has_gate and BOTH not in read:
        halves = (part.chunk(2, 1) if part is not None else (None, None) for part in up)
        layers["gate"], layers["up"] = map(Projection, *halves)
    elif len(read) > 1:
        raise NoBodyError("takes its gate and its up both as halves and as alternating")
    return routed_experts(x, chosen, weights, layers, inner, after)


def _projection(block: Any, name: str) -> Projection:
    matrices = getattr(block, name)
    biases = getattr(block, f"{name}_bias") if block.has_bias else None
    return Projection(matrices.mT if block.is_transposed else matrices, biases)


def _check_all_weights_are_read(block: Any, layers: list[str], formulas: list[Formula | None]) -> None:
    """A class with further parameters must use them in a forward of its own."""
    known = {*layers, *(f"{name}_bias" for name in layers if block.has_bias)}
    read = {id(weight) for formula in formulas if formula for weight in formula.leaves(WEIGHT)}
    for name, weight in block.named_parameters():
        if id(weight) not in read and name.removeprefix("parametrizations.").partition(".")[0] not in known:
            raise NoBodyError(f"has the further parameter {name}")
