import json

import jsonschema
import pytest

from shardplan import Graph, InputError
from shardplan.graph.schema import GraphFile
from shardplan.graph.sizes import evaluate
from tests.models import MLP, ROOT, llama, mlp_document

SCHEMA = json.loads((ROOT / "docs" / "graph.schema.json").read_text())


def test_the_published_schema_is_current_and_accepts_real_graphs():
    assert GraphFile.model_json_schema() == SCHEMA
    jsonschema.validate(mlp_document(), SCHEMA)
    jsonschema.validate(llama().to_dict(), SCHEMA)


def test_a_saved_graph_reads_back_equal(tmp_path):
    document = mlp_document()
    document["nodes"][1] |= {"op": "clamp", "attrs": {"min": {"float": "-inf"}, "max": {"size": "2*batch"}}}
    for graph in (llama(), Graph.from_dict(document)):
        graph.save(tmp_path / "graph.json")
        loaded = Graph.load(tmp_path / "graph.json")
        assert loaded.nodes == graph.nodes
        assert loaded.to_dict() == graph.to_dict()
    assert loaded.call(loaded.by_name["a"], {"batch": 3}).attrs == {"min": float("-inf"), "max": 6}


def test_nodes_may_be_written_in_any_order():
    document = mlp_document()
    document["nodes"].reverse()
    assert [node.name for node in Graph.from_dict(document).nodes][-4:] == ["h", "a", "out", "loss"]


def changed(index, **fields):
    return lambda document: document["nodes"][index].update(fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed(0, inputs=["out", "fc1.weight"]), "cycle: .*h -> a -> out"),
        (changed(1, inputs=["a"]), "cycle: a -> a"),
        (lambda document: document["nodes"].pop(1), "node 'out' reads 'a', which nothing defines"),
        (lambda document: document["nodes"].pop(), "loss is 'loss', which nothing defines"),
        (changed(0, inputs=["x", "fc1.wieght"]), "Did you mean 'fc1.weight'"),
        (changed(1, name="h"), "defines 'h' more than once"),
        (changed(0, shape=["batch", 4000]), r"Node 'h' .* cannot make \[4096, 4000\]"),
        (changed(0, shape=["batch", 1]), "Node 'h' .* does not follow"),
        (changed(0, inputs=["x"]), "Node 'h'"),
        (changed(0, inputs=["x", "fc2.weight"]), "a dimension of 4096 meets one of 1024"),
        (changed(0, shape=["bacth", 4096]), "Cannot work out the size 'bacth'"),
        (changed(0, dtype="float23"), "Did you mean 'float32'"),
        (changed(0, shpae=[1]), r"nodes\[0\].shpae: there is no such field"),
        (changed(0, op="liner"), "Did you mean 'linear'"),
        (changed(1, op="softmax"), "lacks the attribute 'dim'"),
        (changed(1, op="permute"), "lacks the attribute 'dims'"),
        (lambda document: document.update(loss="out"), "must be one floating-point number"),
        (lambda document: document.update(format=2), "format 2; upgrade"),
    ],
)
def test_a_damaged_graph_is_refused_with_the_cause(damage, message):
    document = mlp_document()
    damage(document)
    with pytest.raises(InputError, match=message):
        Graph.from_dict(document)


def test_a_file_that_is_cut_off_says_so(tmp_path):
    (tmp_path / "graph.json").write_text(MLP.read_text()[:300])
    with pytest.raises(InputError, match="cut off"):
        Graph.load(tmp_path / "graph.json")


@pytest.mark.parametrize(
    "text", ["__import__('os')", "batch.real", "9**9**9", "'a'*9", "1//0", "1e999", "(" * 400, "[1]"]
)
def test_a_size_is_arithmetic_and_nothing_else(text):
    with pytest.raises(InputError, match="must be arithmetic"):
        evaluate(text, {"batch": 2})
