"""LoRA on a graph: the model that peft would make of it, under peft's names, with no torch and no new trace."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from shardplan.errors import InputError, suggestion
from shardplan.graph.graph import Graph
from shardplan.graph.lora_settings import ALL_LINEAR, Lora
from shardplan.graph.nodes import Node
from shardplan.graph.passes.forms.expert_adapters import adapt_in_bodies
from shardplan.graph.passes.forms.stacked_targets import rank_of, stacked_targets
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.passes.routers import find_routers
from shardplan.graph.passes.simplify import simplify, tidy
from shardplan.graph.sizes import Dim

PREFIX = "base_model.model."
_PARTS = ("lora_A", "lora_B", "lora_dropout")
_BRANCH = re.compile(r"(^|\.)lora_(A|B|dropout)\.")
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
    reached = _parameter_targets(graph, linears, lora)
    wrappers = _wrappers(
        graph, [name for each in reached.values() for name in each if not _holder(name, saved)]
    )
    wrapped = Counter(map(_owner, wrappers))
    targets = _targets(graph, linears, lora.targets, saved, reached)
    if not targets and not wrappers:
        raise InputError(f"{graph.name} has no linear layer left for LoRA to adapt.")
    products = {name: module for module, linear in targets.items() for name in linear.products}

    def renamed(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        if module in targets:
            return f"{PREFIX}{module}.base_layer.{leaf}"
        return PREFIX + _inside(_unwrapped(name, wrapped), saved, "original_module")

    state = {node.name: renamed(node.name) for node in graph.nodes if node.op in ("parameter", "buffer")}
    copies = {alias: PREFIX + _inside(alias, saved, "modules_to_save.default") for alias in names}
    copies = {alias: copy for alias, copy in copies.items() if copy != PREFIX + alias}
    originals = {copy: graph.by_name[names[alias]] for alias, copy in copies.items()}
    added = [_parameter(copy, node.shape, node.dtype) for copy, node in originals.items()]
    for module, linear in targets.items():
        for part, shape in (("A", (lora.r, linear.inputs)), ("B", (linear.outputs, lora.r))):
            added.append(_parameter(f"{PREFIX}{module}.lora_{part}.default.weight", shape, linear.dtype))
    for name, wrapper in wrappers.items():
        *experts, rows, columns = (weight := graph.by_name[name]).shape
        rank = rank_of(name, lora.r) * math.prod(map(int, experts))
        for part, shape in (("A", (rank, columns)), ("B", (rows, rank))):
            added.append(_parameter(f"{wrapper}.lora_{part}.default.weight", shape, weight.dtype))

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
        path = f"{path}.base_layer" if path in targets else _unwrapped(path, wrapped)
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
    graph = _with_branches(graph, products, lora)
    return (
        _with_changes(graph, {state[name]: path for name, path in wrappers.items()}, lora)
        if wrappers
        else graph
    )


def _parameter_targets(graph: Graph, linears: dict[str, _Linear], lora: Lora) -> dict[str, list[str]]:
    """By target, the routers' weights and the stacks of experts that peft adapts as parameters."""
    others = [node.name for node in graph.sources("parameter") if _owner(node.name) not in linears]
    reached = stacked_targets((graph.origin.get("config") or {}).get("model_type", ""), others, lora.targets)
    if reached and lora.dropout:
        raise InputError(
            f"The LoRA target '{next(iter(reached))}' reaches the experts or the router of {graph.name}, where peft "
            "has no dropout. Leave dropout out, or give other targets, such as q_proj+v_proj."
        )
    return reached


def _wrappers(graph: Graph, adapted: list[str]) -> dict[str, str]:
    """For each adapted parameter, the path of its wrapper. peft wraps a module once for each, the first innermost."""
    found, outside = {}, Counter[str]()
    for name in (node.name for node in reversed(graph.sources("parameter")) if node.name in adapted):
        found[name] = PREFIX + _owner(name) + ".base_layer" * outside[_owner(name)]
        outside[_owner(name)] += 1
    return dict(reversed(found.items()))


