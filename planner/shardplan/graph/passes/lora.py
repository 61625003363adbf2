"""LoRA on a graph: the model that peft would make of it, under peft's names, with no torch and no new trace."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from shardplan.errors import InputError, suggestion
from shardplan.graph.graph import Graph
from shardplan.graph.lora_settings import ALL_LINEAR, Lora
from shardplan.graph.nodes import Node
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.passes.routers import find_routers, has_experts
from shardplan.graph.passes.simplify import simplify
from shardplan.graph.sizes import Dim

PREFIX = "base_model.model."
_PARTS = ("lora_A", "lora_B", "lora_dropout")
_BRANCH = re.compile(r"(^|\.)lora_(A|B|dropout)\.")
_STACKED = re.compile(r"((.*\.)?experts\.)?(w[123]|(gate|up|down|gate_up)_proj)")
_OTHER_HEADS = re.compile("Classification|QuestionAnswering|MultipleChoice")
_BETWEEN = ("to", "mul", "fan_out")


@dataclass(frozen=True)
class _Linear:
    """A linear module, and the products that it makes: one for each call, or for each piece of a fused weight."""

    outputs: Dim
    inputs: Dim
    dtype: str
    products: list[str]


def lora_of(graph: Graph) -> Lora | None:
    return Lora.read(graph.origin["lora"]) if graph.origin.get("lora") else None


def with_lora(graph: Graph, lora: Lora) -> Graph:
    """Everything is frozen, and each target adds `B(A(dropout(x))) * scale` to its result."""
    if any(_BRANCH.search(node.name) for node in graph.sources("parameter")):
        raise InputError(f"{graph.name} has LoRA adapters already, so leave --lora out.")
    graph = graph if graph.passes else simplify(graph)
    names = {node.name: node.name for node in graph.sources("parameter")}
    names.update(graph.origin.get("tied") or {})
    saved = _saved_modules(graph, names, lora.save)
    linears = _linears(graph, names)
    _check_spares_experts(graph, linears, lora.targets)
    targets = _targets(graph, linears, lora.targets, saved)
    products = {name: module for module, linear in targets.items() for name in linear.products}

    def renamed(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        if module in targets:
            return f"{PREFIX}{module}.base_layer.{leaf}"
        return PREFIX + _inside(name, saved, "original_module")

    state = {node.name: renamed(node.name) for node in graph.nodes if node.op in ("parameter", "buffer")}
    copies = {alias: PREFIX + _inside(alias, saved, "modules_to_save.default") for alias in names}
    copies = {alias: copy for alias, copy in copies.items() if copy != PREFIX + alias}
    originals = {copy: graph.by_name[names[alias]] for alias, copy in copies.items()}
    added = [_parameter(copy, node.shape, node.dtype) for copy, node in originals.items()]
    for module, linear in targets.items():
        for part, shape in (("A", (lora.r, linear.inputs)), ("B", (linear.outputs, lora.r))):
            added.append(_parameter(f"{PREFIX}{module}.lora_{part}.default.weight", shape, linear.dtype))

    def frozen(node: Node) -> Node:
        if node.name not in state:
            return node
        attrs = {"trainable": False} if node.op == "parameter" else node.attrs
        return replace(node, name=state[node.name], attrs=attrs, module=_owner(state[node.name]))

    def moved(node: Node) -> Node:
        holder = _holder(node.module, saved)
        own = {
            names[alias]: copy for alias, copy in copies.items() if holder and _holder(alias, saved) == holder
        }
        inputs = tuple(name and own.get(name, state.get(name, name)) for name in node.inputs)
        path = products.get(node.name, node.module)
        path += ".base_layer" * (path in targets)
        module = PREFIX + _inside(path, saved, "modules_to_save.default")
        return replace(node, inputs=inputs, module=module.rstrip("."))

    origin = {**graph.origin, "lora": str(lora)}
    if "tied" in origin:
        origin["tied"] = {renamed(alias): state[name] for alias, name in origin["tied"].items()}
    if "evaluating" in origin:
        origin["evaluating"] = [(PREFIX + path).rstrip(".") for path in origin["evaluating"]]
    nodes = [frozen(node) for node in graph.nodes if node.is_source] + added
    nodes += [moved(node) for node in graph.nodes if not node.is_source]
    outputs = tuple(state.get(name, name) for name in graph.outputs)
    updates = {state.get(name, name): value for name, value in graph.updates.items()}
    graph = replace(graph, nodes=tuple(nodes), outputs=outputs, updates=updates, origin=origin)
    return _with_branches(graph, products, lora)


def _with_branches(graph: Graph, products: Collection[str], lora: Lora) -> Graph:
    narrowed: dict[tuple[str, str], Node] = {}

    def adapt(editor: Editor, node: Node) -> Node | None:
        if node.name not in products:
            return None
        editor.nodes[node.name] = node
        module, source = _owner(node.module), editor[node.inputs[0]]
        in_a, in_b, in_dropout = (replace(node, module=f"{module}.{part}.default") for part in _PARTS)
        if (key := (module, source.name)) not in narrowed:  # the pieces of a fused weight share it
            if lora.dropout:
                attrs = {"p": lora.dropout, "train": True}
                source = editor.add(in_dropout, "aten.dropout", source, shape=source.shape, attrs=attrs)
            down = editor[f"{in_a.module}.weight"]
            narrowed[key] = editor.add(in_a, node.op, source, down, shape=(*node.shape[:-1], lora.r))
        up, weight = editor[f"{in_b.module}.weight"], editor[node.inputs[1]]
        if weight.kind == "slice":
            up = editor.add(in_b, weight.op, up, shape=(weight.shape[0], lora.r), attrs=weight.attrs)
        change, outer = editor.add(in_b, node.op, narrowed[key], up), replace(node, module=module)
        if lora.scale != 1:
            change = editor.add(outer, "aten.mul.Tensor", change, attrs={"other": lora.scale})
        return editor.add(outer, "aten.add.Tensor", node, change)

    return rewrite(graph, "add LoRA adapters", adapt)


def _linears(graph: Graph, names: dict[str, str]) -> dict[str, _Linear]:
    found: dict[str, _Linear] = {}
    for node in graph.nodes:
        if node.kind != "linear":
            continue
        whole = graph.by_name[node.operands[1]]
        if whole.kind == "slice" and whole.attrs.get("dim", 0) == 0:
            whole = graph.by_name[whole.operands[0]]
        weight = whole
        while weight.kind in ("permute", "to"):
            weight = graph.by_name[weight.operands[0]]
        # A graph written by hand may name no modules.
        module = node.module if graph.origin else _owner(weight.name)
        if names.get(f"{module}.weight") == weight.name and len(whole.shape) == 2:
            linear = found.setdefault(module, _Linear(whole.shape[0], whole.shape[1], node.dtype, []))
            linear.products.append(node.name)
    for node in graph.sources("parameter"):  # peft also adapts a layer that the loss does not use
        if node.name.endswith(".weight") and len(node.shape) == 2 and not graph.users[node.name]:
            found[_owner(node.name)] = _Linear(node.shape[0], node.shape[1], node.dtype, [])
    return found


def _targets(
    graph: Graph, linears: dict[str, _Linear], wanted: tuple[str, ...], saved: list[str]
) -> dict[str, _Linear]:
    if wanted == (ALL_LINEAR,):
        chosen = linears.keys() - _output_embedding(graph, linears)
    else:
        chosen, known = set(), _leaves(linears)
        for name in wanted:
            if not (matched := _matching(linears, name)):
                raise InputError(
                    f"The LoRA target '{name}' is no linear layer of {graph.name}.{suggestion(name, known)} "
                    f"Its linear layers are named {', '.join(known[:20]) or 'nothing'}. To adapt other kinds "
                    "of layer, capture the model that peft makes."
                )
            chosen.update(matched)
    targets = {name: linears[name] for name in linears if name in chosen and not _holder(name, saved)}
    if not targets:
        raise InputError(f"{graph.name} has no linear layer left for LoRA to adapt.")
    return targets


def _check_spares_experts(graph: Graph, linears: dict[str, _Linear], wanted: tuple[str, ...]) -> None:
    """In a Hugging Face mixture, peft takes some targets to mean the stacked experts or the router's weight."""
    if "config" not in graph.origin or not has_experts(graph):
        return
    scoring = find_routers(graph).products.keys()
    routers = [module for module, linear in linears.items() if not scoring.isdisjoint(linear.products)]

    def reaches_them(name: str) -> bool:
        return name == ALL_LINEAR or bool(_STACKED.fullmatch(name) or _matching(routers, name))

    if name := next(filter(reaches_them, wanted), None):
        others = linears.keys() - _output_embedding(graph, linears)
        plain = [leaf for leaf in _leaves(others) if not reaches_them(leaf)]
        raise InputError(
            f"In peft, the LoRA target '{name}' can reach the experts or the router of {graph.name}, which --lora "
            f"does not adapt. Give targets={'+'.join(plain)}, or capture the model that peft makes."
        )


