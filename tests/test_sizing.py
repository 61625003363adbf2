import json

import pytest

import shardplan
from shardplan import InputError, NoFitError
from shardplan.cluster import load_cluster
from shardplan.cluster.growth import cluster_of, growing, sizes_of
from shardplan.sizing import _doublings
from shardplan_service.cli.main import main
from tests.models import MLP, cluster, mlp

NODES = cluster(2, 2, memory="60 MiB", bandwidths=("400 GB/s", "900 GB/s"), latency="0 us")
QUICK = cluster(8, memory="80 GiB", bandwidths=("9000 GB/s",), latency="0 us")
ASKED = {"batch": 1680 * 64, "micro_batch": 64, "max_devices": 16}


def test_sizes_fill_the_inner_levels_first():
    h100 = growing("H100")
    counts = [count for count, _ in sizes_of(h100, 160)]
    assert counts == [1, 2, 3, 4, 5, 6, 7, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160]
    assert [cluster_of(h100, count).name for count in (1, 3, 8, 24)] == [
        "h100:1",
        "h100:3",
        "h100:8",
        "h100:3x8",
    ]
    racks = load_cluster(
        NODES | {"levels": [NODES["levels"][0] | {"name": "racks"}, *cluster(3, 6)["levels"]]}
    )
    assert [count for count, doubled in sizes_of(racks, 72) if doubled] == [1, 2, 4, 6, 12, 18, 36, 72]
    assert [level.size for level in cluster_of(racks, 54).levels] == [3, 3, 6]
    assert max(sizes_of(growing("h100:4"), 100)) == (4, True)


def test_the_smallest_sizes_are_those_that_planning_each_cluster_finds():
    plans = {}
    for count, _ in sizes_of(growing(NODES), 16):
        try:
            plans[count] = shardplan.plan(
                mlp(), cluster_of(growing(NODES), count), recipe="tp=1", batch=ASKED["batch"], micro_batch=64
            )
        except NoFitError:
            continue
    steps = 1000
    deadline = steps * plans[12].step_seconds_range[1] * 1.001
    assert min(plans) > 1 and all(steps * plans[n].step_seconds_range[1] > deadline for n in plans if n < 12)
    found = shardplan.size(
        mlp(),
        NODES,
        tokens=steps * ASKED["batch"] - 1,
        deadline=deadline,
        price="$2,50/h",
        recipe="tp=1",
        **ASKED,
    )
    assert (found.smallest, found.smallest_for_deadline) == (min(plans), 12)
    for row in found.sizes:
        seconds = [steps * each for each in plans[row.devices].step_seconds_range]
        assert row.days_range == pytest.approx([each / 86400 for each in seconds])
        assert row.cost_range == pytest.approx([each / 3600 * 2.5 * row.devices for each in seconds])
        assert seconds[0] < row.seconds < seconds[1]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"deadline": "60d"}, "needs the length of the run"),
        ({"tokens": "2T", "deadline": "60"}, "with its unit"),
        ({"tokens": "2T", "deadline": "0d"}, "more than zero"),
        ({"tokens": "2T", "price": "free"}, "The price"),
        ({"tokens": "many"}, "The number of tokens"),
        ({"mesh": "2x2"}, "neither"),
        ({"max_devices": 0}, "at least 1"),
        ({"launcher": "megatron"}, "builds its own models"),
        ({"recipe": "tp=64", "max_devices": 4}, "up to 4 devices"),
    ],
)
def test_bad_input_is_named(given, cause):
    with pytest.raises(InputError, match=cause):
        shardplan.size(MLP, "h100", **given)


def walked(device=QUICK, **asked):
    found = shardplan.size(mlp(), device, **{"micro_batch": 4096, "recompute": "none"} | asked)
    return [row.devices for row in found.sizes], found.ending, " ".join(found.warnings)


def test_sizes_that_share_the_batch_are_found_past_those_that_do_not():
    counts, ending, warnings = walked(batch=4096 * 15, recipe="tp=1,shard=1,cp=1,ulysses=1")
    assert (counts, ending) == ([1, 3, 5], "one_machine")
    assert "No row for 2, 4, 6, 7, 8 devices. The batch of 61,440 does not split evenly" in warnings
    assert walked(batch=4096, recipe="tp=1,shard=1")[:2] == ([1], "batch")


def test_sizes_are_multiples_of_what_the_recipe_takes():
    counts, ending, warnings = walked(batch=4096 * 6, recipe="replicate=3,tp=1", max_devices=5)
    assert (counts, ending) == ([3], "max_devices") and "No row" not in warnings
    assert _doublings([(count, False) for count in (3, 6, 24, 48, 96, 120, 192)]) == [3, 6, 24, 48, 96, 192]


def test_too_few_devices_are_refused_with_the_least_that_could_do():
    with pytest.raises(NoFitError, match="at least 3 devices"):
        shardplan.size(MLP, NODES, max_devices=2)


def test_the_command_says_its_method_and_a_deadline_that_is_out_of_reach(capsys):
    asked = [
        "size",
        str(MLP),
        "--device",
        "h100",
        "--max-devices",
        "2",
        "--tokens",
        "2T",
        "--deadline",
        "1 hour",
    ]
    for more in ([], ["--json", "--precision", "fp32"]):
        with pytest.raises(SystemExit) as ended:
            main(asked + more)
        assert ended.value.code == 0
    text, _, document = capsys.readouterr().out.partition("{")
    assert "usual recipes, tuned" in text and "No size tried meets 1 hour at" in text
    found = json.loads("{" + document)
    assert (found["deadline_seconds"], found["workload"]["precision"], found["smallest"]) == (3600, "fp32", 1)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("h100 --max-devices 1", "The table ends at --max-devices."), ("h100:1", "The cluster is one machine")],
)
def test_the_command_says_why_no_larger_size_was_tried(limit, cause, capsys):
    with pytest.raises(SystemExit):
        main(["size", str(MLP), "--tokens", "2000T", "--deadline", "1d", "--device", *limit.split()])
    assert f"meets 1 day at the slow end. {cause}" in " ".join(capsys.readouterr().out.split())
