import itertools
import re
from pathlib import Path

import pytest
import torch

from shardplan.errors import InputError
from shardplan.resharding import Layout, all_layouts, chunk_sizes, draw, fullest_shape, shard_ranges
from shardplan.resharding.holdings import dimension_ranges
from tests.ranks import all_coords, chunk_of


@pytest.mark.parametrize(("rank", "axes", "count"), [(0, 2, 4), (4, 3, 296), (4, 4, 2424)])
def test_every_layout_survives_its_text(rank, axes, count):
    layouts = all_layouts(rank, axes, ["sum"])
    assert len(set(layouts)) == count
    assert all(Layout.parse(str(layout), rank, axes) == layout for layout in layouts)


def test_spellings_and_order():
    assert Layout.parse(" s0 , r +SUM2+sum1", 2, 3) == Layout(((0,), ())).with_sum([2, 1])
    assert Layout.parse("R+sum0", 0, 1) == Layout.parse("+sum0", 0, 1)
    assert Layout.parse("S01", 1, 2) != Layout.parse("S10", 1, 2)
    assert Layout.parse("R+sum0+max1", 1, 2) != Layout.parse("R+max1+sum0", 1, 2)


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("S0,S0", 4, "used twice"),
        ("S0,R+sum0", 8, "used twice"),
        ("S2,R", 1, "not in the mesh"),
        ("S0;R", 2, "a comma"),
        ("SO,R", 1, "number of a mesh axis"),
        ("S0,", 3, "expected R"),
        ("R,R+summ1", 4, "Did you mean 'sum'"),
    ],
)
def test_a_typo_is_pointed_at(text, column, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Layout.parse(text, 2, 2)
    shown, pointer = str(caught.value).splitlines()[-2:]
    assert pointer.index("^") - shown.index(text) == column


def test_the_wrong_number_of_dimensions():
    with pytest.raises(InputError, match=r"has 3 dimensions.*'S0,R,R'"):
        Layout.parse("S0,R", 3, 2)


@pytest.mark.parametrize("mesh", [(4,), (2, 2), (3, 2), (2, 1, 3), (2, 2, 2, 2)])
def test_geometry_is_nested_torch_chunk(mesh):
    for size, layout in itertools.product([0, 1, 5, 10, 24], all_layouts(1, len(mesh))):
        axes, lengths = layout.dims[0], {}
        for rank, at in enumerate(all_coords(mesh)):
            (span,) = shard_ranges((size,), layout, mesh, rank)
            assert list(range(*span)) == chunk_of(torch.arange(size), layout, mesh, at).tolist()
            assert tuple(dimension_ranges(size, axes, mesh)[:, rank]) == span
            lengths[tuple(at[axis] for axis in axes)] = span[1] - span[0]
        assert chunk_sizes(size, tuple(mesh[a] for a in axes)) == tuple(lengths[k] for k in sorted(lengths))
        assert fullest_shape((size,), layout, mesh) == (max(lengths.values()),)


def test_drawings_name_terms_replicas_and_empty_ranks():
    assert draw((5,), Layout.parse("S10", 1, 2), (2, 2)).split()[1::2] == ["0", "2", "1", "3"]
    assert draw((1,), Layout.parse("S0+sum1", 1, 2), (2, 2)) == "[0:1]  0+1\nempty: 2 3"
    assert draw((), Layout.parse("+sum1+max0", 0, 2), (2, 2)) == "[]  max(0+1,2+3)"


def test_the_pictures_in_the_docs_are_true():
    page = (Path(__file__).parents[2] / "docs" / "resharding.md").read_text("utf-8")
    pictures = re.findall(r"^(\S+) of a (\d+)x(\d+) tensor\n(.*?)\n(?:\n|```)", page, re.S | re.M)
    assert len(pictures) == 6
    for layout, rows, columns, picture in pictures:
        assert draw((int(rows), int(columns)), Layout.parse(layout, 2, 2), (2, 2)) == picture
