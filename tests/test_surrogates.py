import itertools
import json

import pytest

from shardplan.cluster import load_cluster
from shardplan.errors import InputError
from shardplan.inputs.documents import parse_json
from shardplan.inputs.surrogates import check_unicode
from shardplan.inputs.yaml_text import parse_yaml
from shardplan.sharding.options import Options
from shardplan_service.batch_files import read_batch_file

PIECES = [r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\u00e9", r"\""]


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
@pytest.mark.parametrize("form", ['{"a": 0,\n"b": ["%s"]}', '{"a": 0,\n"b": {"%s": "c"}}'])
def test_escapes_are_read_exactly_when_utf8_can_hold_them(parse, form):
    for pieces in itertools.product(PIECES, repeat=3):
        text = form % "".join(pieces)
        expected = json.loads(text)["b"]
        try:
            json.dumps(expected, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ord(error.object[error.start])
            with pytest.raises(InputError, match=rf"\\u{half:x} on line 2, .* half of a surrogate pair"):
                parse(text, "The file")
        else:
            assert parse(text, "The file")["b"] == expected


def test_what_only_looks_like_an_escape_is_read():
    assert parse_json('// \\ud800\n["a"]', "file") == ["a"]
    assert parse_yaml("- \\ud800 # \\ud800\n- '\\ud800'", "The file") == ["\\ud800"] * 2


@pytest.mark.parametrize("text", [r'"\U0000d800"', r'["\ud83d\ude00", "\UFFFFFFFF"]', "!%ED%A0%80 a"])
def test_other_yaml_escapes_of_no_character_are_refused(text):
    with pytest.raises(InputError, match="character"):
        parse_yaml(text, "The file")


@pytest.mark.parametrize("read", [parse_json, parse_yaml, check_unicode])
def test_an_undecodable_byte_of_a_command_line_is_refused(read):
    with pytest.raises(InputError, match=r"\\udcff, .* not UTF-8"):
        read(b'"\xff"'.decode(errors="surrogateescape"), "The text")


@pytest.mark.parametrize("value", [{"\ud800": 1}, {"lora": {"targets": ["é", "\ud800"]}}])
def test_keys_and_nested_items_are_checked(value):
    with pytest.raises(InputError, match=r"An option has \\ud800"):
        check_unicode(value, "An option")


@pytest.mark.parametrize("name", ["rows.json", "rows.yaml", "rows.jsonl"])
def test_a_batch_file_with_half_a_pair_is_bad_input(tmp_path, name):
    row = r'{"model": "gpt2", "cluster": "h100:8", "seq": "\ud800"}'
    (tmp_path / name).write_text(row if name.endswith("jsonl") else f"[{row}]")
    with pytest.raises(InputError, match="half of a surrogate pair"):
        read_batch_file(tmp_path / name)


@pytest.mark.parametrize("cluster", ["\udcff", "h100:\udcff", "\ud800.yaml", {"\ud800": 1}])
def test_a_cluster_with_half_a_pair_is_bad_input(cluster):
    with pytest.raises(InputError):
        load_cluster(cluster)


@pytest.mark.parametrize("name", Options.model_fields)
def test_an_option_with_an_undecodable_byte_is_bad_input(name):
    with pytest.raises(InputError, match=r"An option has \\udcff"):
        Options.read({name: "a\udcff"})
