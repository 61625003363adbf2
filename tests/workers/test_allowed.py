import json

import pytest

import shardplan
from shardplan.errors import InputError
from shardplan_workers.kinds.allowed import checked_graph
from shardplan_workers.kinds.validation_jobs import Order, ValidationRequest, place, queues_for
from shardplan_workers.settings import Settings
from shardplan_workers.store.job_model import WorkerCard
from shardplan_workers.store.job_store import ConflictError
from tests import hybrid_zoo, zoo
from tests.models import mlp_document
from tests.recommenders import Ragged, recommender


def with_activation(op, **attrs):
    document = mlp_document()
    document["nodes"][1] |= {"op": op, "attrs": attrs}
    return document


@pytest.mark.parametrize(
    "op", ["aten.from_file", "aten._print", "other.relu", "aten.relu.__class__", "aten.input"]
)
@pytest.mark.parametrize("attrs", [{}, {"output": 0}, {"rule": ["... -> ...", ""]}])
def test_no_attribute_vouches_for_an_operator(op, attrs):
    with pytest.raises(InputError, match=r"node 'a'.*allow-list"):
        checked_graph(with_activation(op, **attrs), Settings())


def test_harmless_operators_need_no_rule():
    assert checked_graph(with_activation("aten.sort", output=0), Settings())


def test_graphs_with_scans_or_bags_may_be_uploaded():
    model = recommender(Ragged, sparse=True)
    graphs = {
        "bag_lookup": shardplan.capture(model, model.batch(0)),
        "ssd_scan": shardplan.capture(hybrid_zoo.model("mamba2"), zoo.inputs("mamba2")),
    }
    for kind, graph in graphs.items():
        document = json.loads(json.dumps(graph.to_dict()))
        assert kind in {node.kind for node in checked_graph(document, Settings()).nodes}


def test_the_config_inside_a_graph_has_the_limits_of_any_other():
    config = {"model_type": "llava", "text_config": {"num_hidden_layers": "600"}}
    with pytest.raises(InputError, match="600 layers"):
        checked_graph(mlp_document() | {"origin": {"config": config}}, Settings())


def cards(*gpus):
    return [
        WorkerCard(id="w", address="a", version="1", jobs=1, validates=True, cpus=2, gpus=["H100"] * n)
        for n in gpus
    ]


@pytest.mark.parametrize(
    ("asked", "devices", "gpus", "chosen"),
    [
        ({}, 64, [0, 8], ("gpu", 8)),
        ({}, 4, [8], ("gpu", 4)),
        ({}, 64, [1], ("cpu", 8)),
        ({}, 4, [], ("cpu", 4)),
        ({"devices": "cpu"}, 64, [8], ("cpu", 8)),
        ({"hosts": 2}, 64, [8, 4, 0], ("gpu", 4)),
        ({"hosts": 2}, 64, [8, 0], ("cpu", 4)),
    ],
)
def test_a_validation_goes_where_enough_workers_listen(asked, devices, gpus, chosen):
    order = Order(**dict(place(ValidationRequest(**asked), devices, cards(*gpus))), plan={})
    assert (order.devices, order.ranks) == chosen
    takers = [card for card in cards(*gpus) if f"validate-{order.queue}" in queues_for(card)]
    assert len(takers) >= min(order.hosts, len(gpus))
    assert order.devices == "cpu" or all(len(card.gpus) >= order.ranks for card in takers)


@pytest.mark.parametrize("asked", [{"devices": "gpu"}, {"hosts": 2}])
def test_a_validation_that_no_worker_could_run_is_refused(asked):
    with pytest.raises(ConflictError, match="are running"):
        place(ValidationRequest(**asked), 4, cards(0))
