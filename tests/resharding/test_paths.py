import itertools
import math
import random
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

from shardplan.cluster import Mesh, load_cluster
from shardplan.cluster.hardware import LINK_EFFICIENCY
from shardplan.costs.collective_time import collective_seconds
from shardplan.errors import InputError, NoFitError
from shardplan.resharding import (
    Layout,
    PathTable,
    all_layouts,
    fullest_shape,
    neighbours,
    reshard,
    shard_ranges,
)

CUBE = (512, 512, 512)


def named_step(shape, mesh, old, new):
    """The one step between two layouts, decided from their definitions alone: (kind, axes, bytes) or None."""
    before, after = (4 * math.prod(fullest_shape(shape, end, mesh.shape)) for end in (old, new))
    pairs = list(zip(old.dims, new.dims, strict=True))
    nested = all(a[: len(b)] == b or b[: len(a)] == a for a, b in pairs)
    lost = {axis for a, b in pairs for axis in a[len(b) :]}
    gained = {axis for a, b in pairs for axis in b[len(a) :]}
    done, begun = set(old.summed) - set(new.summed), set(new.summed) - set(old.summed)
    if nested and not done and not begun and not (lost and gained and lost != gained):
        if not lost:
            return "slice", gained, 0
        return (
            ("all_to_all", lost, max(before, after))
            if gained
            else ("all_gather", lost, before * mesh.size(lost))
        )
    if nested and done and not begun and not lost and gained in (done, set()):
        return ("reduce_scatter", done, after * mesh.size(done)) if gained else ("all_reduce", done, before)
    if nested and begun and not done and not gained and lost in (begun, set()):
        return "make_partial", begun, 0
    return None


@pytest.mark.parametrize("latency", [True, False])
@pytest.mark.parametrize(
    ("shape", "mesh_shape"), [((), (4, 4)), ((4099, 10, 3), (2, 8)), ((2048, 1002), (2, 4, 2))]
)
def test_the_table_equals_dijkstra_over_steps_found_by_brute_force(shape, mesh_shape, latency):
    mesh = Mesh(mesh_shape, load_cluster("h100:2x8"))
    layouts, graph = all_layouts(len(shape), len(mesh_shape), ["sum"]), nx.DiGraph()
    for old, new in itertools.permutations(layouts, 2):
        if step := named_step(shape, mesh, old, new):
            seconds = collective_seconds(mesh, *step, latency=latency) if step[2] else 0.0
            graph.add_edge(old, new, weight=seconds)
    for old in layouts:
        for step in (step for step in neighbours(shape, mesh, old) if step.kind == "permute"):
            ends = [
                {shard_ranges(shape, end, mesh_shape, r) for r in range(16)} for end in (old, step.layout)
            ]
            assert ends[0] == ends[1]
            graph.add_edge(
                old,
                step.layout,
                weight=collective_seconds(mesh, "permute", step.axes, step.nbytes, latency=latency),
            )
    lengths = dict(nx.all_pairs_dijkstra_path_length(graph))
    expected = np.array([[lengths[old][new] for new in layouts] for old in layouts])
    table = PathTable(shape, 4, mesh, latency=latency)
    np.testing.assert_allclose(table.seconds(layouts[-1:], layouts), expected[-1:], rtol=1e-9)
    np.testing.assert_allclose(table.seconds(layouts, layouts), expected, rtol=1e-9)
    later = table.later_seconds(layouts, layouts)
    for (i, old), (j, new) in itertools.product(list(enumerate(layouts))[::3], enumerate(layouts)):
        steps = table.steps(old, new)
        assert math.isclose(sum(step.seconds for step in steps), expected[i, j], rel_tol=1e-8)
        assert (steps[-1].layout if steps else old) == new
        paid = [step.seconds for step in steps if step.seconds]
        assert later[i, j] <= sum(paid[1:]) * (1 + 1e-8)
        assert (later[i, j] > 0) == (len(paid) > 1)


def test_a_path_is_the_shortest_over_the_listed_neighbours():
    shape, mesh = (4096, 1001), Mesh((4, 4), load_cluster("h100:2x8"))
    layouts, graph = all_layouts(2, 2, ["sum"]), nx.MultiDiGraph()
    for old in layouts:
        for step in neighbours(shape, mesh, old, exchanges=True):
            graph.add_edge(old, step.layout, weight=step.seconds)
    lengths = dict(nx.all_pairs_dijkstra_path_length(graph))
    copying = dict(nx.all_pairs_dijkstra_path_length(graph.subgraph(all_layouts(2, 2))))
    for old, new in itertools.product(layouts, repeat=2):
        path = reshard(shape, mesh, old, new)
        assert path.forward_seconds == pytest.approx(
            (lengths if old.pending or new.pending else copying)[old][new]
        )
        assert path.backward_seconds == pytest.approx(copying[Layout(new.dims)][Layout(old.dims)])


@pytest.mark.parametrize("mesh", [(2, 4), (4, 4), (2, 3, 2)])
def test_on_even_links_a_device_receives_only_what_it_lacks(mesh):
    shape, layouts = (48, 48), all_layouts(2, len(mesh))
    masks = {layout: np.zeros((math.prod(mesh), *shape), bool) for layout in layouts}
    for layout, rank in itertools.product(layouts, range(math.prod(mesh))):
        masks[layout][(rank, *(slice(*span) for span in shard_ranges(shape, layout, mesh, rank)))] = True
    for old, new in itertools.product(layouts, repeat=2):
        path = reshard(shape, mesh, old, new)
        floor = 4 * (masks[new] & ~masks[old]).sum(axis=(1, 2)).max()
        assert floor <= path.received_bytes <= floor * (1 if len(mesh) == 2 else 1.25)
        assert path.peak_bytes == 4 * max(masks[old][0].sum(), masks[new][0].sum())


