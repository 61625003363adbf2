"""What the ranks must match: a few steps of the unsharded model in plain PyTorch."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.frontend.export.tracing import required_loss
from shardplan.frontend.huggingface.adapters import base_model, is_peft
from shardplan.frontend.noise import FixedNoise
from shardplan.graph.analysis.pooling import pooling
from shardplan.graph.dtypes import FLOATING
from shardplan.graph.graph import Graph, Node
from shardplan.graph.ops.opaque_op import needs_the_model
from shardplan.graph.passes.modes import without_dropout
from shardplan.graph.passes.precision import widened
from shardplan.graph.passes.routers import has_experts
from shardplan.graph.sizes import bind_shape
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import has_batch
from shardplan.runtime.module.agreement import with_models_scale
from shardplan.runtime.module.unplanned_calls import mixes_in_passes
from shardplan.runtime.ops.randomness import is_random
from shardplan.validation.real_models import CONFIG, Filling, built
from shardplan.validation.stand_ins import (
    GraphModule,
    expert_matrices,
    random_inputs,
    random_tensor,
)
from shardplan.validation.tf32 import exact_on_the_cpu
from shardplan.validation.ties import Recording

Loss = Callable[[Mapping[str, Tensor]], Tensor]
_LIVE = "The ranks ran the model's own Python, with random draws fixed on both sides. Collectives were not counted."
_ONLY_THE_GRAPH = (
    "This proves the sharding, but not that the graph is your model. "
    "To compare with that, give --model file.py:function."
)


def make_optimizer(model: torch.nn.Module, name: str) -> torch.optim.Optimizer:
    """A large epsilon, or Adam would blow the rounding of gradients that should be zero up to a full step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained = trained or [
        torch.nn.Parameter(torch.zeros(1))
    ]  # torch refuses an optimizer of nothing, which inference has
    return (
        torch.optim.SGD(trained, lr=1e-3) if name == "sgd" else torch.optim.AdamW(trained, lr=1e-3, eps=1e-3)
    )


def make_case(plan: Plan, steps: int, users_model: str | None) -> tuple[dict[str, Any], str, list[str]]:
    """The plans, weights, inputs and expected results for the ranks; what the oracle was; and notes."""
    planned = Graph.from_dict(plan.graph)
    source, real = _real_model(planned, users_model)
    if real is None and needs_the_model(planned):
        raise InputError(
            f"Parts of {planned.name} are opaque, so its graph cannot stand for it. "
            "Give it with --model file.py:function."
        )
    planned = with_models_scale(planned, real[0]) if real else planned
    has_python = needs_the_model(planned) or "opaque" in planned.origin or any(map(_is_noise, planned.nodes))
    is_live = real is not None and has_python
    graph, notes = (planned, [_LIVE]) if is_live else _deterministic(planned)
    notes += [_ONLY_THE_GRAPH] * (real is None)
    exact = widened(graph)
    reading = Reading(plan, exact)
    in_passes = (
        mixes_in_passes(reading) if is_live else plan.passes > 1 and bool(pooling(reading.analysis).obstacle)
    )
    notes += ["The model mixes samples, so it was compared pass by pass."] * in_passes
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        batched = {node.name: has_batch(reading, node.name) for node in exact.sources("input")}
        fixed = "batch" not in exact.symbols
        sizes = dict(exact.symbols) if fixed else {**exact.symbols, "batch": plan.workload.batch}
        inputs = random_inputs(exact, sizes, batched, plan.passes if fixed else 1)
        model, loss, oracle = _oracle(exact, inputs, real, source, is_live=is_live)
    if plan.inference:
        model.eval()
    weights = {
        name: tensor.detach().clone() for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    passes = (
        _passes(inputs, batched, plan.workload.batch, reading.analysis.example_batch)
        if in_passes
        else [(inputs, 1.0)]
    )
    one_pass = fixed and not in_passes and plan.passes > 1
    if one_pass:
        inputs = _passes(inputs, batched, plan.workload.batch, reading.analysis.example_batch)[0][0]
        # Interleaved stages make no plan of one pass.
        passes, plan = [(inputs, 1.0)], plan if plan.pipeline else plan.model_copy(update={"passes": 1})
        notes.append("The graph has a fixed batch, so one pass was checked.")
    expected = _train(
        model, loss, passes, plan.workload.optimizer, steps, routed=has_experts(exact) and not is_live
    )
    notes += ["Each dispatch's bytes are predicted for the routing that took place."] * (
        has_experts(exact) and not is_live
    )
    final = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    variants = [exact] + [graph] * any(
        a.dtype != b.dtype for a, b in zip(exact.nodes, graph.nodes, strict=True)
    )
    plans = [json.dumps(_for_ranks(plan, each, is_exact=each is exact, is_live=is_live)) for each in variants]
    case: dict[str, Any] = {
        "plans": plans,
        "weights": weights,
        "inputs": inputs,
        "steps": expected,
        "final": final,
    }
    case |= {"model": source if is_live else None, "can_locate": not is_live}
    return case | {"passes": 1 if one_pass else None}, oracle, notes


def _real_model(graph: Graph, users_model: str | None) -> tuple[str, tuple[torch.nn.Module, Filling] | None]:
    if users_model is not None:
        return users_model, built(users_model, graph)
    with suppress(InputError):
        if "config" in graph.origin:
            return CONFIG, built(CONFIG, graph)
    return "", None


def _for_ranks(plan: Plan, graph: Graph, *, is_exact: bool, is_live: bool) -> dict[str, Any]:
    workload = plan.workload.model_copy(update={"precision": "fp32"}) if is_exact else plan.workload
    graph = graph if is_live else replace(graph, origin={}, outputs=())
    return plan.model_copy(update={"requires": [], "workload": workload, "graph": graph.to_dict()}).to_dict()


@exact_on_the_cpu()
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
    real: tuple[torch.nn.Module, Filling] | None,
    source: str,
    *,
    is_live: bool,
) -> tuple[torch.nn.Module, Loss, str]:
    if real is not None:
        model, filling = real

        def loss(tensors: Mapping[str, Tensor]) -> Tensor:
            args, kwargs = filling(tensors)
            with FixedNoise() if is_live else _NoDropout():  # type: ignore[no-untyped-call]
                return required_loss(model(*args, **kwargs))

        library = f"transformers' {type(base_model(model)).__name__}" + " with peft's adapters" * is_peft(
            model
        )
        return model, loss, library if source == CONFIG else "your module"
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
    return module, lambda tensors: module(**tensors), "the unsharded graph alone, not the model"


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
