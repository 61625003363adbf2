"""The graph of a model whose whole forward pass runs eagerly. It is only for pricing, and for placing the weights."""

import math
from itertools import groupby

from torch import nn

from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.export.capture import origin_of
from shardplan.frontend.export.tracing import required_loss
from shardplan.frontend.recording.inference import CPU
from shardplan.frontend.recording.opaque.eager import Host, Obstacle
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall
from shardplan.frontend.recording.opaque.probing import Probes, fitted_costs
from shardplan.frontend.recording.opaque.small_sizes import Probe, input_sizes, small_sizes
from shardplan.frontend.recording.opaque.trials import trial
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import Kind, Mode
from shardplan.frontend.refusal import CannotRunError
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.analysis.structure import layer_of
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.opaque_op import OPAQUE


def eager_graph(model: nn.Module, arguments: Arguments, name: str, obstacle: Obstacle, host: Host) -> Graph:
    """A chain with one opaque node for each layer, which bears its weights' share of the counted costs."""
    recorder = Recorder(model, host, Probes(CPU, None), {})
    tape = recorder.tape
    args, kwargs = arguments.filled({path: recorder.input(path, t) for path, t in arguments.tensors.items()})
    call = OpaqueCall(lambda *given, **named: required_loss(model(*given, **named)), args, kwargs, "", model)
    operands = list(map(recorder.value_of, call.given))
    probe, (dims, symbols) = Probe(call, tape, operands, Mode(), CPU, None), input_sizes(tape)
    for sizes in (tries := small_sizes(symbols)):
        try:
            examples = list(map(probe.example, sizes))
            costs = [trial(probe, example).costs for example in examples]
            break
        except Exception as error:  # the model's own code can raise anything
            if sizes is tries[-1]:
                failure = CannotRunError(
                    f"Cannot run {name}: {describe_failure(error)}\nIt ran on made-up weights and a few short samples. "
                    "If it needs real values, build it on the CPU, and give shardplan.capture a real batch."
                )
                raise (error if isinstance(error, ShardplanError) else failure) from error
    symbols = {symbol: size for symbol, size in symbols.items() if len({each[symbol] for each in sizes}) > 1}
    sources = {}
    for value, source in tape.sources.items():
        meta, its = tape.metas[value], dims.get(value, {})
        shape = tuple(its[d] if its.get(d) in symbols else size for d, size in enumerate(meta.shape))
        frozen = {"trainable": False} if source.kind is Kind.PARAMETER and not meta.requires_grad else {}
        module = "" if source.kind is Kind.INPUT else source.name.rpartition(".")[0]
        dtype = str(meta.dtype).removeprefix("torch.")
        sources[value] = Node(source.name, source.kind.value, (), shape, dtype, frozen, module)
    attrs = dict(fitted_costs([[tuple(t.shape) for t in each.operands] for each in examples], costs))
    slot, dim = attrs.pop("reference")
    weights = [node for node in sources.values() if node.op == "parameter"]
    total, chain = sum(map(_elements, weights)), list[Node]()
    for layer, members in groupby(weights, lambda node: layer_of(node.module) or ""):
        own = list(members)
        share = sum(map(_elements, own)) / max(total, 1)
        priced = {key: tuple(amount * share for amount in amounts) for key, amounts in attrs.items()}
        inputs = tuple(node.name for node in (sources[operands[slot]], *chain[-1:], *own))
        its_attrs = {"reference": (0, dim), **priced}
        chain.append(Node(f"eager:{len(chain)}", OPAQUE, inputs, (), "float32", its_attrs, layer))
    if not chain:
        raise InputError(f"{name} has no parameters, so there is nothing to plan.")
    note = (
        f"The whole model is opaque, since {obstacle}. Its weights are sharded, but every rank computes the whole "
        "batch. Move that code into a module that takes and returns tensors and changes nothing else."
    )
    nodes = *(node for node in sources.values() if node.op != "buffer"), *chain
    origin = origin_of(model) | {"eager": obstacle.cause}
    return Graph(nodes, chain[-1].name, name, symbols, origin=origin, passes={"count": 1}, warnings=(note,))


def _elements(node: Node) -> int:
    return math.prod(map(int, node.shape))