@pytest.mark.parametrize(
    ("source", "target", "cluster", "kinds"),
    [
        ("R,S01,R", "S01,R,R", None, ["all_to_all"]),
        ("S0,S1,R", "R,R,R", None, ["all_gather"]),
        ("S01,R,R", "S10,R,R", None, ["permute"]),
        ("R,R,R+sum01", "R,R,R", None, ["all_reduce"]),
        ("R,R,R+max01", "S1,R,S0", None, ["reduce_scatter"]),
        ("S0,R,R", "R,R,R+min0", None, ["make_partial"]),
        ("S0,R,R", "R,S1,R", None, ["slice", "all_gather"]),
        ("S0,S1,R", "R,R,S0", None, ["exchange"]),
        # Across nodes each piece should cross once, then spread inside the node.
        ("S0,R,R", "R,R,R", "h100:4x4", ["slice", "all_gather"]),
    ],
)
def test_known_best_paths(source, target, cluster, kinds):
    assert [step.kind for step in reshard(CUBE, (4, 4), source, target, cluster=cluster).steps] == kinds


def test_an_exchange_is_priced_by_its_busiest_sender_and_its_messages():
    def exchange(mesh):
        steps = neighbours((1, 64), mesh, "S01,R", exchanges=True)
        return next(step for step in steps if (step.kind, str(step.layout)) == ("exchange", "R,S0"))

    # Rank 0 holds the only row, and sends half of it to each of 7 others.
    assert exchange((2, 4)).nbytes == 7 * 128
    assert exchange((2, 4)).seconds == pytest.approx(7 * 128 / 100e9 / LINK_EFFICIENCY)
    mesh = Mesh((2, 4), load_cluster("h100:2x4"))
    assert exchange(mesh).seconds > collective_seconds(mesh, "all_to_all", (0, 1), 256.0)


def test_a_memory_limit_gives_the_cheapest_path_under_it_or_the_least_that_would_do():
    chance, layouts, slower = random.Random(0), all_layouts(3, 2, ["sum"]), 0
    for _ in range(60):
        ends = chance.sample(layouts, 2)

        def under(limit, ends=ends):
            return reshard(CUBE, (4, 4), *ends, cluster="h100:4x4", forward_only=True, memory_limit=limit)

        path = under(None)
        assert path.backward_steps is None and path.total_seconds == path.forward_seconds
        assert under(path.forward_memory.peak_bytes).forward_seconds == pytest.approx(path.forward_seconds)
        with pytest.raises(NoFitError) as caught:
            under(1)
        least = int(str(caught.value).split()[-2])
        assert under(least).forward_memory.peak_bytes == least
        assert under(least).forward_seconds >= path.forward_seconds * (1 - 1e-9)
        slower += under(least).forward_seconds > path.forward_seconds * 1.01
        with pytest.raises(NoFitError):
            under(least - 1)
    assert slower > 5


def test_the_cache_knows_every_input():
    ends = ("S0,R,R", "R,R,R")
    options = [{}, {"dtype": "bf16"}, {"cluster": "h100:8"}, {"cluster": "h100:2x4"}, {"cluster": "b200:8"}]
    assert len({reshard(CUBE, (2, 4), *ends, **option).forward_seconds for option in options}) == len(options)
    assert reshard(CUBE, (2, 4), *ends) is reshard("512x512x512", "2x4", *ends)


def test_large_meshes_and_many_dimensions():
    assert reshard((2**17, 8), (2**14, 8), "S01,R", "S0,R").received_bytes == 7 * 32
    ends = [Layout.parse(text, 6, 4) for text in ("S0,S1,S2,S3,R,R", "R,R,R,R,S10,S23")]
    assert [step.kind for step in reshard((8,) * 6, (2,) * 4, *ends).steps] == ["all_to_all"]
    table = PathTable((8,) * 6, 4, Mesh.even((2,) * 4))
    assert table.seconds(ends[:1], ends[1:])[0, 0] == table.steps(*ends)[0].seconds > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "flaot32"}, "Did you mean 'float32'"),
        ({"shape": (2**40, 2**40)}, "1 PiB"),
        ({"shape": (1,) * 17}, "limit is 16"),
        ({"mesh": (1024, 1024)}, "131,072"),
        ({"cluster": "h100:8"}, "must multiply"),
        ({"source": Layout(((0,), (0,)))}, "used twice"),
        ({"target": None}, "A layout is text"),
    ],
)
def test_bad_input(change, cause):
    with pytest.raises(InputError, match=cause):
        reshard(**{"shape": (4, 4), "mesh": (2, 2), "source": "S0,R", "target": "R,R"} | change)


def test_finding_a_path_loads_no_torch():
    code = (
        "import sys, shardplan.resharding as r; r.reshard(8, 2, 'S0', 'R'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("staying", [(0,), (1,), (0, 2)])
def test_holding_the_batchs_axes_in_place_costs_a_path_nothing(staying):
    mesh, shape = Mesh((4, 2, 4), load_cluster("h100:4x8")), (64, 512, 1024)
    ends = [layout for layout in all_layouts(3, 3, ["sum"]) if layout.dims[0] == staying]
    held, free = PathTable(shape, 2, mesh, staying=staying), PathTable(shape, 2, mesh)
    assert held.seconds(ends, ends) == pytest.approx(free.seconds(ends, ends), rel=0.02)
    for source, target in zip(ends, reversed(ends), strict=True):
        steps = held.steps(source, target)
        assert all(set(staying).isdisjoint(step.axes) for step in steps)
        assert sum(step.seconds for step in steps) == pytest.approx(held.seconds([source], [target])[0, 0])
