"""What the ranks must match: a few steps of the unsharded model in plain PyTorch."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from shardplan.errors import InputError
from shardplan.frontend.export.tracing import required_loss
from shardplan.frontend.huggingface.adapters import base_model, is_peft
from shardplan.frontend.noise import FixedNoise
from shardplan.graph.analysis.denoising import PROMPTING
from shardplan.graph.analysis.slot_dims import slot_symbols
from shardplan.graph.dtypes import FLOATING
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.opaque_op import needs_the_model
from shardplan.graph.passes.modes import without_dropout
from shardplan.graph.passes.precision import widened
from shardplan.graph.passes.routers import has_experts
from shardplan.graph.prediction_layers import added_layers
from shardplan.graph.sizes import bind_shape
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import has_batch
from shardplan.runtime.module.agreement import with_models_scale
from shardplan.runtime.module.memory_checks import mixes_in_micro_batches
from shardplan.runtime.ops.randomness import is_random
from shardplan.runtime.parameters.sparse_gradients import densify
from shardplan.runtime.weights.tensor_names import named_tensors
from shardplan.validation.rebuilding import CONFIG, Filling, built
from shardplan.validation.stand_ins import GraphModule, expert_matrices, random_inputs, random_tensor
from shardplan.validation.tf32 import exact_on_the_cpu
from shardplan.validation.ties import Recording

Loss = Callable[[Mapping[str, Tensor]], Tensor]
Parts = list[tuple[dict[str, Tensor], float]]
"""A step's micro-batches, each with its share of the samples."""
_LIVE = "The ranks ran the model's own Python, with random draws fixed on both sides. Collectives were not counted."
_ONLY_THE_GRAPH = (
    "This proves the sharding, but not that the graph is your model. "
    "To compare with that, give --model file.py:function."
)


def make_optimizer(model: Module, name: str) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained = trained or [torch.nn.Parameter(torch.zeros(1))]  # torch refuses inference's empty list
    if name == "sgd":
        return torch.optim.SGD(trained, lr=1e-3)
    # With a small epsilon, Adam would blow the rounding of gradients that should be zero up to a full step.
    return torch.optim.AdamW(trained, lr=1e-3, eps=1e-3)


def make_case(plan: Plan, steps: int, users_model: str | None) -> tuple[dict[str, Any], str, list[str]]:
    """Returns the plans, weights, inputs and expected results for the ranks; what the reference was; and notes."""
    planned = Graph.from_dict(plan.graph)
    source, real = _real_model(planned, users_model)
    if real is None and needs_the_model(planned):
        raise InputError(
            f"Parts of {planned.name} are opaque, so its graph cannot stand for it. "
            "Give it with --model file.py:function."
        )
    planned = with_models_scale(planned, real[0]) if real else planned
    has_python = needs_the_model(planned) or "opaque" in planned.origin or any(map(_is_noise, planned.nodes))
    is_live = real is not None and (has_python or added_layers(planned) > 0)  # which the model lacks
    graph, notes = (planned, [_LIVE]) if is_live else _deterministic(planned)
    if real is None:
        notes.append(_ONLY_THE_GRAPH)
    exact, batch = widened(graph), plan.workload.batch
    reading, is_fixed = Reading(plan, exact), "batch" not in exact.symbols
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sizes = dict(exact.symbols) if is_fixed else {**exact.symbols, "batch": batch}
        inputs = random_inputs(reading, sizes, plan.passes if is_fixed else 1)
        inputs = _for_towers(real[0], source, exact, plan, inputs) if real else inputs
        model, loss, oracle = _for_model(*real, source, is_live) if real else _for_graph(exact, inputs)
    if plan.inference:
        model.eval()
    case: dict[str, Any] = {"model": source if is_live else None, "passes": None}
    case["weights"] = {name: tensor.detach().clone() for name, tensor in named_tensors(model)}
    parts = [(inputs, 1.0)]
    if plan.passes > 1 and (
        mixes_in_micro_batches(reading) if is_live else reading.routes().config.workload.pooling.obstacle
    ):
        parts = micro_batches(inputs, reading)
        notes.append("The model mixes samples, so it was compared pass by pass.")
    elif plan.passes > 1 and is_fixed:
        inputs, _ = micro_batches(inputs, reading)[0]
        parts, case["passes"] = [(inputs, 1.0)], 1
        if not plan.pipeline:  # interleaved stages make no plan of one micro-batch
            plan = plan.model_copy(update={"passes": 1})
        notes.append("The graph has a fixed batch, so one pass was checked.")
    if routed := has_experts(exact) and not is_live:
        notes.append("Each dispatch's bytes are predicted for the routing that took place.")
    case["steps"] = _train(model, loss, parts, plan.workload.optimizer, steps, routed)
    case["final"] = {name: tensor.detach() for name, tensor in named_tensors(model)}
    case["plans"] = [_for_ranks(plan, exact, "fp32", is_live=is_live)]
    if any(wide.dtype != node.dtype for wide, node in zip(exact.nodes, graph.nodes, strict=True)):
        case["plans"].append(_for_ranks(plan, graph, plan.workload.precision, is_live=is_live))
    return case | {"inputs": inputs}, oracle, notes


