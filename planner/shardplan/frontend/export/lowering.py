"""From torch's exported program to our nodes."""

import json
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shardplan.compat import pytree
from shardplan.compat.dispatch import OpOverload, name_of, named_arguments, schema_of
from shardplan.compat.tracers import ASSERTIONS
from shardplan.errors import InputError
from shardplan.frontend.counting import operator_flops
from shardplan.frontend.export.decomposition import decomposition, is_known
from shardplan.frontend.export.repeats import MARKER, ModuleCall
from shardplan.frontend.export.skipped_layers import LayerReplay
from shardplan.frontend.export.symbols import Symbols, UnknownSizeError
from shardplan.frontend.export.tracing import PREFIX
from shardplan.frontend.ops.rules import registered_rule, rule_attrs
from shardplan.frontend.refusal import NoGraphError
from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Node
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.graph.passes.simplify import KEPT
from shardplan.graph.schema import MAX_NODES, MAX_RANK

_SPLITS = ("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking")
MODULE = "shardplan_module"
"""The annotation by which a replayed tape says which module ran an operator."""

_library = torch.library.Library("shardplan", "FRAGMENT")
_library.define("opaque(Tensor[] operands, Tensor[] like, str attrs) -> Tensor[]")
OPAQUE_MARKER = torch.ops.shardplan.opaque.default
torch.library.register_fake(
    "shardplan::opaque", lambda operands, like, attrs: list(map(torch.empty_like, like)), lib=_library
)


@dataclass(frozen=True)
class Value:
    """A tensor of the trace: its node, and torch's fake tensor for it."""

    name: str
    fake: Tensor


def _is_plain_tensor_split(target: OpOverload, named: dict[str, Any]) -> bool:
    """At one index, its two pieces follow each other. At several, they may overlap."""
    return name_of(target) == "tensor_split" and len(named.get("indices", ())) == 1


