"""Nested containers come apart and go together again."""

from shardplan.compat import pytree


def test_a_tree_is_its_leaves_in_its_structure():
    tree = (1, {"a": [2, "x"]})
    leaves, structure = pytree.tree_flatten(tree)
    assert leaves == pytree.tree_leaves(tree) == [1, 2, "x"]
    assert isinstance(structure, pytree.TreeSpec) and structure == pytree.tree_structure(tree)
    assert pytree.tree_unflatten([3, 4, 5], structure) == (3, {"a": [4, 5]})
    assert pytree.tree_map(str, tree) == ("1", {"a": ["2", "x"]})
    assert pytree.tree_map_only(int, lambda n: -n, tree) == (-1, {"a": [-2, "x"]})
    path, leaf = pytree.tree_flatten_with_path(tree)[0][1]
    assert ("".join(map(str, path)), leaf) == ("[1]['a'][0]", 2)