def _output_embedding(graph: Graph, linears: dict[str, _Linear]) -> set[str]:
    """peft's `all-linear` leaves out the layer that gives a Hugging Face language model's logits."""
    config = graph.origin.get("config")
    if not config or _OTHER_HEADS.search(str(config.get("architectures"))):
        return set()
    rows = {graph.by_name[node.operands[0]].shape[0] for node in graph.nodes if node.kind == "embedding"}
    heads = [module for module, linear in linears.items() if linear.outputs in rows and linear.products]
    return set(heads[-1:])


def _saved_modules(graph: Graph, names: Collection[str], wanted: tuple[str, ...]) -> list[str]:
    modules = {path for name in names for path in _ancestors(name)}
    saved = []
    for name in wanted:
        if not (matched := _matching(sorted(modules), name)):
            hint = suggestion(name, _leaves(modules))
            raise InputError(
                f"LoRA's save names '{name}', which is no module with weights in {graph.name}.{hint}"
            )
        saved += matched
    for node in graph.sources("buffer"):
        if holder := _holder(node.name, saved):
            raise InputError(
                f"LoRA's save cannot copy '{holder}', which has buffers. Capture the model that peft makes."
            )
    return saved


def _matching(modules: Collection[str], name: str) -> list[str]:
    return [module for module in modules if module == name or module.endswith(f".{name}")]