class Lowering:
    def __init__(self, symbols: Symbols, calls: Sequence[ModuleCall], *, marks_float32: bool) -> None:
        """`marks_float32` keeps what a float32 model says of its precision, for when it is narrowed."""
        self.symbols, self._marks, self._is_exact = symbols, marks_float32, False
        self.nodes: list[Node] = []
        self.views: set[str] = set()
        """Nodes that share memory with their first operand."""
        self.passes = Counter({"remove assertions": 0, "decompose operators with no rule": 0})
        self.replay = LayerReplay(calls, self.nodes, self.views, self.passes)
        self._module = ""

    def source(self, name: str, op: str, fake: Tensor, **attrs: Any) -> Value:
        module = name.rpartition(".")[0] if op in ("parameter", "buffer") else ""
        self.nodes.append(Node(name, op, (), self.symbols.shape(fake), self._dtype(fake), attrs, module))
        return Value(name, fake)

    def run(self, module: fx.GraphModule, arguments: Sequence[Any], *, inlined: bool = False) -> Any:
        """Lowers a graph, given what its placeholders stand for, and returns what its output does."""
        given = iter(arguments)
        known: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.op == "output":
                return args[0]
            elif node.target is MARKER:
                self._marker(node, known)
            else:
                if not inlined:
                    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                    self._module = (paths[-1] + ".").removeprefix(PREFIX).rstrip(".") if paths else ""
                    self._module = node.meta.get("custom", {}).get(MODULE, self._module)
                try:
                    known[node] = self._call(node.target, args, kwargs, node.meta.get("val"))
                except UnknownSizeError as error:
                    cause = f"{node.target} takes a size or a number from a tensor's values"
                    raise self._refusal(cause) from error
        raise AssertionError("an fx graph ends in its output")

    def _refusal(self, cause: str) -> NoGraphError:
        return NoGraphError(self._module, cause)

    def _marker(self, node: Any, known: dict[fx.Node, Any]) -> None:
        given, _, number = node.args
        names = self.replay.marker(number, [known[tensor].name for tensor in given])
        self._check_node_limit()
        for tensor, name in zip(given, names, strict=False):
            known[tensor] = Value(name, known[tensor].fake)
        made = zip(names[len(given) :], node.meta.get("val") or (), strict=True)
        known[node] = [Value(name, fake) for name, fake in made]

    def _check_node_limit(self) -> None:
        if len(self.nodes) >= MAX_NODES:
            raise InputError(f"The model has more than {MAX_NODES:,} operators, which is the limit.")

    def _call(self, target: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        if ASSERTIONS.match(str(target)):
            self.passes["remove assertions"] += 1
            return None
        if str(target) == "aten.set_.source_Tensor" and args[0].name == args[1].name:
            # Registering a parametrization does this, as peft does in each call of its experts.
            return args[0]
        if str(target) == "wrap_with_set_grad_enabled":
            results = self.run(args[1], args[2:])
            given = {id(value) for value in args[2:]}
            return [each if args[0] or id(each) in given else self._detached(each) for each in results]
        if str(target) == "wrap_with_autocast":  # the types that autocast chose are in the fake tensors
            before, self._is_exact = self._is_exact, self._marks and not args[2]
            results = self.run(args[4], args[5:])
            self._is_exact = before
            return results
        if target is OPAQUE_MARKER:
            return self._opaque(args[0], json.loads(args[2]), fake)
        if not isinstance(fake, Tensor | list | tuple):
            return fake  # arithmetic on sizes
        if not isinstance(target, OpOverload):
            raise self._refusal(f"{target} has no form in a graph")
        named = named_arguments(target, args, kwargs)
        if target is torch.ops.aten.cat.default and fake.dim() > 1:  # type: ignore[union-attr]
            named["tensors"] = [each for each in named["tensors"] if each.fake.dim() > 1]  # torch skips a [0]
        if name_of(target) in _SPLITS or _is_plain_tensor_split(target, named):
            return self._slices(named["self"], named.get("dim", 0), list(fake))
        if not is_known(target, fake) and not registered_rule(str(target)):
            leaves, structure = pytree.tree_flatten((args, kwargs))
            fakes = [leaf.fake if isinstance(leaf, Value) else leaf for leaf in leaves]
            if (parts := decomposition(target, fakes, structure)) is not None:
                self.passes["decompose operators with no rule"] += 1
                return self.run(parts, leaves, inlined=True)
            flops = operator_flops(target, *pytree.tree_unflatten(fakes, structure))
            if isinstance(flops, torch.SymInt) or flops:
                return self._operator(target, named, fake, {"flops": self._attribute(flops)})
        is_cast = self._marks and target is torch.ops.aten.to.dtype and not named.get("copy")
        if is_cast and isinstance(fake, Tensor) and named["self"].fake.dtype == fake.dtype == torch.float32:
            return self._add("aten.to.dtype", [named["self"]], {KEPT: True}, fake)
        return self._operator(target, named, fake, {})

    def _opaque(self, operands: list[Value], attrs: dict[str, Any], fakes: Sequence[Tensor]) -> list[Value]:
        """The call's node makes a result that can have a gradient, if any can. The others follow from it."""
        attrs = {key: tuple(value) if isinstance(value, list) else value for key, value in attrs.items()}
        first = next((place for place, fake in enumerate(fakes) if fake.is_floating_point()), 0)
        given, made = attrs["split"][: len(operands)], attrs["split"][len(operands) :]
        own = {"split": (*given, *made[first : first + 1]), "index": first}
        call = self._add(OPAQUE, operands, attrs | own, fakes[first])

        def result(place: int) -> Value:
            own = {"call": attrs["call"], "index": place, "split": made and (made[first], made[place])}
            return self._add(OPAQUE_RESULT, [call], own, fakes[place])

        return [call if place == first else result(place) for place in range(len(fakes))]

    def _exact(self, value: Value | None) -> Value | None:
        if not isinstance(value, Value) or value.fake.dtype != torch.float32:
            return value
        return self._add("aten.to.dtype", [value], {KEPT: True}, value.fake)

    def _operator(self, target: OpOverload, named: dict[str, Any], fake: Any, attrs: dict[str, Any]) -> Any:
        inputs: list[Value | None] = []
        lists: list[int] = []
        schema = schema_of(target)
        for argument in schema.arguments:
            value, kind = named.get(argument.name), str(argument.type)
            if argument.is_write and (inputs or not name_of(target).endswith("_")):
                raise self._refusal(f"{target} writes into an argument")
            if "Tensor" in kind and isinstance(value, list | tuple):
                inputs += value
                lists.append(len(value))
            elif "Tensor" in kind and isinstance(value, Value | None):
                inputs.append(value)
            elif argument.name in named and argument.name not in _PLACEMENT:
                attrs[argument.name] = self._attribute(value)
        kinds = [kind for argument in schema.arguments if "Tensor" in (kind := str(argument.type))]
        # The number of inputs does not say where these lists end.
        if len(lists) > 1 or (lists and kinds[-1] == "Optional[Tensor]"):
            attrs["list_sizes"] = tuple(lists)
        while inputs and inputs[-1] is None:
            inputs.pop()
        op = str(target).removesuffix(".default")
        if self._is_exact and not schema.is_mutable and not target.is_view:
            inputs = list(map(self._exact, inputs))
        if isinstance(fake, Tensor):
            return self._add(op, inputs, attrs | rule_attrs(op, 1)[0], fake)
        if torch.Tag.nondeterministic_seeded in target.tags and attrs.get("dropout") != 0:
            raise self._refusal(f"{target} is random and has several results")
        return [
            self._add(op, inputs, attrs | rule | {"output": index}, part)
            if isinstance(part, Tensor)
            else part
            for index, (part, rule) in enumerate(zip(fake, rule_attrs(op, len(fake)), strict=True))
        ]

    def _slices(self, source: Value, dim: int, pieces: Sequence[Tensor]) -> list[Value]:
        values = []
        start: Any = 0
        for piece in pieces:
            end = start + piece.shape[dim]
            attrs = {"dim": dim, "start": self._attribute(start), "end": self._attribute(end)}
            values.append(self._add("aten.slice.Tensor", [source], attrs, piece))
            start = end
        return values

    def _detached(self, value: Any) -> Any:
        return self._add("aten.detach", [value], {}, value.fake) if isinstance(value, Value) else value

    def _add(self, op: str, inputs: Sequence[Value | None], attrs: dict[str, Any], fake: Tensor) -> Value:
        self._check_node_limit()
        name = f"%{len(self.nodes)}"
        if any(not isinstance(value, Value | None) for value in inputs):
            raise self._refusal(f"{op} reads a tensor from outside the model")
        names = tuple(None if value is None else value.name for value in inputs)
        shape = self.symbols.shape(fake)
        self.nodes.append(Node(name, op, names, shape, self._dtype(fake), attrs, self._module))
        if inputs and inputs[0] is not None and inputs[0].fake.untyped_storage() is fake.untyped_storage():
            self.views.add(name)
        return Value(name, fake)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._attribute(item) for item in value)
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self.symbols.attribute(value)
        if isinstance(value, torch.dtype | torch.memory_format):
            return str(value).removeprefix("torch.")
        if isinstance(value, bool | int | float | str | None):
            return value
        raise self._refusal(f"an operator is given a {type(value).__name__}")

    def _dtype(self, fake: Tensor) -> str:
        name = str(fake.dtype).removeprefix("torch.")
        if name not in ITEMSIZE or fake.dim() > MAX_RANK:
            raise self._refusal(f"a graph cannot hold a {fake.dim()}-dimensional tensor of type {name}")
        return name
