"""What the ranks must match: a few steps of the unsharded model in plain PyTorch."""

import copy
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from shardplan.errors import InputError
from shardplan.frontend.adapters import base_model, is_peft, wrapped
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.tracing import loss_index
from shardplan.graph.dtypes import FLOATING
from shardplan.graph.graph import Graph, Node
from shardplan.graph.lora import lora_of
from shardplan.graph.modes import without_dropout
from shardplan.graph.precision import widened
from shardplan.graph.routers import has_experts
from shardplan.graph.sizes import bind_shape
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.runtime.training.agreement import mismatch, with_models_scale
from shardplan.runtime.training.batches import has_batch
from shardplan.runtime.training.randomness import is_random
from shardplan.runtime.validation.stand_ins import (
    GraphModule,
    expert_matrices,
    is_trained,
    random_inputs,
    random_tensor,
)
from shardplan.runtime.validation.ties import Recording
from shardplan.strategies.pooling import pooling

Loss = Callable[[Mapping[str, Tensor]], Tensor]


def make_optimizer(model: torch.nn.Module, name: str) -> torch.optim.Optimizer:
    """A large epsilon, or Adam would blow the rounding of gradients that should be zero up to a full step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained = trained or [
        torch.nn.Parameter(torch.zeros(1))
    ]  # torch refuses an optimizer of nothing, which inference has
    return (
        torch.optim.SGD(trained, lr=1e-3) if name == "sgd" else torch.optim.AdamW(trained, lr=1e-3, eps=1e-3)
    )


def make_case(
    plan: Plan, steps: int, users_model: tuple[torch.nn.Module, Arguments] | None
) -> tuple[dict[str, Any], str, list[str]]:
    """The plans, weights, inputs and expected results for the ranks; what the oracle was; and notes."""
    planned = Graph.from_dict(plan.graph)
    if users_model is not None:
        planned = with_models_scale(planned, users_model[0])
    graph, notes = _deterministic(planned)
    exact = widened(graph)
    reading = Reading(plan, exact)
    in_passes = plan.passes > 1 and pooling(reading.program).obstacle is not None
    notes += ["The model mixes samples, so it was compared pass by pass."] * in_passes
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        batched = {node.name: has_batch(reading, node.name) for node in exact.sources("input")}
        fixed = "batch" not in exact.symbols
        sizes = dict(exact.symbols) if fixed else {**exact.symbols, "batch": plan.workload.batch}
        inputs = random_inputs(exact, sizes, batched, plan.passes if fixed else 1)
        own_noise = any(map(_is_noise, planned.nodes))
        notes += ["The model draws random numbers, so its graph was the reference."] * (
            own_noise and users_model is not None
        )
        model, loss, oracle = _oracle(
            exact, inputs, None if own_noise else users_model, rebuild=not own_noise and not fixed
        )
    if plan.inference:
        model.eval()
    weights = {
        name: tensor.detach().clone() for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    passes = (
        _passes(inputs, batched, plan.workload.batch, reading.program.example_batch)
        if in_passes
        else [(inputs, 1.0)]
    )
    one_pass = fixed and not in_passes and plan.passes > 1
    if one_pass:
        inputs = _passes(inputs, batched, plan.workload.batch, reading.program.example_batch)[0][0]
        # Interleaved stages make no plan of one pass.
        passes, plan = [(inputs, 1.0)], plan if plan.pipeline else plan.model_copy(update={"passes": 1})
        notes.append("The graph has a fixed batch, so one pass was checked.")
    expected = _train(model, loss, passes, plan.workload.optimizer, steps, routed=has_experts(exact))
    notes += ["Each dispatch's bytes are predicted for the routing that took place."] * has_experts(exact)
    final = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    variants = [exact] + [graph] * any(
        a.dtype != b.dtype for a, b in zip(exact.nodes, graph.nodes, strict=True)
    )
    plans = [
        json.dumps(
            plan.to_dict()
            | {"requires": [], "graph": replace(g, origin={"settings": {}}, outputs=()).to_dict()}
        )
        for g in variants
    ]
    case = {"plans": plans, "weights": weights, "inputs": inputs, "steps": expected, "final": final}
    return case | {"passes": 1 if one_pass else None}, oracle, notes


def _train(
    model: torch.nn.Module,
    loss: Loss,
    passes: list[tuple[dict[str, Tensor], float]],
    kind: str,
    steps: int,
    *,
    routed: bool,
) -> list[dict[str, Any]]:
    """Each step's loss, its routers' choices and, for the first two, its gradients."""
    optimizer = make_optimizer(model, kind)
    expected: list[dict[str, Any]] = []
    for _ in range(steps):
        optimizer.zero_grad()
        total, recording = torch.zeros(()), Recording()
        for part, share in passes:
            with recording if routed else nullcontext():
                value = loss({name: tensor.clone() for name, tensor in part.items()}) * share
            if value.requires_grad:
                value.backward()
            total = total + value.detach().reshape(())
        if not total.isfinite():
            raise InputError(
                "The unsharded loss is not finite on made-up weights and inputs. Try your own, with --model."
            )
        gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        expected.append(
            {
                "loss": total,
                "gradients": gradients if len(expected) < 2 else None,
                "choices": recording.choices,
            }
        )
        optimizer.step()
    return expected


def _passes(
    inputs: Mapping[str, Tensor], batched: Mapping[str, bool], batch: int, size: int
) -> list[tuple[dict[str, Tensor], float]]:
    return [
        (
            {
                name: tensor[start : start + size] if batched[name] else tensor
                for name, tensor in inputs.items()
            },
            min(size, batch - start) / batch,
        )
        for start in range(0, batch, size)
    ]


def _deterministic(graph: Graph) -> tuple[Graph, list[str]]:
    """Shards draw other random numbers than the whole does, so nothing may be random."""
    nodes = tuple(_constant(node) if _is_noise(node) else without_dropout(node) for node in graph.nodes)
    notes = ["Dropout and other noise were turned off on both sides."] * (nodes != graph.nodes)
    return replace(graph, nodes=nodes), notes


def _is_noise(node: Node) -> bool:
    return node.op.startswith("aten.") and is_random(without_dropout(node))


def _constant(node: Node) -> Node:
    """A value that the operator could have drawn. Its operands stay, unread, so that the plan still applies."""
    value = 1 if node.kind == "bernoulli" else 0.25 if node.dtype in FLOATING else node.attrs.get("low", 0)
    return replace(node, op="aten.full", attrs={"fill_value": value})


def _oracle(
    graph: Graph,
    inputs: Mapping[str, Tensor],
    users_model: tuple[torch.nn.Module, Arguments] | None,
    *,
    rebuild: bool,
) -> tuple[torch.nn.Module, Loss, str]:
    if users_model is not None:
        model, arguments = copy.deepcopy(users_model[0]), users_model[1]
        if problem := mismatch(model, graph):
            raise InputError(problem)
        return _plain(model, graph), lambda tensors: _call(model, *arguments.filled(tensors)), "your module"
    if rebuild and "config" in graph.origin and (built := _rebuilt(graph)) is not None:
        return (
            _plain(built, graph),
            lambda tensors: _call(built, (), tensors),
            f"transformers' {type(base_model(built)).__name__}" + " with peft's adapters" * is_peft(built),
        )
    stacked = expert_matrices(graph)
    for flags in (True, False):  # a made-up mask may hide everything one way, and nothing the other
        state = [*graph.sources("parameter"), *graph.sources("buffer")]
        tensors = {
            node.name: random_tensor(
                node, bind_shape(node.shape, {}), flags=flags, stacked=node.name in stacked
            )
            for node in state
        }
        probe = {
            node.name: inputs[node.name][tuple(map(slice, bind_shape(node.shape, graph.symbols)))]
            for node in graph.sources("input")
        }
        with torch.no_grad():
            if GraphModule(graph, tensors)(**probe).isfinite().all():
                break
    module = GraphModule(graph, tensors)
    return module, lambda tensors: module(**tensors), "the unsharded graph"


def _rebuilt(graph: Graph) -> torch.nn.Module | None:
    from shardplan.frontend.huggingface import (
        build_model,
    )  # transformers is slow to import, and often not needed

    config = graph.origin["config"]
    try:
        model = build_model(config | {"use_cache": False}, torch.float32)
        if [type(model).__name__] != config.get("architectures"):
            return None
        model.set_attn_implementation("eager")
        if has_experts(graph):
            model.set_experts_implementation("eager")
        if lora := lora_of(graph):
            model = wrapped(model, lora)
    except InputError:
        return None
    if mismatch(model, replace(graph, origin={})):
        return None
    with torch.no_grad():
        for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        for buffer in model.buffers() if has_experts(graph) else ():  # so would a router's bias of zero
            if buffer.is_floating_point() and not buffer.any():
                buffer.uniform_(0, 0.02)
    return model  # type: ignore[no-any-return]


def _plain(model: torch.nn.Module, graph: Graph) -> torch.nn.Module:
    """In the graph's modes and types, with its frozen parameters."""
    evaluating = set(graph.origin.get("evaluating", ()))
    for path, module in model.named_modules():
        module.training = path not in evaluating
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_trained(graph.by_name[name]))
    return (
        model.float()
        if any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters())
        else model
    )


def _call(model: torch.nn.Module, args: Any, kwargs: Any) -> Tensor:
    with _NoDropout():
        result = model(*args, **kwargs)
    outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
    return outputs[loss_index(result, outputs)]


class _NoDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
            return args[0] if args else kwargs["input"]
        place = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}.get(name)
        if place is not None and len(args) > place:
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif place is not None:
            kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)