def _unwrapped(path: str, wrapped: Counter[str]) -> str:
    """The path of a module, or of something in it, once it lies inside so many wrappers."""
    holder = next((each for each in (path, *_ancestors(path)) if each in wrapped), None) if wrapped else None
    return holder + ".base_layer" * wrapped[holder] + path.removeprefix(holder) if holder else path


def _with_changes(graph: Graph, wrappers: dict[str, str], lora: Lora) -> Graph:
    """Each of these parameters is read as `W + B @ A * scale`, with an A and a B for each expert of a stack."""
    sums: dict[str | None, str] = {}

    def changed(editor: Editor, reader: Node, weight: Node) -> Node:
        like = replace(reader, module=f"{wrappers[weight.name]}.lora_B.default", dtype=weight.dtype)
        a, b = (editor[f"{wrappers[weight.name]}.lora_{part}.default.weight"] for part in "AB")
        *experts, outputs, inputs = shape = weight.shape
        if experts:
            rank = rank_of(weight.name, lora.r)
            right = editor.view(like, a, (*experts, rank, inputs))
            left = editor.permute(like, editor.view(like, b, (outputs, rank, *experts)), (2, 0, 1))
            change = editor.add(like, "aten.matmul", left, right, shape=shape)
        else:
            change = editor.add(like, "aten.linear", b, editor.permute(like, a, (1, 0)), shape=shape)
        if lora.scale != 1:
            change = editor.add(like, "aten.mul.Tensor", change, shape=shape, attrs={"other": lora.scale})
        return editor.add(like, "aten.add.Tensor", weight, change, shape=shape)

    def adapt(editor: Editor, node: Node) -> Node | None:
        if not (read := [name for name in node.operands if name in wrappers]):
            return None
        sums.update({name: changed(editor, node, editor[name]).name for name in read if name not in sums})
        return node.reading(tuple(sums.get(name, name) for name in node.inputs))

    return tidy(adapt_in_bodies(rewrite(graph, "add LoRA adapters", adapt)))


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
    others = graph.origin.get("not_linear")
    if (
        others is None and "config" in graph.origin
    ):  # a graph that does not say; few routers are linear layers
        others = {graph.by_name[name].module for name in find_routers(graph).products}
    return {module: linear for module, linear in found.items() if module not in (others or ())}


def _targets(
    graph: Graph,
    linears: dict[str, _Linear],
    wanted: tuple[str, ...],
    saved: list[str],
    reached: Collection[str],
) -> dict[str, _Linear]:
    """The linear layers to adapt. A target that has `reached` other parameters needs none."""
    usual, odd = linears.keys() - _output_embedding(graph, linears), _not_products(graph, linears)
    if wanted == (ALL_LINEAR,):
        chosen = usual | set(odd)
    else:
        chosen, known = set(), _leaves(linears)
        for name in wanted:
            if not (matched := _matching([*linears, *odd], name)) and name not in reached:
                raise InputError(
                    f"The LoRA target '{name}' is no linear layer of {graph.name}.{suggestion(name, known)} "
                    f"Its linear layers are named {', '.join(known[:20]) or 'nothing'}. To adapt other kinds "
                    "of layer, capture the model that peft makes."
                )
            chosen.update(matched)
    if module := next((module for module in odd if module in chosen), None):
        raise InputError(
            f"peft would adapt '{module}' as a linear layer, but its forward is another. "
            f"Give targets={'+'.join(_leaves(usual.difference(odd)))}."
        )
    return {name: linears[name] for name in linears if name in chosen and not _holder(name, saved)}


def _not_products(graph: Graph, linears: dict[str, _Linear]) -> list[str]:
    """The subclasses of a linear layer that give something else, such as a router's choices. peft fails on them."""
    subclasses = graph.origin.get("own_forward", ())
    choosing = {node.module for node in graph.nodes if node.dtype == "int64"} if subclasses else set()
    return [module for module in subclasses if module not in linears or module in choosing]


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
