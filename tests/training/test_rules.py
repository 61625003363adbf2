"""Every strategy of every row of the operator table, on real ranks, against the unsharded operator.

Calls are found from each operator's schema, so a new row is covered as it stands, or fails for want of one.
"""

import itertools
import random

import pytest
import torch

from shardplan.cluster import Mesh, load_cluster
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.structure import structure
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.operators import OPERATORS
from shardplan.pricing.prices import Prices, Tables
from shardplan.pricing.routes import Routes
from shardplan.resharding import Layout
from shardplan.runtime import Groups
from shardplan.runtime.executor.layers.micro_batch import MicroBatch
from shardplan.runtime.executor.local_chunk import LocalChunk, Totals
from shardplan.runtime.executor.state import State, StepState
from shardplan.runtime.ops.interpreter import run_graph
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.options import Options
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import IDLE, derive, factor_uses, idle_uses, pending_uses, routing_uses
from shardplan.sharding.workload import Workload
from shardplan.step.lower import lower_stage
from tests.ranks import on_ranks
from tests.sweeps import share
from tests.training.stock_calls import CPU, examples

MESH = (2, 2)
SIZES = {"even": (4, 4, 4, 4), "uneven": (3, 5, 7, 2)}  # over four ranks, 3, 5 and 2 leave some shards empty


def weighed(node, operands):
    """A graph whose loss is the sum of the result times weights: their gradient is then the result itself."""
    tensors = {name: x for name, x in zip(node.inputs, operands, strict=True) if name}
    tensors["w"] = torch.rand(node.shape, dtype=torch.float64)
    sources = [
        Node(name, "parameter" if x.is_floating_point() else "buffer", (), tuple(x.shape), str(x.dtype)[6:])
        for name, x in tensors.items()
    ]
    tail = [
        Node("p", "aten.mul", ("y", "w"), node.shape, "float64"),
        Node("loss", "aten.sum", ("p",), (), "float64"),
    ]
    return Graph((*sources, node, *tail), "loss"), tensors


def pairs_of(uses, sizes):
    """The mesh is square, so a pair's mirror image is left to the other sizes."""
    return itertools.combinations_with_replacement(uses if sizes == "even" else uses[::-1], 2)


def run_strategies(cases, sizes):
    groups, tables, count = Groups.of(MESH), Tables(Mesh(MESH, load_cluster("cpu:4"))), 0
    for graph, tensors, sample in cases:
        analysis = AnalyzedGraph(graph)
        workload = Workload(analysis, structure(analysis, fold=False), Options(precision="fp32"), 1, None, {})
        prices = Prices(
            ParallelConfig(workload, tables.mesh, (AxisRole.MODEL, AxisRole.MODEL), None, 1, 1, Recompute()),
            tables,
        )
        index, loss = analysis.index["y"], analysis.index[analysis.graph.loss]
        row, factoring = analysis.rows[index], prices.factoring(index)
        leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
        run_graph(graph, leaves)["loss"].backward()
        choices = [
            Storage(Layout.replicated(len(analysis.nodes[i].shape)), 3)
            if analysis.is_parameter(i)
            else derive(prices.factoring(i), (IDLE, IDLE), MESH)
            for i in workload.structure.decisions
        ]
        uses = [*factor_uses(factoring), *idle_uses(True), *pending_uses(row, prices.call(index))]
        uses += routing_uses(factoring, factor_uses(factoring))
        strategies = [s for pair in pairs_of(uses, sizes) if (s := derive(factoring, pair, MESH))]
        for strategy in random.Random(count).sample(strategies, min(sample or 10**6, len(strategies))):
            choices[workload.structure.decision_of[index]] = strategy
            gradients = {}
            step = StepState(State(tensors, {}, gradients.__setitem__, (0,)))
            program = lower_stage(Routes(prices, Sharding(prices.config, choices)), 0)
            forward, backward, _ = map(program.body, program.actions(1))
            run = MicroBatch(
                LocalChunk(program.chunks[0], groups, CPU), forward, backward, step, Totals(), (0,)
            )
            label = f"{graph.by_name['y']} {[list(x.shape) for x in tensors.values()]} {strategy.uses}"
            try:
                buffers = {analysis.index[node.name]: tensors[node.name] for node in graph.sources("buffer")}
                run.differentiable(run.forward(buffers, {loss})[loss], lambda: None).backward()
                for name in (analysis.nodes[i].name for i in analysis.parameters):
                    want = leaves[name].grad
                    if row.random and not analysis.nodes[index].inputs:  # only other ranks to compare with
                        want = gradients[name].clone()
                        torch.distributed.broadcast(want, 0)
                    zeros = 0 * tensors[name]
                    torch.testing.assert_close(gradients.get(name, zeros), zeros if want is None else want)
            except Exception as error:
                raise AssertionError(f"{label}: {error}") from error
            count += 1
    return count


@pytest.mark.parametrize("sizes", SIZES)
def test_every_strategy_of_every_rule(sizes):
    """The first operator of a row runs all strategies, and the others of that row a few.

    The two kinds of sizes take turns with an operator's calls.
    """
    cases, rows = [], set()
    for kind, row in OPERATORS.items():
        if kind.startswith("opaque"):  # only a model's own Python runs these; see test_habits.py
            continue
        first = id(row) not in rows
        rows.add(id(row))
        most = 6 if row.kernel == "attention" or row.is_loss else 2
        found = examples(kind, SIZES[sizes], most if first else 1)
        assert found, (
            f"no stock call fits {kind}; add operands or attributes to tests/training/stock_calls.py"
        )
        found = share(found, list(SIZES).index(sizes), 2) or found
        cases += [(*weighed(*example), None if first else 2) for example in found]
    assert min(on_ranks(run_strategies, 4, cases, sizes, timeout=600)) > 500