def _leaves(modules: Collection[str]) -> list[str]:
    return sorted({module.rpartition(".")[2] for module in modules})


def _ancestors(path: str) -> Iterator[str]:
    while path := _owner(path):
        yield path


def _owner(path: str) -> str:
    return path.rpartition(".")[0]


def _holder(path: str, modules: list[str]) -> str | None:
    return next((module for module in modules if f"{path}.".startswith(f"{module}.")), None)


def _inside(path: str, modules: list[str], wrapper: str) -> str:
    holder = _holder(path, modules)
    return f"{holder}.{wrapper}{path.removeprefix(holder)}" if holder else path


def _parameter(name: str, shape: tuple[Dim, ...], dtype: str) -> Node:
    return Node(name, "parameter", (), shape, dtype, {}, _owner(name))


def adapter_nodes(graph: Graph) -> dict[str, Node]:
    """The operators of every adapter, ours or peft's, down to the sum that joins it to its layer."""
    found: dict[str, Node] = {}
    for node in graph.nodes:
        follows = bool(node.inputs) and node.inputs[-1] in found and found[node.operands[-1]].kind != "add"
        inside = "lora_" in node.module and not node.is_source and _BRANCH.search(node.module)
        if inside or (follows and node.kind in (*_BETWEEN, "add")):
            found[node.name] = node
    return found


def with_scale(graph: Graph, scale: float) -> Graph:
    scaling = {name for name, node in adapter_nodes(graph).items() if node.kind == "mul"}
    return graph.mapped(lambda n: replace(n, attrs={"other": scale}) if n.name in scaling else n)
