import pytest
import yaml

from shardplan.errors import InputError
from shardplan.inputs.yaml_text import parse_yaml


def test_aliases_and_merges_are_read_as_pyyaml_reads_them():
    text = "a: &a {x: one, y: [p, q]}\nb: &b {x: two, z: &z r}\nc: {<<: *a, y: *z}\nd: {<<: [*b, *a]}\n"
    assert parse_yaml(text, "It") == yaml.safe_load(text)


def test_each_row_of_a_long_file_may_use_an_alias():
    shared = {f"key{n}": "a value" for n in range(20)}
    rows = parse_yaml(f"- &shared {shared}\n" + "- {<<: *shared, batch: 8}\n" * 2000, "It")
    assert rows[1:] == [shared | {"batch": "8"}] * 2000


def chain(length, item):
    return "a0: &a0 [x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} {item.replace('@', f'*a{n}')}\n" for n in range(length)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (chain(9, f"[{','.join('@' * 9)}]"), "aliases that make it over 50 times as long, by line 6"),
        (f"a: &a {'x' * 9000}\nb: [{'*a,' * 3000}]", "aliases that make it"),
        (chain(2000, "[@]"), "nests too deeply on line 32"),
        ("[" * 30_000, "nests too deeply|nesting depth"),
        ("- " * 15_000, "nests too deeply"),
        ("a: &a [*a]", "contains itself"),
        ("freeze: *embed", "Put quotes round a value"),
        ("a: 1\nb: [1, 2\n", "cut off at line 2"),
        ('a: "x\nb: 1\n', "cut off at line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_endless_or_unfinished_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_yaml(text, "It")