def _real_model(graph: Graph, users_model: str | None) -> tuple[str, tuple[Module, Filling] | None]:
    if users_model is not None:
        return users_model, built(users_model, graph)
    with suppress(InputError):
        if "config" in graph.origin:
            return CONFIG, built(CONFIG, graph)
    return "", None


def _for_towers(
    model: Module, source: str, graph: Graph, plan: Plan, inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A graph takes images by sample and slot, but the model takes them as its processor makes them."""
    if source != CONFIG:
        return {} if slot_symbols(graph) else inputs  # the function's own batch
    if PROMPTING in graph.origin:
        return inputs
    from shardplan.validation.multimodal import media_batch, media_like  # slow to import

    if not (media := media_like(model, graph)).attachments:
        return inputs
    return media_batch(model, graph, media, plan.workload.batch, inputs["labels"].shape[-1])


def _for_ranks(plan: Plan, graph: Graph, precision: str, *, is_live: bool) -> str:
    workload = plan.workload.model_copy(update={"precision": precision})
    graph = graph if is_live else replace(graph, origin={}, outputs=())
    changed = plan.model_copy(update={"workload": workload, "graph": graph.to_dict()})
    return json.dumps(changed.to_dict())


@exact_on_the_cpu()
def _train(
    model: Module, loss: Loss, parts: Parts, kind: str, steps: int, routed: bool
) -> list[dict[str, Any]]:
    """Returns each step's loss, its routers' choices and, for the first two, its gradients."""
    optimizer = make_optimizer(model, kind)
    expected: list[dict[str, Any]] = []
    for _ in range(steps):
        optimizer.zero_grad()
        total, recording = torch.zeros(()), Recording()
        for part, share in parts:
            with recording if routed else nullcontext():
                value = loss({name: tensor.clone() for name, tensor in part.items()}) * share
            if value.requires_grad:
                value.backward()
            total = total + value.detach().reshape(())
        densify(model)  # for any optimizer
        if not total.isfinite():
            raise InputError(
                "The unsharded loss is not finite on made-up weights and inputs. Try your own, with --model."
            )
        gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        kept = gradients if len(expected) < 2 else None
        expected.append({"loss": total, "gradients": kept, "choices": recording.choices})
        optimizer.step()
    return expected


def micro_batches(inputs: Mapping[str, Tensor], reading: Reading) -> Parts:
    batch, size, parts = reading.plan.workload.batch, reading.analysis.example_batch, []
    for start in range(0, batch, size):
        part = dict(inputs)
        for name, tensor in inputs.items():
            if name not in reading.graph.by_name or has_batch(reading, name):
                rows = len(tensor) // batch  # a sample may have several images
                part[name] = tensor[start * rows : (start + size) * rows]
        parts.append((part, min(size, batch - start) / batch))
    return parts


def _deterministic(graph: Graph) -> tuple[Graph, list[str]]:
    """Takes all randomness out of the graph, since shards draw other numbers than the whole does."""
    nodes = tuple(_constant(node) if _is_noise(node) else without_dropout(node) for node in graph.nodes)
    notes = ["Dropout and other noise were turned off on both sides."] if nodes != graph.nodes else []
    return replace(graph, nodes=nodes), notes


def _is_noise(node: Node) -> bool:
    return node.op.startswith("aten.") and is_random(without_dropout(node))


def _constant(node: Node) -> Node:
    """Replaces a random operator by a value that it could draw. Its operands stay, so that the plan still applies."""
    value = 1 if node.kind == "bernoulli" else 0.25 if node.dtype in FLOATING else node.attrs.get("low", 0)
    return replace(node, op="aten.full", attrs={"fill_value": value})


def _for_model(model: Module, filling: Filling, source: str, is_live: bool) -> tuple[Module, Loss, str]:
    """Returns the model, its loss as a function of the graph's inputs, and what the report calls it."""

    def loss(tensors: Mapping[str, Tensor]) -> Tensor:
        args, kwargs = filling(tensors)
        with FixedNoise() if is_live else _NoDropout():  # type: ignore[no-untyped-call]
            return required_loss(model(*args, **kwargs))

    adapters = " with peft's adapters" if is_peft(model) else ""
    kind = type(base_model(model))
    library = "diffusers" if kind.__module__.startswith("diffusers.") else "transformers"
    name = f"{library}' {kind.__name__}{adapters}"
    return model, loss, name if source == CONFIG else "your module"


def _for_graph(graph: Graph, inputs: Mapping[str, Tensor]) -> tuple[Module, Loss, str]:
    """Does the same for the graph alone, with made-up weights."""
    stacked, state = expert_matrices(graph), [*graph.sources("parameter"), *graph.sources("buffer")]
    shapes = {node.name: bind_shape(node.shape, graph.symbols) for node in (*state, *graph.sources("input"))}
    probe = {name: tensor[tuple(map(slice, shapes[name]))] for name, tensor in inputs.items()}
    for flags in (True, False):  # a made-up mask may hide everything one way, and nothing the other
        tensors = {
            n.name: random_tensor(n, shapes[n.name], flags=flags, stacked=n.name in stacked) for n in state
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
