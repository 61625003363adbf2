"""`parallelize` and `accumulate`: the user's own module, trained under a plan."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from shardplan.errors import InputError
from shardplan.frontend.adapters import adapter_layers, switches
from shardplan.frontend.arguments import Arguments, split_inputs
from shardplan.frontend.capture import evaluating_modules, input_name
from shardplan.graph.graph import Graph
from shardplan.graph.modes import in_eval
from shardplan.plans.chunking import holding_stages
from shardplan.plans.needs import refuse_unrunnable
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.plans.workload import master_dtype
from shardplan.plans.writing import decisions_digest
from shardplan.resharding import shard_ranges
from shardplan.runtime.groups import Groups
from shardplan.runtime.interpreter import torch_dtype
from shardplan.runtime.training.absence import Absent
from shardplan.runtime.training.agreement import (
    agree,
    agree_on_call,
    frozen_in_any_stage,
    mismatch,
    with_models_scale,
)
from shardplan.runtime.training.batches import has_batch
from shardplan.runtime.training.clipping import Gradients, teach_torch
from shardplan.runtime.training.devices import local_device
from shardplan.runtime.training.dtensors import as_dtensor, stage_mesh
from shardplan.runtime.training.engine import Engine, Output
from shardplan.runtime.training.feeding import State
from shardplan.runtime.training.filling import Wanted, first_shards
from shardplan.runtime.training.joining import joined
from shardplan.runtime.training.origins import Origins
from shardplan.runtime.training.padding import MASK, needs_no_mask, without_mask
from shardplan.runtime.training.retracing import HOOKS, Original
from shardplan.runtime.training.together import gathered, together
from shardplan.runtime.training.weight_files import Weights


def parallelize(
    model: torch.nn.Module,
    plan: Plan | str | Path,
    *,
    weights: Weights | None = None,
    fresh: Sequence[str] = (),
    seed: int | None = None,
    check: bool = True,
) -> torch.nn.Module:
    """Shards the model in place and returns it. Call it on every rank, and make the optimizer afterwards.

    Parameters become DTensors under their own names. Their values come from `weights` (a safetensors file, index or
    folder, a Hugging Face id, or a list of these), but for the globs in `fresh`; else from rank 0's model. Whatever
    is still on the meta device is initialised from `seed`, by default from rank 0's generator, alike on any mesh.
    With stages, a rank keeps only its own stage's parameters.

    With `check`, the first call traces the model to be sure that the plan is for it; a Hugging Face model is checked
    by its config instead.
    """
    if isinstance(model, Parallelized):
        raise InputError("The model is already parallelized.")
    if not isinstance(model, torch.nn.Module) or not isinstance(plan, Plan | str | Path):
        raise InputError("parallelize takes a torch.nn.Module and a Plan, or the path of a saved one.")
    if not isinstance(seed, int | None):
        raise InputError(f"The seed must be a whole number, not {seed!r}.")
    runner = Runner(model, plan, check, seed)
    runner.shard_state(weights, fresh)
    model.__class__ = type(
        type(model).__name__, (Parallelized, type(model)), {"__module__": type(model).__module__}
    )
    vars(model)["_runner"] = runner
    return model


def accumulate(model: torch.nn.Module, inputs: Any) -> Tensor:
    """All passes of one step, forward and backward. Gives the loss, and adds to the gradients, of the whole batch."""
    engine, state, tensors = runner_of(model, "accumulate").prepare(*split_inputs(inputs))
    return engine.step(state, tensors)


def clip_grad_norm_(model: torch.nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """On every rank: scales the gradients down to a norm of at most `max_norm`. Gives the norm that they had."""
    return runner_of(model, "clip_grad_norm_").gradients.clip(max_norm, norm_type)


def runner_of(model: object, caller: str) -> "Runner":
    if not isinstance(model, Parallelized):
        raise InputError(
            f"{caller} takes a model that parallelize has returned, not a {type(model).__name__}."
        )
    return model._runner


class Parallelized:
    """What `parallelize` puts in front of a model's own class."""

    _runner: "Runner"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        engine, state, tensors = self._runner.prepare(args, kwargs)
        return self._runner.returned(engine.forward(state, tensors))

    def shard_inputs(self, part: Any, *more: Any) -> Any:
        """Marks this rank's part of a batch (see `Plan.data_shard`), a tuple or a dict, as being just that."""
        return self._runner.shard_inputs((part, *more) if more else part)


