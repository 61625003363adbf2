"""Makes transformers trace each block of experts as one operator."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.huggingface import apply_gate, collected_outputs, is_collecting_hook, using_experts
from shardplan.errors import InputError
from shardplan.frontend.ops.experts import ACTIVATIONS, apply_experts
from shardplan.frontend.refusal import NoGraphError

NAME = "shardplan"
_FLAGS = ("config", "has_gate", "has_bias", "is_transposed")
_ACTIVATION = "_shardplan_activation"


def expert_blocks(model: torch.nn.Module) -> dict[str, Any]:
    """The modules that run through transformers' table of experts functions, by path."""
    return {path: part for path, part in model.named_modules() if all(flag in vars(part) for flag in _FLAGS)}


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
    """Warnings for transformers' blocks of experts that bypass its table, such as those that run every token on all."""
    classes = {type(part) for part in model.modules() if type(part).__module__.startswith("transformers.")}
    kinds = {kind.__name__ for kind in classes if kind.__name__.endswith("Experts")}
    return [
        f"{kind} does not use transformers' experts interface, so it is planned as its code computes it, "
        "with no expert parallelism."
        for kind in sorted(kinds if not expert_blocks(model) else ())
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

            ALL_EXPERTS_FUNCTIONS.register(NAME, experts)
        for path, block in blocks.items():
            if (activation := activation_of(block)) is None:
                raise NoGraphError(path, "its experts are not of a form that shardplan has an operator for")
            setattr(block, _ACTIVATION, activation)
            stack.callback(delattr, block, _ACTIVATION)
        for config in {id(block.config): block.config for block in blocks.values()}.values():
            stack.enter_context(using_experts(config, NAME))
        yield


def activation_of(block: Any) -> str | None:
    """Identifies a block's activation by running it, since a class may replace or clamp the configured one.

    None for experts with biases, norms, further parameters or a gate of their own.
    """
    own = {name for name, _ in block.named_parameters()} - {"gate_up_proj", "up_proj", "down_proj"}
    if block.has_bias or own or getattr(block, "has_post_expert_norm", False):
        return None
    return next((name for name, act in ACTIVATIONS.items() if _computes(block, act)), None)


def _computes(block: Any, act: Callable[[Tensor], Tensor]) -> bool:
    gate, up = _probe()
    found = apply_gate(block, torch.cat([gate, up], -1)) if block.has_gate else block.act_fn(gate.clone())
    wanted = act(gate) * up if block.has_gate else act(gate)
    return found.shape == wanted.shape and torch.allclose(found.double(), wanted, rtol=1e-5, atol=1e-6)


@cache
def _probe() -> tuple[Tensor, Tensor]:
    """Values of both signs, from far below to far above any limit that a gate may clamp at."""
    sizes = torch.logspace(-2, 6, 81, dtype=torch.float64, device="cpu")
    gate = torch.cat([-sizes, sizes]).expand(2, -1)
    return gate, torch.stack([gate[0].roll(7), torch.ones_like(gate[0])])


def experts_or_stock(stock: Callable[..., Tensor], block: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The block's call as one operator or, if its experts have no such form, by transformers' `stock` function."""
    with ThreadPoolExecutor(1) as unobserved:
        activation = unobserved.submit(activation_of, block).result()
    if activation is None:
        return stock(block, *args, **kwargs)
    return partial(experts, activation=activation)(block, *args, **kwargs)


def experts(
    block: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, activation: str = ""
) -> Tensor:
    up, down, gate = block.gate_up_proj if block.has_gate else block.up_proj, block.down_proj, None
    if block.has_gate:
        gate, up = up.chunk(2, 2 if block.is_transposed else 1)
    if block.is_transposed:
        up, down, gate = up.mT, down.mT, None if gate is None else gate.mT
    activation = activation or getattr(block, _ACTIVATION)
    return apply_experts(hidden_states, top_k_index, top_k_weights, up, down, gate, activation=activation)
