"""A model cut into chunks computes what the model does."""

from dataclasses import replace

import pytest
import torch

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.chunks import Chunk, Seams
from shardplan.graph.analysis.structure import structure
from shardplan.graph.graph import Graph
from shardplan.runtime.ops.interpreter import run_graph
from tests import zoo


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "t5", "whisper", "resnet", "unet", "deepseek_v3"])
def test_chunks_run_in_turn_give_the_models_loss_and_gradients(name):
    model, inputs = zoo.model(name), zoo.inputs(name)
    analysis = AnalyzedGraph(Graph.from_dict(zoo.graph(name).to_dict()))
    seams = Seams(analysis, structure(analysis))
    blocks = len(seams.structure.blocks)
    assert seams.obstacle is None
    state = dict(model.named_parameters()) | {key: buffer.clone() for key, buffer in model.named_buffers()}
    arriving, updated = [], []
    assert seams.most_chunks == blocks + 2
    for start in range(-1, blocks + 1):  # the first chunk has only the embedding, and the last only the head
        span = range(max(start, 0), min(start + 1, blocks))
        chunk = Chunk(seams, span, first=start < 0, last=start == blocks)
        given = (
            state | inputs | {chunk.nodes[i].name: x for i, x in zip(chunk.received, arriving, strict=True)}
        )
        sources = {
            node.name: given[node.name] for node in chunk.nodes if node.is_source and node.op != "constant"
        }
        values = run_graph(replace(chunk.graph, guards=()), sources, analysis.graph.symbols)
        arriving, updated = (
            [values[chunk.nodes[index].name] for index in chunk.sent],
            [*updated, *chunk.graph.updates],
        )
    assert sorted(updated) == sorted(analysis.graph.updates)
    output = model(**inputs)
    losses = values[analysis.graph.loss], getattr(output, "loss", output)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    got, wanted = (torch.autograd.grad(loss, trained, materialize_grads=True) for loss in losses)
    torch.testing.assert_close([losses[0], *got], [losses[1], *wanted], rtol=1e-3, atol=1e-5)
