import pytest
import torch
from torch import nn

import shardplan
from shardplan.api import graph_of
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.structure import structure
from tests import zoo
from tests.models import llama


def decisions(graph):
    return len(structure(AnalyzedGraph(graph)).decisions)


def test_a_deeper_model_has_no_more_decisions():
    assert decisions(llama(3)) == decisions(llama(9))
    assert len(structure(AnalyzedGraph(llama(9))).blocks) == 9


@pytest.mark.parametrize(
    ("name", "key"), [("gemma2", "num_hidden_layers"), ("t5", "num_layers"), ("gpt2", "n_layer")]
)
def test_alternating_layers_two_stacks_and_tied_weights_fold_too(name, key):
    shallow, deep = (graph_of(zoo.CONFIGS[name] | {key: layers}) for layers in (4, 6))
    assert decisions(shallow) == decisions(deep)


def test_blocks_are_found_by_structure_where_modules_have_no_numbers():
    class Flat(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.weights = nn.ParameterDict({letter: torch.zeros(8, 8) for letter in "abcdefg"[:depth]})

        def forward(self, x):
            for weight in self.weights.values():
                x = x + (x @ weight).tanh()
            return x.sum()

    shallow, deep = (shardplan.capture(Flat(depth), (torch.zeros(4, 8),)) for depth in (4, 7))
    assert decisions(shallow) == decisions(deep)
    assert len(structure(AnalyzedGraph(deep)).blocks) >= 5