class Runner:
    def __init__(
        self, model: torch.nn.Module, plan: Plan | str | Path, check: bool, seed: int | None
    ) -> None:
        self.model, self.original, self.unchecked = model, Original(model), check
        if not dist.is_initialized():
            raise InputError(
                "There is no process group. Start the ranks with torchrun, and call init_process_group first."
            )
        self.device = local_device()
        with together():
            self.plan = plan = plan if isinstance(plan, Plan) else Plan.load(plan)
            refuse_unrunnable(plan)
            if (devices := math.prod(plan.mesh.shape)) != (ranks := dist.get_world_size()):
                raise InputError(
                    f"The plan's mesh has {devices} devices, but the process group has {ranks} ranks. "
                    f"Start {devices} ranks, or plan for {ranks} devices."
                )
            self.graph = with_models_scale(Graph.from_dict(plan.graph), model)
            self.reading = Reading(plan, self.graph)
            self.reading.check()
            if problem := mismatch(model, self.graph):
                raise InputError(problem)
        shared = agree(decisions_digest(plan))
        self.seed: int = gathered(shared if seed is None else seed)[0]
        self.calls, self.groups = 0, Groups.of(self.reading.mesh.shape, len(plan.stages))
        self.mesh = stage_mesh(self.groups, plan.mesh.names, self.device)
        self.holders, self.absent = holding_stages(self.reading.routes().setting), Absent()
        self.signature = model.forward
        self.engines: dict[tuple[tuple[str, ...], tuple[str, ...]], Engine] = {}
        self.layouts = {name: self.reading.storage(name).layout for name in plan.parameters}
        self.gradients = Gradients(
            model, frozenset(filter(self._is_first_copy, self.layouts)), self.mesh, self.device
        )
        self._needs_no_mask, self._adapters = needs_no_mask(self.graph), adapter_layers(model)
        self._switches = switches(self._adapters)

    def _is_first_copy(self, name: str) -> bool:
        groups, sharded = self.groups, self.layouts[name].sharded
        replica = any(at for axis, at in enumerate(groups.coords) if axis not in sharded)
        return groups.stage == self.holders[name][0] and not replica

    def shard_state(self, weights: Weights | None, fresh: Sequence[str]) -> None:
        model, places = self.model, defaultdict(list)
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    places[id(tensor)].append((module, table, key))
        wanted = {
            name: self._wanted(name, t) for name, t in (*model.named_parameters(), *model.named_buffers())
        }
        shards, sources = first_shards(model, wanted, self.device, weights, fresh, self.seed)
        for name, want in wanted.items():
            made: Any = shards.get(name)
            if name in self.layouts:
                made = torch.nn.Parameter(
                    as_dtensor(made, want.tensor.shape, self.layouts[name], self.mesh)
                    if want.held
                    else torch.empty(want.tensor.shape, dtype=want.dtype, device="meta"),
                    want.tensor.requires_grad and self.graph.by_name[name].attrs.get("trainable", True),
                )
            for module, table, key in places[id(want.tensor)]:
                table[key] = made
                if not want.held:
                    self.absent.add(module, key, made)
        starts = {name: [start for start, _ in want.ranges] for name, want in wanted.items()}
        self.origins = Origins(model, starts, sources)
        # The model's own hooks are part of the graph, so they must not run around it as well.
        for name in HOOKS:
            getattr(model, name).clear()
        if self.groups.stages > 1:
            teach_torch(self.gradients)

    def _wanted(self, name: str, tensor: Tensor) -> Wanted:
        if name not in self.layouts:
            return Wanted(
                tensor, [(0, size) for size in tensor.shape], tensor.dtype, name in self.graph.by_name
            )
        ranges = shard_ranges(tensor.shape, self.layouts[name], self.groups.mesh_shape, self.groups.rank)
        dtype = master_dtype(self.graph.by_name[name], self.plan.workload.precision)
        return Wanted(
            tensor, ranges, torch_dtype(dtype), shared=True, held=self.groups.stage in self.holders[name]
        )

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        arguments = Arguments.bind(self.signature, args, kwargs)
        return without_mask(arguments, self.device) if self._needs_no_mask else arguments

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Engine, State, dict[str, Tensor]]:
        if switches(self._adapters) != self._switches:
            raise InputError("Adapters cannot be merged, switched or turned off in a parallelized model.")
        arguments = self._bound(args, kwargs)
        parameters: dict[str, Any] = dict(self.model.named_parameters())
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in self.graph.by_name}
        tensors = self._traced_inputs(arguments)
        frozen = tuple(name for name, p in parameters.items() if not p.requires_grad)
        if self.groups.stages > 1:
            frozen = frozen_in_any_stage(list(self.layouts), parameters, self.device)
        key = tuple(evaluating_modules(self.model)), frozen
        if key not in self.engines:
            agree_on_call(key, tensors, self.plan.data_shard(dist.get_rank()).index)
            with together(), self.absent.restored():
                graph = self._variant(arguments, *key)
            same = (graph.nodes, graph.updates) == (self.graph.nodes, self.graph.updates)
            self.engines[key] = Engine(
                self.reading if same else Reading(self.plan, graph), self.groups, self.device
            )

        def deliver(name: str, gradient: Tensor) -> None:
            """As autograd would, hooks included."""
            parameter = parameters[name]
            arrived = as_dtensor(gradient, parameter.shape, self.layouts[name], self.mesh)
            for hook in list((parameter._backward_hooks or {}).values()):
                arrived = arrived if (changed := hook(arrived)) is None else changed
            parameter.grad = arrived if parameter.grad is None else parameter.grad.add_(arrived)
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)

        self.calls += 1
        shards = {name: parameter._local_tensor.detach() for name, parameter in parameters.items()}
        return self.engines[key], State(shards, buffers, deliver, (self.seed, self.calls)), tensors

    def _input_names(self, arguments: Arguments) -> dict[str, str]:
        """For each tensor argument, the graph's name for it. A graph written by hand goes by position."""
        traced = [node.name for node in self.graph.sources("input")]
        if (
            not self.graph.origin
            and len(traced) == len(arguments.tensors)
            and set(traced) != arguments.tensors.keys()
        ):
            return dict(zip(arguments.tensors, traced, strict=True))
        state = {node.name for node in self.graph.nodes if node.op in ("parameter", "buffer")}
        return {path: input_name(path, state) for path in arguments.tensors}

    def _traced_inputs(self, arguments: Arguments) -> dict[str, Tensor]:
        names, traced = self._input_names(arguments), [node.name for node in self.graph.sources("input")]
        advice = f"It was traced with {', '.join(traced)}; capture it with the arguments that you will pass."
        for path, name in names.items():
            if name not in traced:
                advice += " For a preset or a config, plan with --padded." * (name == MASK)
                raise InputError(f"The plan's graph does not take '{path}'. {advice}")
        if missing := [name for name in traced if name not in names.values()]:
            raise InputError(f"The input '{missing[0]}' is missing. {advice}")
        given, fixed = arguments.settings, self.graph.origin.get("settings", {})
        for path in sorted({*given, *fixed}):
            if given.get(path) != fixed.get(path):
                raise InputError(
                    f"The argument '{path}' is {given.get(path)!r}, but the model was traced with {fixed.get(path)!r}."
                )
        return {names[path]: tensor for path, tensor in arguments.tensors.items()}

    def _variant(self, arguments: Arguments, evaluating: tuple[str, ...], frozen: tuple[str, ...]) -> Graph:
        """The plan's graph for the model's present modes and frozen parameters."""
        if self.plan.inference and any(module.training for module in self.model.modules()):
            raise InputError("The plan is for inference, so call model.eval() first.")
        for node in self.graph.sources("parameter"):
            if not node.attrs.get("trainable", True) and node.name not in frozen:
                raise InputError(f"'{node.name}' requires a gradient, but the plan was made with it frozen.")
        nodes = tuple(
            replace(node, attrs={"trainable": False}) if node.name in frozen else node
            for node in self.graph.nodes
        )
        graph, traced = replace(self.graph, nodes=nodes), set(self.graph.origin.get("evaluating", ()))
        if "evaluating" in graph.origin:  # else it was written by hand
            whole = self.unchecked and "config" not in graph.origin
            self.original.check(
                self.graph,
                arguments,
                self._input_names(arguments),
                set(evaluating),
                whole=whole,
                inference=self.plan.inference,
            )
            self.unchecked = False
        return in_eval(graph, (set(evaluating) - traced).__contains__)

    def returned(self, outputs: list[Output | None]) -> Any:
        """What the model's own forward returns. A tensor that is not whole on every rank is a DTensor."""
        tensors = [
            None
            if output is None
            else as_dtensor(output.local, output.shape, output.layout, self.mesh)
            if output.layout.sharded or output.layout.pending
            else output.local
            for output in outputs
        ]
        form = self.graph.origin.get("returns")
        if not form:
            return tensors[0] if len(tensors) == 1 else tuple(tensors)
        structure, given = pytree.treespec_loads(form["structure"]), iter(tensors)
        plain = form["plain"]
        return pytree.tree_unflatten(
            [plain[str(n)] if str(n) in plain else next(given) for n in range(structure.num_leaves)],
            structure,
        )

    def shard_inputs(self, part: Any) -> Any:
        arguments = self._bound(*split_inputs(part))
        names = self._input_names(arguments)
        batched = {
            path: tensor.to(self.device)
            for path, tensor in arguments.tensors.items()
            if names[path] in self.graph.by_name and has_batch(self.reading, names[path])
        }
        args, kwargs = arguments.filled(joined(batched, self.reading, self.groups, self.mesh))
        return args[0] if isinstance(part, Tensor) else kwargs if isinstance(part, Mapping) else args
